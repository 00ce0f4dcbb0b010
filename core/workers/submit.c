/* The way in and the early way out: submitting a task, and cancelling it. */
#include <math.h>

#include "base/error.h"
#include "base/process.h"
#include "base/sized.h"
#include "workers/executor.h"

typedef enum {
    REFUSED,
    ACCEPTED,
    RUN_HERE,
    BLOCKED
} verdict;

static bool check_task(const cistern_task *task, cistern_error **error) {
    if (!task->run)
        return cs_fail(error, CISTERN_INVALID, "the task has no function to run");
    if (!(task->after >= 0 && task->every >= 0 && task->delay >= 0))
        return cs_fail(error, CISTERN_INVALID, "after, every and delay must not be negative");
    if (task->every > 0 && task->delay > 0)
        return cs_fail(error, CISTERN_INVALID, "a schedule has every or delay, not both");
    return true;
}

static cistern_future *new_future(cistern_workers *workers, const cistern_task *task, cistern_error **error) {
    cistern_future *future = cs_future_new(cs_inbox_take_spare(&workers->state.inbox), error);
    if (!future)
        return NULL;
    double period = task->every + task->delay;
    future->item.since = cs_now();
    future->workers = workers;
    future->run = task->run;
    future->argument = task->argument;
    future->release = task->release;
    future->priority = task->priority;
    future->item.rank = -(int64_t)task->priority;
    future->period = period > 0 ? cs_from_seconds(fmax(period, 1e-9)) : 0;
    future->scheduled = task->after + period > 0;
    future->fixed_rate = task->every > 0;
    return future;
}

static verdict admit_locked(cistern_workers *workers, cistern_future *future, const cistern_task *task,
                            cistern_error **error) {
    if (workers->closed) {
        cs_workers_fail_closed(workers, error);
        return REFUSED;
    }
    if (cs_threads_deferred() && !workers->never_defers) {
        if (!future->scheduled)
            return RUN_HERE;
        cs_fail(error, CISTERN_INVALID,
                "a server's master process has no threads to keep a schedule: schedule the task after the "
                "fork (in nginx, in init_worker_by_lua)");
        return REFUSED;
    }
    if (future->scheduled) {
        cs_time due = cs_after(future->item.since, cs_from_seconds(task->after));
        return cs_workers_schedule_locked(workers, future, due, error) ? ACCEPTED : REFUSED;
    }
    cistern_on_full on_full = workers->settings.on_full;
    if (cs_workers_have_room_locked(workers) ||
        (on_full == CISTERN_DROP_OLDEST && cs_workers_drop_oldest_locked(workers)))
        return cs_workers_accept_locked(workers, &future->item, error) ? ACCEPTED : REFUSED;
    if (on_full == CISTERN_CALLER_RUNS && !task->in_loop)
        return RUN_HERE;
    if (on_full == CISTERN_WAIT && !task->in_loop)
        return cs_workers_block_locked(workers, future, error) ? BLOCKED : REFUSED;
    cs_workers_fail_full_locked(
        workers, CISTERN_OVERLOADED,
        on_full == CISTERN_CALLER_RUNS ? ", and caller_runs is refused inside an event loop" : "", error);
    return REFUSED;
}

static void report_refusal(cistern_workers *workers, void *argument, cistern_error *refusal,
                           cistern_error **error) {
    cs_workers_emit(workers, (cistern_workers_event){
                                 .type = CISTERN_WORKERS_REJECTED, .argument = argument, .error = refusal});
    cs_fail_with(error, refusal);
}

cistern_future *cistern_workers_offer(cistern_workers *workers, const cistern_task *given,
                                      cistern_future **admission, cistern_error **error) {
    *admission = NULL;
    if (given->size < sizeof given->size) {
        cs_fail(error, CISTERN_INVALID, "the task's size is not set");
        return NULL;
    }
    cistern_task spare = {0};
    const cistern_task *task = cs_sized_read(given, &spare, sizeof spare);
    cs_workers_follow_fork(workers);
    cistern_future *future = check_task(task, error) ? new_future(workers, task, error) : NULL;
    if (!future || (!future->scheduled && cs_inbox_add(&workers->state.inbox, &future->item)))
        return future;

    cistern_error *refusal = NULL;
    cistern_workers_stats *stats = &workers->state.stats;
    cs_workers_lock(workers);
    cs_workers_reach_min_locked(workers, NULL);
    verdict result = admit_locked(workers, future, task, &refusal);
    stats->rejected += result == REFUSED;
    stats->submitted += result == ACCEPTED || result == RUN_HERE;
    stats->caller_ran += result == RUN_HERE;
    *admission = future->admission;
    if (result == ACCEPTED && cs_workers_active_locked(workers) >= workers->max &&
        workers->settings.order == CISTERN_FIFO)
        cs_inbox_open_locked(&workers->state.inbox, workers->settings.queue);
    cs_workers_unlock(workers);

    if (result == RUN_HERE)
        cs_workers_run_here(workers, future);
    if (result != REFUSED)
        return future;
    cs_future_discard(future);
    report_refusal(workers, task->argument, refusal, error);
    return NULL;
}

bool cistern_workers_end_offer(cistern_workers *workers, cistern_future *future, cistern_error **error) {
    cs_workers_lock(workers);
    /* In a forked child the admission reads as done, and the future's queue is the parent's. */
    if (!cistern_future_done(future->admission) && future->item.queue == &workers->state.blocked)
        cs_workers_refuse_blocked_locked(workers, future);
    cs_workers_unlock(workers);

    /* Another thread may have decided, and be about to end the admission. */
    cistern_error *refusal = NULL;
    bool admitted = cistern_future_wait(future->admission, INFINITY, &refusal);
    cistern_future_unref(future->admission);
    if (!admitted)
        report_refusal(workers, future->argument, refusal, error);
    return admitted;
}

cistern_future *cistern_workers_submit(cistern_workers *workers, const cistern_task *task,
                                       cistern_error **error) {
    cistern_future *admission, *future = cistern_workers_offer(workers, task, &admission, error);
    if (!admission)
        return future;
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_configured(workers, &settings);
    cistern_future_wait(admission, settings.submit_timeout, NULL);
    if (cistern_workers_end_offer(workers, future, error))
        return future;
    cistern_future_unref(future);
    return NULL;
}

bool cistern_workers_execute(cistern_workers *workers, const cistern_task *task, cistern_error **error) {
    cistern_future *future = cistern_workers_submit(workers, task, error);
    bool accepted = future != NULL;
    cistern_future_unref(future);
    return accepted;
}

void cs_workers_never_defer(cistern_workers *workers) {
    workers->never_defers = true;
}

bool cs_workers_post(cistern_workers *workers, cs_work_item *item, void (*run)(cs_work_item *item),
                     cistern_error **error) {
    *item = (cs_work_item){.run = run, .since = cs_now()};
    cs_workers_lock(workers);
    bool posted = workers->state.has_ended ? cs_workers_fail_closed(workers, error)
                                           : cs_workers_accept_locked(workers, item, error);
    cs_workers_unlock(workers);
    return posted;
}

bool cistern_future_cancel(cistern_future *future) {
    if (!cs_future_pin_workers(future, cs_workers_pin))
        return false;
    cistern_workers *workers = future->workers;
    bool cancelled = false;
    cs_workers_lock(workers);
    if (future->running) {
        future->stopping = true;
        cancelled = future->period && !future->cancelled;
        if (cancelled)
            future->cancelled = CS_CANCELLED_BY_CALLER;
    } else if (future->item.queue && future->item.queue != &workers->state.blocked) {
        cancelled = true;
        cs_workers_finish_locked(workers, future, CS_CANCELLED_BY_CALLER);
        cs_workers_dispatch_locked(workers);
    }
    cs_workers_unlock(workers);
    cs_workers_unpin(workers);
    return cancelled;
}
