/* A pool's threads: when one starts, sleeps and leaves, and how it runs a task. */
#include <errno.h>
#include <semaphore.h>

#include "metrics/histogram.h"
#include "workers/executor.h"

/* A stream is at least this many tasks in a row, at this pace or faster. */
#define STREAM_LENGTH 4
#define STREAM_PACE (2 * CS_MICROSECOND)

typedef struct {
    cs_link link;       /* in `idle`, then in `to_wake` */
    bool chosen;        /* under the lock: a post is on its way */
    sem_t wake;         /* posted outside the lock, so that the thread does not wake only to wait for it */
    atomic_bool posted; /* repeats the semaphore's ordering for ThreadSanitizer, which misses sem_clockwait */
} sleeper;

typedef struct {
    cs_time started, ended;
    cistern_error *error;
} outcome;

static _Thread_local cistern_future *current;

bool cistern_task_stopping(void) {
    return current && (cs_future_asked_to_stop(current) || atomic_load(&current->workers->halting));
}

/* ---- Giving work to threads ---- */

static void wake_locked(cs_workers_state *s) {
    cs_link *link = cs_list_pop_front(&s->idle);
    CS_CONTAINER(link, sleeper, link)->chosen = true;
    cs_list_push_back(&s->to_wake, link);
    s->waking++;
}

void cs_workers_rouse(cs_link *link) {
    sleeper *one = CS_CONTAINER(link, sleeper, link);
    atomic_store(&one->posted, true);
    sem_post(&one->wake);
}

void cs_workers_wake_all_locked(cistern_workers *workers) {
    while (!cs_list_empty(&workers->s.idle))
        wake_locked(&workers->s);
}

/* One thread is woken at a time, and wakes the next if work is left: a burst costs its submitter one
 * system call. */
static void wake_if_needed_locked(cs_workers_state *s) {
    if (s->ready_count > 0 && s->waking == 0 && !cs_list_empty(&s->idle))
        wake_locked(s);
}

static void place(cs_job *job, cs_task_place where) {
    if (!job->run)
        cs_future_of(job)->place = where;
}

static void promote_locked(cistern_workers *workers) {
    cs_workers_state *s = &workers->s;
    while (s->queue.count > 0 && s->ready_count + s->running < workers->max) {
        if (s->ready_count + s->running == s->threads && !cs_workers_add_thread_locked(workers, NULL))
            break;
        cs_job *job = cs_job_queue_take(&s->queue);
        place(job, CS_TASK_READY);
        cs_list_push_back(&s->ready, &job->link);
        s->ready_count++;
    }
}

static void refill_locked(cistern_workers *workers) {
    promote_locked(workers);
    if (workers->s.lobby_count > 0)
        cs_workers_admit_locked(workers);
}

void cs_workers_dispatch_locked(cistern_workers *workers) {
    refill_locked(workers);
    wake_if_needed_locked(&workers->s);
}

bool cs_workers_enqueue_locked(cistern_workers *workers, cs_job *job, cistern_error **error) {
    cs_workers_state *s = &workers->s;
    if (s->threads == 0 && !cs_workers_add_thread_locked(workers, error))
        return false;
    job->rank = job->run ? 0 : -(int64_t)cs_future_of(job)->priority;
    place(job, CS_TASK_QUEUE);
    cs_job_queue_add(&s->queue, job);
    promote_locked(workers);
    wake_if_needed_locked(s);
    return true;
}

/* ---- Running a task ---- */

static cs_time later(cs_time a, cs_time b) {
    return a > b ? a : b;
}

static void announce(cistern_workers *workers, cistern_workers_event_type type, const cistern_future *future,
                     const outcome *result) {
    cs_workers_emit(workers,
                    (cistern_workers_event){.type = type,
                                            .argument = future->argument,
                                            .error = result->error,
                                            .wait = cs_to_seconds(result->started - future->job.since),
                                            .run = cs_to_seconds(result->ended - result->started)});
}

/* One task's end serves as the next one's start, so `clock` is read again after anything that may take long.
 */
static inline outcome run_task(cistern_workers *workers, cistern_future *future, cs_task_clock *clock) {
    outcome result = {.started = later(clock->time, future->job.since)};
    result.ended = result.started;
    if (cs_workers_wants(workers, CISTERN_WORKERS_TASK_START))
        announce(workers, CISTERN_WORKERS_TASK_START, future, &result);
    cistern_future *outer = current;
    current = future;
    result.error = future->run(future->argument);
    current = outer;
    result.ended = later(cs_task_clock_read(clock), result.started);
    if (cs_workers_wants(workers, CISTERN_WORKERS_TASK_END)) {
        announce(workers, CISTERN_WORKERS_TASK_END, future, &result);
        cs_task_clock_read(clock);
    }
    if (future->unheld && future->release) {
        future->release(future->argument);
        cs_task_clock_read(clock);
    }
    return result;
}

/* The counters move before the future ends, so whoever waited for it reads them up to date. */
static void record_locked(cistern_workers *workers, cistern_future *future, const outcome *result) {
    cistern_workers_stats *stats = &workers->s.stats;
    cs_histogram_add(&stats->wait, result->started - future->job.since);
    cs_histogram_add(&stats->run, result->ended - result->started);
    *(result->error ? &stats->failed : &stats->completed) += 1;
    future->has_run = true;

    if (future->unheld) {
        if (result->error)
            cistern_error_free(result->error);
        cs_workers_retire_locked(workers, future, result->ended);
        return;
    }

    if (future->period && future->fate == CS_FATE_RAN && !result->error) {
        if (!workers->closed) {
            cs_workers_repeat_locked(workers, future, result->ended);
            return;
        }
        future->fate = CS_FATE_SHUT_DOWN;
    }
    /* A cancel that succeeded has promised how the future ends. */
    if (future->fate == CS_FATE_RAN)
        future->error = result->error;
    else
        cistern_error_free(result->error);
    cs_workers_end_locked(workers, future);
}

void cs_workers_run_here(cistern_workers *workers, cistern_future *future) {
    outcome result = run_task(workers, future, &(cs_task_clock){.time = cs_now()});
    cs_workers_lock(workers);
    record_locked(workers, future, &result);
    cs_workers_unlock(workers);
}

/* ---- A thread's life ---- */

/* A thread only takes from the front of the queue, so it leaves the inbox open. */
static void relock(cistern_workers *workers) {
    pthread_mutex_lock(&workers->s.lock);
}

void cs_workers_step_aside(void) {
    nanosleep(&(struct timespec){.tv_nsec = 20 * CS_MICROSECOND}, NULL);
}

/* Tasks this short take less time than passing the lock between processors does. A thread that collides over
 * one steps aside, and the other runs hundreds of them from its own cache meanwhile. True if it waited. */
static bool relock_after(cistern_workers *workers, cs_time run_time) {
    if (pthread_mutex_trylock(&workers->s.lock) == 0)
        return false;
    if (run_time < CS_MICROSECOND)
        cs_workers_step_aside();
    relock(workers);
    return true;
}

/* Releases the lock for the length of the job. */
static void run_next_locked(cistern_workers *workers, cs_task_clock *clock) {
    cs_workers_state *s = &workers->s;
    cs_job *job = cs_job_of(cs_list_pop_front(&s->ready));
    s->ready_count--;
    s->running++;
    place(job, CS_TASK_RUNNING);
    cs_future_prefetch(s->queue.arrivals.next->next);
    wake_if_needed_locked(s);
    if (cs_list_empty(&s->endings) && cs_list_empty(&s->to_wake)) {
        pthread_mutex_unlock(&s->lock);
    } else {
        cs_workers_unlock(workers);
        cs_task_clock_read(clock);
    }

    if (job->run) {
        job->run(job);
        relock(workers);
        cs_task_clock_read(clock);
    } else {
        outcome result = run_task(workers, cs_future_of(job), clock);
        if (relock_after(workers, result.ended - result.started))
            cs_task_clock_read(clock);
        record_locked(workers, cs_future_of(job), &result);
    }
    s->running--;
    if (s->queue.count == 0 && s->inbox_is_open)
        cs_workers_empty_inbox_locked(workers, false);
    refill_locked(workers);
}

static bool await_post(sleeper *self, cs_time deadline) {
    struct timespec until = cs_to_timespec(deadline);
    int status;
    do
        status =
            deadline < CS_NEVER ? sem_clockwait(&self->wake, CLOCK_MONOTONIC, &until) : sem_wait(&self->wake);
    while (status != 0 && errno == EINTR);
    return status == 0 && atomic_exchange(&self->posted, false);
}

static void sleep_locked(cistern_workers *workers, sleeper *self, cs_time deadline) {
    self->chosen = false;
    cs_list_push_front(&workers->s.idle, &self->link);
    cs_workers_unlock(workers);
    bool posted = await_post(self, deadline);
    relock(workers);
    if (!self->chosen) {
        cs_list_remove(&self->link);
        return;
    }
    if (!posted) {
        cs_workers_unlock(workers);
        await_post(self, CS_NEVER);
        relock(workers);
    }
    workers->s.waking--;
}

/* A thread that outruns a stream of tasks would be woken for every few, at the price of a system call to the
 * submitter. So it looks again by itself in a moment, and counts as being woken meanwhile. */
static void nap_locked(cistern_workers *workers) {
    workers->s.waking++;
    cs_workers_unlock(workers);
    cs_workers_step_aside();
    relock(workers);
    workers->s.waking--;
}

/* Returns why the thread leaves. */
static const char *serve_locked(cistern_workers *workers, sleeper *self) {
    cs_workers_state *s = &workers->s;
    cs_task_clock clock = {0};
    cs_time idle_since = cs_task_clock_read(&clock), awake_since = idle_since;
    int64_t streak = 0;
    for (;;) {
        if (s->threads > workers->max && s->threads > s->ready_count + s->running)
            return "resize";
        if (s->ready_count > 0) {
            run_next_locked(workers, &clock);
            idle_since = clock.time;
            streak++;
            continue;
        }
        if (!cs_list_empty(&s->endings)) {
            /* Ending a future runs its callbacks, and a thread that is doing so must not pass for asleep. */
            cs_workers_unlock(workers);
            relock(workers);
            cs_task_clock_read(&clock);
            continue;
        }
        if (workers->closed)
            return "closed";
        cs_time now = clock.time, deadline = CS_NEVER;
        if (s->threads > workers->min)
            deadline = cs_after(idle_since, cs_from_seconds(workers->settings.keep_alive));
        if (s->spares_until && now >= cs_earlier(s->spares_until, deadline)) {
            cs_workers_drop_spares_locked(workers);
            cs_task_clock_read(&clock);
            continue;
        }
        if (now >= deadline)
            return "idle";
        if (streak >= STREAM_LENGTH && now - awake_since < streak * STREAM_PACE)
            nap_locked(workers);
        else
            sleep_locked(workers, self, s->spares_until ? cs_earlier(s->spares_until, deadline) : deadline);
        awake_since = cs_task_clock_read(&clock);
        streak = 0;
    }
}

static void *work(void *argument) {
    cistern_workers *workers = argument;
    sleeper self = {0};
    sem_init(&self.wake, 0, 0);
    /* The hooks are in place once the thread's maker lets go of the lock. */
    relock(workers);
    cs_workers_unlock(workers);
    cs_workers_emit(workers, (cistern_workers_event){.type = CISTERN_WORKERS_THREAD_START});

    relock(workers);
    const char *reason = serve_locked(workers, &self);
    workers->s.threads--;
    wake_if_needed_locked(&workers->s);
    cs_workers_unlock(workers);

    cs_workers_emit(workers, (cistern_workers_event){.type = CISTERN_WORKERS_THREAD_STOP, .reason = reason});
    sem_destroy(&self.wake);
    cs_workers_depart(workers);
    return NULL;
}

bool cs_workers_add_thread_locked(cistern_workers *workers, cistern_error **error) {
    cs_workers_state *s = &workers->s;
    if (!cs_workers_launch_locked(workers, "cistern-worker", work, error))
        return false;
    s->threads++;
    s->stats.threads_started++;
    if (s->threads > s->stats.peak_threads)
        s->stats.peak_threads = s->threads;
    return true;
}
