/* Scheduled tasks. One more thread, which exists only while there are any, moves them to the queue when they
 * are due. A repeating task is a single job that comes back here after each run, so it cannot pile up. */
#include "base/error.h"
#include "base/thread.h"
#include "workers/executor.h"

enum {
    MAX_SCHEDULED = 100000
};

static void add_locked(cs_workers_state *s, cistern_future *future, cs_time due) {
    cs_job *job = &future->job;
    future->place = CS_TASK_TIMER;
    job->rank = job->since = due;
    job->turn = s->queue.turns++;
    cs_job_insert(&s->timers, job);
    cs_list_push_back(&s->timed, &job->link);
    s->timed_count++;
    if (cs_job_first(&s->timers) == job)
        pthread_cond_signal(&s->timers_changed);
}

void cs_workers_unschedule_locked(cistern_workers *workers, cistern_future *future) {
    cs_workers_state *s = &workers->s;
    cs_heap_remove(&s->timers, &future->job.node);
    cs_list_remove(&future->job.link);
    if (--s->timed_count == 0)
        pthread_cond_signal(&s->timers_changed);
}

static void *keep_time(void *argument) {
    cistern_workers *workers = argument;
    cs_workers_state *s = &workers->s;
    cs_workers_lock(workers);
    while (s->timed_count > 0 || s->repeating > 0) {
        cs_job *first = cs_job_first(&s->timers);
        if (!first || first->since > cs_now()) {
            cs_cond_wait_until(&s->timers_changed, &s->lock, first ? first->since : CS_NEVER);
            /* The wait took the lock again without cs_workers_lock, and what is in the inbox came first. */
            if (s->inbox_is_open)
                cs_workers_empty_inbox_locked(workers, true);
            continue;
        }
        /* It was accepted when it was scheduled, so the queue's bound does not apply. */
        cistern_future *future = cs_future_of(first);
        cs_workers_unschedule_locked(workers, future);
        if (!cs_workers_enqueue_locked(workers, first, &future->error)) {
            s->stats.failed++;
            cs_workers_end_locked(workers, future);
        }
        cs_workers_unlock(workers);
        cs_workers_lock(workers);
    }
    s->has_timer_thread = false;
    cs_workers_unlock(workers);
    cs_workers_depart(workers);
    return NULL;
}

bool cs_workers_schedule_locked(cistern_workers *workers, cistern_future *future, cs_time due,
                                cistern_error **error) {
    cs_workers_state *s = &workers->s;
    /* Those that came due and found no thread count too, or they could grow without bound. */
    if (s->timed_count >= MAX_SCHEDULED || s->queue.count - workers->settings.queue >= MAX_SCHEDULED)
        return cs_fail(error, CISTERN_OVERLOADED, "workers '%s' already hold %d scheduled tasks",
                       workers->name, MAX_SCHEDULED);
    if (!s->has_timer_thread && !cs_workers_launch_locked(workers, "cistern-timer", keep_time, error))
        return false;
    s->has_timer_thread = true;
    s->repeating += future->period != 0;
    add_locked(s, future, due);
    return true;
}

void cs_workers_repeat_locked(cistern_workers *workers, cistern_future *future, cs_time now) {
    cs_time covered = future->fixed_rate ? (now - future->job.since) % future->period : 0;
    add_locked(&workers->s, future, cs_after(now - covered, future->period));
}
