/* The way in and the early way out: accepting a task, what happens when there is no room, and cancelling. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"
#include "base/sized.h"
#include "workers/executor.h"
#include "workers/workers.h"

enum {
    MAX_LOBBY = 65536
};

typedef enum {
    REFUSED,
    ACCEPTED,
    RUN_HERE,
    IN_LOBBY
} verdict;

static bool has_room_locked(const cistern_workers *workers) {
    const cs_workers_state *s = &workers->s;
    return s->queue.count < workers->settings.queue ||
           (s->queue.count == 0 && s->ready_count + s->running < workers->max);
}

static bool fail_closed(const cistern_workers *workers, cistern_error **error) {
    return cs_fail(error, CISTERN_CLOSED, "workers '%s' are closed", workers->name);
}

static verdict refuse_full_locked(cistern_workers *workers, cistern_code code, const char *remark,
                                  cistern_error **error) {
    const cs_workers_state *s = &workers->s;
    const cistern_histogram *run = &s->stats.run;
    cs_fail(error, code, "workers '%s' are full (%d of %d threads busy, %lld tasks queued)%s", workers->name,
            s->ready_count + s->running, workers->max, (long long)s->queue.count, remark);
    if (code == CISTERN_OVERLOADED) {
        /* About as long as the queue takes to drain. */
        double mean = run->count ? run->sum / (double)run->count : 1;
        char text[32];
        snprintf(text, sizeof text, "%.0f", fmax(1, ceil(mean * (double)s->queue.count / workers->max)));
        cs_error_set(*error, "retry_after", text);
    }
    return REFUSED;
}

/* ---- Cancelling ---- */

void cs_workers_cancel_locked(cistern_workers *workers, cistern_future *future, cs_task_fate fate) {
    if (future->place == CS_TASK_TIMER) {
        cs_workers_unschedule_locked(workers, future);
    } else if (future->place == CS_TASK_QUEUE) {
        cs_job_queue_remove(&workers->s.queue, &future->job);
    } else {
        cs_list_remove(&future->job.link);
        workers->s.ready_count--;
    }
    future->fate = fate;
    cs_workers_end_locked(workers, future);
}

bool cistern_future_cancel(cistern_future *future) {
    if (!cs_future_hold_workers(future, cs_workers_pin))
        return false;
    cistern_workers *workers = future->workers;
    bool cancelled = false;
    cs_workers_lock(workers);
    if (future->place == CS_TASK_RUNNING) {
        cs_future_ask_to_stop(future);
        cancelled = future->period && future->fate == CS_FATE_RAN;
        if (cancelled)
            future->fate = CS_FATE_CANCELLED;
    } else if (future->place != CS_TASK_NOWHERE && future->place != CS_TASK_LOBBY) {
        cancelled = true;
        cs_workers_cancel_locked(workers, future, CS_FATE_CANCELLED);
        cs_workers_dispatch_locked(workers);
    }
    cs_workers_unlock(workers);
    cs_workers_unpin(workers);
    return cancelled;
}

/* A schedule is never the victim: one burst would end it for good. */
static bool drop_oldest_locked(cistern_workers *workers) {
    CS_EACH(link, &workers->s.queue.arrivals) {
        cs_job *job = cs_job_of(link);
        if (!job->run && !cs_future_of(job)->scheduled) {
            cs_workers_cancel_locked(workers, cs_future_of(job), CS_FATE_DISPLACED);
            return true;
        }
    }
    return false;
}

/* ---- The lobby, where `rank` is a task's deadline ---- */

static cistern_future *first_in_lobby(cs_workers_state *s) {
    return s->lobby_count > 0 ? cs_future_of(cs_job_of(s->lobby.next)) : NULL;
}

/* The ticket ends with the answer: no error if the task was let in. */
static void answer_locked(cistern_workers *workers, cistern_future *future, bool in_time) {
    cs_workers_state *s = &workers->s;
    cistern_future *ticket = future->ticket;
    cs_list_remove(&future->job.link);
    s->lobby_count--;
    if (workers->closed)
        fail_closed(workers, &ticket->error);
    else if (!in_time)
        refuse_full_locked(workers, CISTERN_TIMEOUT, ", and no room came within submit_timeout",
                           &ticket->error);
    else
        cs_workers_enqueue_locked(workers, &future->job, &ticket->error);

    if (ticket->error) {
        s->stats.rejected++;
        future->release = NULL;
        cs_workers_end_locked(workers, future);
    } else {
        s->stats.submitted++;
    }
    cs_workers_end_locked(workers, ticket);
}

/* Deadlines are checked here too, because a waiting coroutine can vanish without settling. */
void cs_workers_admit_locked(cistern_workers *workers) {
    cs_time now = cs_now();
    for (cistern_future *first; (first = first_in_lobby(&workers->s));) {
        bool in_time = now < first->job.rank;
        if (in_time && !has_room_locked(workers))
            break;
        answer_locked(workers, first, in_time);
    }
}

void cs_workers_empty_lobby_locked(cistern_workers *workers) {
    for (cistern_future *first; (first = first_in_lobby(&workers->s));)
        answer_locked(workers, first, false);
}

static verdict enter_lobby_locked(cistern_workers *workers, cistern_future *future, cistern_error **error) {
    cs_workers_state *s = &workers->s;
    cs_workers_admit_locked(workers);
    if (s->lobby_count >= MAX_LOBBY)
        return refuse_full_locked(workers, CISTERN_OVERLOADED, ", and too many callers wait for room", error);
    future->ticket = cs_future_new(error);
    if (!future->ticket)
        return REFUSED;
    future->place = CS_TASK_LOBBY;
    future->job.rank = cs_after(future->job.since, cs_from_seconds(workers->settings.submit_timeout));
    cs_list_push_back(&s->lobby, &future->job.link);
    s->lobby_count++;
    return IN_LOBBY;
}

static void report_refusal(cistern_workers *workers, void *argument, cistern_error *refusal,
                           cistern_error **error) {
    cs_workers_emit(workers, (cistern_workers_event){
                                 .type = CISTERN_WORKERS_REJECTED, .argument = argument, .error = refusal});
    cs_fail_with(error, refusal);
}

bool cs_workers_settle(cistern_workers *workers, cistern_future *future, cistern_future *ticket,
                       cistern_error **error) {
    cs_workers_lock(workers);
    if (!cistern_future_done(ticket) && future->place == CS_TASK_LOBBY)
        answer_locked(workers, future, false);
    cs_workers_unlock(workers);

    /* Another thread may have answered and be about to end the ticket. */
    cistern_error *refusal = NULL;
    bool admitted = cistern_future_wait(ticket, INFINITY, &refusal);
    cistern_future_unref(ticket);
    if (!admitted)
        report_refusal(workers, future->argument, refusal, error);
    return admitted;
}

/* ---- Accepting ---- */

static verdict judge_locked(cistern_workers *workers, cistern_future *future, const cistern_task *task,
                            cistern_error **error) {
    if (workers->closed) {
        fail_closed(workers, error);
        return REFUSED;
    }
    if (cs_threads_deferred()) {
        if (!future->scheduled)
            return RUN_HERE;
        cs_fail(error, CISTERN_INVALID,
                "a server's master process has no threads to keep a schedule: schedule the task after the "
                "fork (in nginx, in init_worker_by_lua)");
        return REFUSED;
    }
    if (future->scheduled) {
        cs_time due = cs_after(future->job.since, cs_from_seconds(task->after));
        return cs_workers_schedule_locked(workers, future, due, error) ? ACCEPTED : REFUSED;
    }
    if (!has_room_locked(workers)) {
        cistern_on_full on_full = workers->settings.on_full;
        if (on_full == CISTERN_CALLER_RUNS && task->in_loop)
            return refuse_full_locked(workers, CISTERN_OVERLOADED,
                                      ", and caller_runs is refused inside an event loop", error);
        if (on_full == CISTERN_CALLER_RUNS)
            return RUN_HERE;
        if (on_full == CISTERN_WAIT && !task->in_loop)
            return enter_lobby_locked(workers, future, error);
        if (on_full != CISTERN_DROP_OLDEST || !drop_oldest_locked(workers))
            return refuse_full_locked(workers, CISTERN_OVERLOADED, "", error);
    }
    return cs_workers_enqueue_locked(workers, &future->job, error) ? ACCEPTED : REFUSED;
}

/* The spare is zeroed only if it is needed, since every task passes here. */
static const cistern_task *whole_task(const cistern_task *task, cistern_task *spare) {
    if (task->size >= sizeof *task || task->size < sizeof task->size)
        return task;
    *spare = (cistern_task){0};
    return cs_sized_read(task, spare, sizeof *spare);
}

static bool check_task(const cistern_task *task, cistern_error **error) {
    if (task->size < sizeof task->size)
        return cs_fail(error, CISTERN_INVALID, "the task's size is not set");
    if (!task->run)
        return cs_fail(error, CISTERN_INVALID, "the task has no function to run");
    if (!(task->after >= 0 && task->every >= 0 && task->delay >= 0))
        return cs_fail(error, CISTERN_INVALID, "after, every and delay must not be negative");
    if (task->every > 0 && task->delay > 0)
        return cs_fail(error, CISTERN_INVALID, "a schedule has every or delay, not both");
    return true;
}

static bool has_schedule(const cistern_task *task) {
    return task->after + task->every + task->delay > 0;
}

static void describe(cistern_future *future, cistern_workers *workers, const cistern_task *task) {
    double period = task->every + task->delay;
    cs_future_describe(future, workers, task, false, cs_now());
    future->period = period > 0 ? cs_from_seconds(fmax(period, 1e-9)) : 0;
    future->scheduled = has_schedule(task);
    future->fixed_rate = task->every > 0;
}

static cistern_future *offer(cistern_workers *workers, const cistern_task *task, cistern_future *storage,
                             cistern_future **ticket, double *patience, cistern_error **error) {
    *ticket = NULL;
    cistern_task spare;
    task = whole_task(task, &spare);
    if (!check_task(task, error)) {
        free(storage);
        return NULL;
    }
    cistern_future *future = has_schedule(task) ? NULL : cs_workers_slip_in(workers, task, false, storage);
    if (future)
        return future;
    future = storage ? storage : cs_future_new(error);
    if (!future)
        return NULL;
    describe(future, workers, task);

    cistern_error *refusal = NULL;
    cs_workers_lock(workers);
    cistern_workers_stats *stats = &workers->s.stats;
    if (workers->s.threads < workers->min)
        cs_workers_reach_min_locked(workers, NULL);
    verdict result = judge_locked(workers, future, task, &refusal);
    if (result == IN_LOBBY) {
        *ticket = future->ticket;
        *patience = workers->settings.submit_timeout;
    } else {
        *(result == REFUSED ? &stats->rejected : &stats->submitted) += 1;
    }
    if (result == RUN_HERE)
        stats->caller_ran++;
    if (result == ACCEPTED)
        cs_workers_open_inbox_locked(workers);
    cs_workers_unlock(workers);

    if (result == RUN_HERE)
        cs_workers_run_here(workers, future);
    if (result != REFUSED)
        return future;
    cs_future_discard(future);
    report_refusal(workers, task->argument, refusal, error);
    return NULL;
}

cistern_future *cs_workers_offer(cistern_workers *workers, const cistern_task *task, cistern_future *storage,
                                 cistern_future **ticket, cistern_error **error) {
    double patience;
    return offer(workers, task, storage, ticket, &patience, error);
}

cistern_future *cistern_workers_submit(cistern_workers *workers, const cistern_task *task,
                                       cistern_error **error) {
    cistern_future *ticket;
    double patience = 0;
    cistern_future *future = offer(workers, task, NULL, &ticket, &patience, error);
    if (!ticket)
        return future;
    cistern_future_wait(ticket, patience, NULL);
    if (cs_workers_settle(workers, future, ticket, error))
        return future;
    cistern_future_unref(future);
    return NULL;
}

bool cistern_workers_execute(cistern_workers *workers, const cistern_task *task, cistern_error **error) {
    cistern_task spare;
    task = whole_task(task, &spare);
    if (!check_task(task, error))
        return false;
    if (!has_schedule(task) && cs_workers_slip_in(workers, task, true, NULL))
        return true;
    cistern_future *future = cistern_workers_submit(workers, task, error);
    bool accepted = future != NULL;
    cistern_future_unref(future);
    return accepted;
}

bool cs_workers_post(cistern_workers *workers, cs_job *job, void (*run)(cs_job *job), cistern_error **error) {
    job->run = run;
    job->since = cs_now();
    cs_workers_lock(workers);
    bool posted =
        workers->s.has_ended ? fail_closed(workers, error) : cs_workers_enqueue_locked(workers, job, error);
    cs_workers_unlock(workers);
    return posted;
}
