/* A worker pool's life: making it, reading its statistics, and shutting it down. */
#include <sys/param.h>

#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "workers/executor.h"

cistern_workers *cistern_workers_new(const char *name, const cistern_workers_settings *settings,
                                     const cistern_workers_hooks *hooks, cistern_error **error) {
    cistern_workers_settings whole = {.size = sizeof whole};
    cistern_workers_preset(CISTERN_PRESET_DEFAULT, &whole);
    if (settings && !cs_workers_read_settings(&whole, settings, error))
        return NULL;
    cistern_workers *workers = cs_allocate(sizeof *workers, error);
    if (!workers)
        return NULL;
    cs_text_copy(workers->name, sizeof workers->name, name ? name : "workers");
    workers->settings = whole;
    workers->min = workers->settings.min;
    workers->max = workers->settings.max;
    workers->decided_min = workers->decided_max = CISTERN_WITHDRAW;
    atomic_init(&workers->references, 1);

    /* The new threads first take the lock, so none calls a hook unless the pool is made. */
    cs_workers_lock(workers);
    bool started = cs_workers_reach_min_locked(workers, error);
    if (started && hooks) {
        cs_sized_copy(&workers->hooks, sizeof *hooks, hooks, CS_SIZE_OR_WHOLE(hooks));
        cistern_workers_select(workers, workers->hooks.mask);
    }
    cs_workers_unlock(workers);
    if (started)
        return workers;
    cistern_workers_unref(workers);
    return NULL;
}

cistern_workers *cistern_workers_ref(cistern_workers *workers) {
    atomic_fetch_add(&workers->references, 1);
    return workers;
}

void cistern_workers_unref(cistern_workers *workers) {
    if (!workers || atomic_fetch_sub(&workers->references, 1) != 1)
        return;
    cistern_workers_shutdown(workers, 0);
    cs_workers_unpin(workers);
}

const char *cistern_workers_name(const cistern_workers *workers) {
    return workers->name;
}

bool cistern_workers_start(cistern_workers *workers, cistern_error **error) {
    cs_workers_lock(workers);
    bool started = cs_workers_reach_min_locked(workers, error);
    cs_workers_unlock(workers);
    return started;
}

void cistern_workers_select(cistern_workers *workers, uint32_t mask) {
    atomic_store(&workers->mask, workers->hooks.event ? mask : 0);
}

static void read_stats_locked(const cistern_workers *workers, cistern_workers_stats *stats) {
    const cs_workers_state *state = &workers->state;
    *stats = state->stats;
    stats->min = workers->min;
    stats->max = workers->max;
    stats->limit = MAX(workers->settings.limit, workers->settings.max);
    stats->queue = workers->settings.queue;
    stats->threads = state->threads;
    stats->active = cs_workers_active_locked(workers);
    stats->idle = stats->threads - stats->active;
    stats->queued = state->queued.count;
    stats->scheduled = state->scheduled.count;
    stats->is_closed = workers->closed;
    if (state->queued.count > 0)
        stats->oldest_wait = cs_to_seconds(cs_now() - cs_work_item_of(state->queued.arrivals.next)->since);
}

void cistern_workers_read_stats(cistern_workers *workers, cistern_workers_stats *stats) {
    cistern_workers_stats whole;
    cs_workers_lock(workers);
    read_stats_locked(workers, &whole);
    cs_workers_unlock(workers);
    cs_sized_copy(stats, CS_SIZE_OR_WHOLE(stats), &whole, sizeof whole);
}

/* ---- Shutting down ---- */

static void close_locked(cistern_workers *workers) {
    workers->closed = true;
    while (cs_workers_unblock_first_locked(workers))
        continue;
    cs_workers_wake_all_locked(workers);
    cs_workers_check_end_locked(workers);
}

/* Cancels the tasks that repeat, and those that are due after `horizon`. */
static void cancel_later_locked(cistern_workers *workers, cs_work_queue *queue, cs_time horizon) {
    CS_EACH(link, &queue->arrivals) {
        cistern_future *future = cs_future_of(cs_work_item_of(link));
        if (future && (future->period || future->item.since > horizon))
            cs_workers_finish_locked(workers, future, CS_CANCELLED_BY_SHUTDOWN);
    }
}

void cistern_workers_shutdown(cistern_workers *workers, double grace) {
    cs_workers_lock(workers);
    close_locked(workers);
    cancel_later_locked(workers, &workers->state.scheduled, cs_after(cs_now(), cs_from_seconds(grace)));
    cancel_later_locked(workers, &workers->state.queued, CS_NEVER);
    cs_workers_unlock(workers);
}

size_t cistern_workers_shutdown_now(cistern_workers *workers,
                                    void (*dropped)(void *context, cistern_future *future), void *context) {
    cs_link cancelled = {&cancelled, &cancelled};
    cs_workers_lock(workers);
    cancel_later_locked(workers, &workers->state.queued, -1);
    cancel_later_locked(workers, &workers->state.scheduled, -1);
    cs_list_append(&cancelled, &workers->state.finished);
    atomic_store(&workers->stopping, true);
    close_locked(workers);
    cs_workers_unlock(workers);

    size_t count = 0;
    CS_EACH(link, &cancelled) {
        cistern_future *future = cistern_future_ref(CS_CONTAINER(link, cistern_future, item.link));
        cs_future_end(future);
        count += !future->has_run;
        if (dropped && !future->has_run)
            dropped(context, future);
        cistern_future_unref(future);
    }
    return count;
}

cistern_future *cistern_workers_ended(cistern_workers *workers, cistern_error **error) {
    cs_workers_state *state = &workers->state;
    cs_workers_lock(workers);
    cs_workers_check_end_locked(workers);
    if (!state->ended) {
        state->ended = cs_future_new(NULL, error);
        if (state->ended && state->has_ended)
            cs_workers_finish_locked(workers, state->ended, CS_NOT_CANCELLED);
    }
    cistern_future *ended = state->ended ? cistern_future_ref(state->ended) : NULL;
    cs_workers_unlock(workers);
    return ended;
}

bool cistern_workers_wait(cistern_workers *workers, double timeout, cistern_error **error) {
    cistern_future *ended = cistern_workers_ended(workers, error);
    if (!ended)
        return false;
    bool done = cistern_future_wait(ended, timeout, NULL);
    cistern_future_unref(ended);
    if (done)
        return true;
    cistern_workers_stats stats = {.size = sizeof stats};
    cistern_workers_read_stats(workers, &stats);
    return cs_fail(error, CISTERN_PENDING,
                   "workers '%s' still have %lld tasks running and %lld waiting after %g s", workers->name,
                   (long long)stats.active, (long long)stats.queued + stats.scheduled, timeout);
}
