/* Scheduled tasks. One more thread, which exists only while there are any, moves them to the queue when they
 * are due. A repeating task is a single item that is scheduled again after each run, so it cannot pile up. */
#include "base/error.h"
#include "base/thread.h"
#include "workers/executor.h"

enum {
    MAX_SCHEDULED = 100000
};

/* A task was let in when it was scheduled, so the queue's bound does not apply once it is due. */
static void *run_timer(void *argument) {
    cistern_workers *workers = argument;
    cs_workers_state *state = &workers->state;
    cs_workers_lock(workers);
    while (state->scheduled.count > 0 || state->repeating > 0) {
        cs_work_item *first = cs_work_queue_next(&state->scheduled);
        if (!first || first->since > cs_now()) {
            cs_cond_wait_until(&state->schedule_changed, &state->lock, first ? first->since : CS_NEVER);
        } else if (!cs_workers_accept_locked(workers, first, &cs_future_of(first)->error)) {
            state->stats.failed++;
            cs_workers_finish_locked(workers, cs_future_of(first), CS_NOT_CANCELLED);
        }
        /* This ends a task that failed, and after a wait it drains the inbox, whose tasks came first. */
        cs_workers_unlock(workers);
        cs_workers_lock(workers);
    }
    state->has_timer_thread = false;
    cs_workers_unlock(workers);
    cs_workers_leave(workers);
    return NULL;
}

bool cs_workers_schedule_locked(cistern_workers *workers, cistern_future *future, cs_time due,
                                cistern_error **error) {
    cs_workers_state *state = &workers->state;
    /* Those that came due and found no thread count too, or they could grow without bound. */
    if (state->scheduled.count >= MAX_SCHEDULED ||
        state->queued.count - workers->settings.queue >= MAX_SCHEDULED)
        return cs_fail(error, CISTERN_OVERLOADED, "workers '%s' already hold %d scheduled tasks",
                       workers->name, MAX_SCHEDULED);
    if (!state->has_timer_thread &&
        !cs_workers_start_thread_locked(workers, "cistern-timer", run_timer, error))
        return false;
    state->has_timer_thread = true;
    state->repeating += future->period != 0;
    cs_workers_set_due_locked(workers, &future->item, due);
    return true;
}
