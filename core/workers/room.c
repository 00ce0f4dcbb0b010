/* A full pool: refusing a task, dropping another for it, or blocking it until there is room. */
#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "workers/executor.h"

enum {
    MAX_BLOCKED = 65536
};

bool cs_workers_have_room_locked(const cistern_workers *workers) {
    int64_t queued = workers->state.queued.count;
    return queued < workers->settings.queue ||
           (queued == 0 && cs_workers_active_locked(workers) < workers->max);
}

bool cs_workers_fail_full_locked(const cistern_workers *workers, cistern_code code, const char *remark,
                                 cistern_error **error) {
    const cistern_histogram *run = &workers->state.stats.run;
    int64_t queued = workers->state.queued.count;
    cs_fail(error, code, "workers '%s' are full (%d of %d threads busy, %lld tasks queued)%s", workers->name,
            cs_workers_active_locked(workers), workers->max, (long long)queued, remark);
    if (code == CISTERN_OVERLOADED) {
        /* About as long as the queue takes to drain. */
        double mean = run->count ? run->sum / (double)run->count : 1;
        char text[32];
        snprintf(text, sizeof text, "%.0f", fmax(1, ceil(mean * (double)queued / workers->max)));
        cs_error_set(*error, "retry_after", text);
    }
    return false;
}

/* A schedule is never the victim: one burst would end it for good. */
bool cs_workers_drop_oldest_locked(cistern_workers *workers) {
    CS_EACH(link, &workers->state.queued.arrivals) {
        cistern_future *future = cs_future_of(cs_work_item_of(link));
        if (future && !future->scheduled) {
            cs_workers_finish_locked(workers, future, CS_CANCELLED_FOR_ROOM);
            return true;
        }
    }
    return false;
}

void cs_workers_refuse_blocked_locked(cistern_workers *workers, cistern_future *future) {
    cistern_error **refusal = &future->admission->error;
    if (workers->closed)
        cs_workers_fail_closed(workers, refusal);
    else
        cs_workers_fail_full_locked(workers, CISTERN_TIMEOUT, ", and no room came within submit_timeout",
                                    refusal);
    workers->state.stats.rejected++;
    future->release = NULL;
    cs_workers_finish_locked(workers, future, CS_NOT_CANCELLED);
    cs_workers_finish_locked(workers, future->admission, CS_NOT_CANCELLED);
}

/* The deadline is checked here too, because a waiting coroutine can vanish without ending its offer. */
bool cs_workers_unblock_first_locked(cistern_workers *workers) {
    cs_work_item *first = cs_work_queue_next(&workers->state.blocked);
    if (!first)
        return false;
    if (workers->closed || cs_now() >= first->rank) {
        cs_workers_refuse_blocked_locked(workers, cs_future_of(first));
        return true;
    }
    if (!cs_workers_have_room_locked(workers))
        return false;
    workers->state.stats.submitted++;
    cs_workers_queue_locked(workers, first);
    cs_workers_finish_locked(workers, cs_future_of(first)->admission, CS_NOT_CANCELLED);
    return true;
}

bool cs_workers_block_locked(cistern_workers *workers, cistern_future *future, cistern_error **error) {
    while (cs_workers_unblock_first_locked(workers))
        continue;
    if (workers->state.blocked.count >= MAX_BLOCKED)
        return cs_workers_fail_full_locked(workers, CISTERN_OVERLOADED,
                                           ", and too many callers wait for room", error);
    future->admission = cs_future_new(NULL, error);
    if (!future->admission)
        return false;
    future->item.rank = cs_after(future->item.since, cs_from_seconds(workers->settings.submit_timeout));
    cs_work_move(&future->item, &workers->state.blocked);
    return true;
}
