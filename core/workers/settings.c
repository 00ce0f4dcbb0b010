/* A pool's size: presets, the configuration, and a policy's decision on top of it. */
#include <sys/param.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sized.h"
#include "workers/executor.h"

enum {
    MAX_THREADS = 10000,
    DEFAULT_LIMIT = 64,
    DEFAULT_QUEUE = 65536,
    CACHED_MAX = 1024
};

void cistern_workers_preset(cistern_preset preset, cistern_workers_settings *settings) {
    int processors = (int)sysconf(_SC_NPROCESSORS_ONLN), usual = 2 * MAX(1, processors) + 2;
    cistern_workers_settings whole = {
        .max = usual, .limit = DEFAULT_LIMIT, .queue = DEFAULT_QUEUE, .keep_alive = 60, .submit_timeout = 5};
    if (preset == CISTERN_PRESET_SINGLE)
        whole.min = whole.max = whole.limit = 1;
    else if (preset == CISTERN_PRESET_FIXED)
        whole.min = usual;
    else if (preset == CISTERN_PRESET_CACHED)
        whole.max = CACHED_MAX;
    cs_sized_copy(settings, CS_SIZE_OR_WHOLE(settings), &whole, sizeof whole);
}

static bool check_range(const char *name, int value, int low, int high, cistern_error **error) {
    return (value >= low && value <= high) ||
           cs_fail(error, CISTERN_INVALID, "%s must be from %d to %d, not %d", name, low, high, value);
}

static bool check_order(int min, int max, cistern_error **error) {
    return min <= max || cs_fail(error, CISTERN_INVALID, "min (%d) must not be above max (%d)", min, max);
}

bool cs_workers_read_settings(cistern_workers_settings *settings, const cistern_workers_settings *given,
                              cistern_error **error) {
    if (given->size < sizeof given->size)
        return cs_fail(error, CISTERN_INVALID, "the size of the settings is not set");
    cs_sized_copy(settings, sizeof *settings, given, given->size);
    if (!(settings->keep_alive >= 0 && settings->submit_timeout >= 0))
        return cs_fail(error, CISTERN_INVALID, "keep_alive and submit_timeout must not be negative");
    return check_range("min", settings->min, 0, MAX_THREADS, error) &&
           check_range("max", settings->max, 1, MAX_THREADS, error) &&
           check_range("limit", settings->limit, 0, MAX_THREADS, error) &&
           check_range("queue", settings->queue, 0, INT32_MAX, error) &&
           check_range("order", (int)settings->order, CISTERN_FIFO, CISTERN_PRIORITY, error) &&
           check_range("on_full", (int)settings->on_full, CISTERN_REJECT, CISTERN_DROP_OLDEST, error) &&
           check_order(settings->min, settings->max, error);
}

static void set_locked(cistern_workers *workers, const cistern_workers_settings *settings, int min, int max) {
    workers->settings = *settings;
    workers->decided_min = min;
    workers->decided_max = max;
    workers->max = MIN(max < 0 ? MAX(settings->max, min) : max, MAX(settings->limit, settings->max));
    workers->min = MIN(min < 0 ? settings->min : min, workers->max);
}

/* Makes the change, or none if the new `min` cannot be started. `resize` gets the new sizes if they moved. */
static bool change_locked(cistern_workers *workers, cistern_workers_settings settings, int min, int max,
                          cistern_workers_event *resize, cistern_error **error) {
    if (workers->closed)
        return cs_workers_fail_closed(workers, error);
    cistern_workers_settings old = workers->settings;
    int old_decided_min = workers->decided_min, old_decided_max = workers->decided_max;
    int old_min = workers->min, old_max = workers->max;

    set_locked(workers, &settings, min, max);
    bool changed = cs_workers_reach_min_locked(workers, error);
    if (!changed)
        set_locked(workers, &old, old_decided_min, old_decided_max);
    cs_work_queue_reorder(&workers->state.queued, workers->settings.order);
    cs_workers_dispatch_locked(workers);

    if (workers->min != old_min || workers->max != old_max) {
        resize->min = workers->min;
        resize->max = workers->max;
    }
    if (resize->max || workers->settings.keep_alive != old.keep_alive)
        cs_workers_wake_all_locked(workers);
    return changed;
}

void cistern_workers_configured(cistern_workers *workers, cistern_workers_settings *settings) {
    cs_workers_lock(workers);
    cs_sized_copy(settings, CS_SIZE_OR_WHOLE(settings), &workers->settings, sizeof *settings);
    cs_workers_unlock(workers);
}

bool cistern_workers_configure(cistern_workers *workers, const cistern_workers_settings *settings,
                               cistern_error **error) {
    cistern_workers_event resize = {.type = CISTERN_WORKERS_RESIZE, .reason = "configure"};
    cs_workers_lock(workers);
    cistern_workers_settings whole = workers->settings;
    bool changed = cs_workers_read_settings(&whole, settings, error) &&
                   change_locked(workers, whole, workers->decided_min, workers->decided_max, &resize, error);
    cs_workers_unlock(workers);
    if (resize.max)
        cs_workers_emit(workers, resize);
    return changed;
}

bool cistern_workers_decide(cistern_workers *workers, int min, int max, const char *reason,
                            cistern_error **error) {
    if (min < CISTERN_WITHDRAW || max < CISTERN_WITHDRAW || max == 0)
        return cs_fail(error, CISTERN_INVALID, "workers need a min of 0 or more and a max of 1 or more");
    if (max > 0 && !check_order(min, max, error))
        return false;
    cistern_workers_event resize = {.type = CISTERN_WORKERS_RESIZE, .reason = reason ? reason : "policy"};
    cs_workers_lock(workers);
    int low = min == CISTERN_KEEP ? workers->decided_min : min;
    int high = max == CISTERN_KEEP ? workers->decided_max : max;
    /* A new size pushes an earlier decision's other size out of its way. */
    if (high > 0 && low > high)
        low = high = max == CISTERN_KEEP ? low : high;
    bool changed = change_locked(workers, workers->settings, low, high, &resize, error);
    cs_workers_unlock(workers);
    if (resize.max)
        cs_workers_emit(workers, resize);
    return changed;
}
