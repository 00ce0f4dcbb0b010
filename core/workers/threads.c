/* A pool's threads: when one starts, sleeps and leaves, and how it runs a task. */
#include "base/process.h"
#include "base/thread.h"
#include "metrics/histogram.h"
#include "workers/executor.h"

/* How long the memory of a burst waits for the next one. */
#define SPARES_LAST CS_SECOND
/* A stream is at least this many tasks in a row, at this pace or faster. */
#define STREAM_LENGTH 4
#define STREAM_PACE (2 * CS_MICROSECOND)
#define POLL_INTERVAL (20 * CS_MICROSECOND)

typedef struct {
    cs_link link; /* in `idle` until it is woken */
    pthread_cond_t woken;
} idle_thread;

typedef struct {
    cs_time started, ended;
    cistern_error *error;
} outcome;

static _Thread_local cistern_future *current;

bool cistern_task_stopping(void) {
    return current && (current->stopping || current->workers->stopping);
}

/* ---- Giving work to threads ---- */

static void *run_thread(void *argument);

static bool add_thread_locked(cistern_workers *workers, cistern_error **error) {
    cs_workers_state *state = &workers->state;
    if (!cs_workers_start_thread_locked(workers, "cistern-worker", run_thread, error))
        return false;
    state->threads++;
    state->stats.threads_started++;
    if (state->threads > state->stats.peak_threads)
        state->stats.peak_threads = state->threads;
    return true;
}

bool cs_workers_reach_min_locked(cistern_workers *workers, cistern_error **error) {
    while (workers->state.threads < workers->min && !workers->closed && !cs_threads_deferred()) {
        if (!add_thread_locked(workers, error))
            return false;
    }
    return true;
}

static void wake_one_locked(cs_workers_state *state) {
    pthread_cond_signal(&CS_CONTAINER(cs_list_pop_front(&state->idle), idle_thread, link)->woken);
    state->waking++;
}

void cs_workers_wake_all_locked(cistern_workers *workers) {
    while (!cs_list_empty(&workers->state.idle))
        wake_one_locked(&workers->state);
}

/* One thread is woken at a time, and wakes the next if work is left: a burst costs its submitter one
 * system call. */
static void wake_if_needed_locked(cs_workers_state *state) {
    if (state->ready.count > 0 && state->waking == 0 && !cs_list_empty(&state->idle))
        wake_one_locked(state);
}

static void fill_ready_locked(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    do {
        while (state->queued.count > 0 && cs_workers_active_locked(workers) < workers->max &&
               (cs_workers_active_locked(workers) < state->threads || add_thread_locked(workers, NULL)))
            cs_work_move(cs_work_queue_next(&state->queued), &state->ready);
    } while (cs_workers_unblock_first_locked(workers));
}

void cs_workers_dispatch_locked(cistern_workers *workers) {
    fill_ready_locked(workers);
    wake_if_needed_locked(&workers->state);
}

bool cs_workers_accept_locked(cistern_workers *workers, cs_work_item *item, cistern_error **error) {
    if (workers->state.threads == 0 && !add_thread_locked(workers, error))
        return false;
    cs_workers_queue_locked(workers, item);
    cs_workers_dispatch_locked(workers);
    return true;
}

/* ---- Running a task ---- */

static outcome run_task(cistern_workers *workers, cistern_future *future) {
    outcome result = {.started = cs_now()};
    cistern_workers_event event = {.type = CISTERN_WORKERS_TASK_START,
                                   .argument = future->argument,
                                   .wait = cs_to_seconds(result.started - future->item.since)};
    cs_workers_emit(workers, event);

    cistern_future *outer = current;
    current = future;
    result.error = future->run(future->argument);
    current = outer;
    result.ended = cs_now();

    event.type = CISTERN_WORKERS_TASK_END;
    event.error = result.error;
    event.run = cs_to_seconds(result.ended - result.started);
    cs_workers_emit(workers, event);
    return result;
}

/* At a fixed rate, the runs that a slow one covered are skipped. */
static cs_time next_due(const cistern_future *future, cs_time now) {
    cs_time covered = future->fixed_rate ? (now - future->item.since) % future->period : 0;
    return cs_after(now - covered, future->period);
}

static void count_run_locked(cistern_workers *workers, const cistern_future *future, const outcome *result) {
    cistern_workers_stats *stats = &workers->state.stats;
    cs_histogram_add(&stats->wait, result->started - future->item.since);
    cs_histogram_add(&stats->run, result->ended - result->started);
    *(result->error ? &stats->failed : &stats->completed) += 1;
}

/* The counters move before the future ends, so whoever waited for it reads them up to date. */
static void record_locked(cistern_workers *workers, cistern_future *future, const outcome *result) {
    count_run_locked(workers, future, result);
    future->running = false;
    future->has_run = true;

    if (future->cancelled) {
        /* A cancel that succeeded has promised how the future ends. */
        cistern_error_free(result->error);
        cs_workers_finish_locked(workers, future, future->cancelled);
    } else if (!future->period || result->error) {
        future->error = result->error;
        cs_workers_finish_locked(workers, future, CS_NOT_CANCELLED);
    } else if (workers->closed) {
        cs_workers_finish_locked(workers, future, CS_CANCELLED_BY_SHUTDOWN);
    } else {
        cs_workers_set_due_locked(workers, &future->item, next_due(future, result->ended));
    }
}

void cs_workers_run_here(cistern_workers *workers, cistern_future *future) {
    outcome result = run_task(workers, future);
    cs_workers_lock(workers);
    record_locked(workers, future, &result);
    cs_workers_unlock(workers);
}

/* ---- A thread's life ---- */

/* A thread only takes from the front of the queue, so it leaves the inbox open. */
static void relock(cistern_workers *workers) {
    pthread_mutex_lock(&workers->state.lock);
}

/* Releases the lock for the length of the task. */
static void run_task_locked(cistern_workers *workers, cistern_future *future) {
    bool in_burst = workers->state.inbox.is_open;
    future->running = true;
    cs_workers_unlock(workers);
    outcome result = run_task(workers, future);
    bool recycles = in_burst && !future->period && !result.error && cs_future_is_abandoned(future);
    if (recycles && future->release)
        future->release(future->argument);
    relock(workers);
    if (recycles) {
        count_run_locked(workers, future, &result);
        cs_inbox_recycle_locked(&workers->state.inbox, future);
    } else {
        record_locked(workers, future, &result);
    }
}

/* Releases the lock for the length of the item. */
static void run_next_locked(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    cs_work_item *item = cs_work_queue_next(&state->ready);
    cistern_future *future = cs_future_of(item);
    cs_work_move(item, NULL);
    state->running++;
    wake_if_needed_locked(state);
    if (future) {
        run_task_locked(workers, future);
    } else {
        cs_workers_unlock(workers);
        item->run(item);
        relock(workers);
    }
    state->running--;
    if (state->queued.count == 0 && state->inbox.is_open)
        state->stats.submitted += cs_inbox_drain_locked(&state->inbox, workers->settings.queue);
    fill_ready_locked(workers);
}

static void sleep_locked(cs_workers_state *state, cs_time deadline) {
    idle_thread self;
    cs_cond_init(&self.woken);
    cs_list_push_front(&state->idle, &self.link);
    cs_cond_wait_until(&self.woken, &state->lock, deadline);
    if (cs_list_empty(&self.link))
        state->waking--;
    cs_list_remove(&self.link);
    pthread_cond_destroy(&self.woken);
}

/* A thread that outruns a stream of tasks would be woken for every few, at the price of a system call to the
 * submitter. So it looks again by itself in a moment, and counts as being woken meanwhile. */
static void poll_locked(cs_workers_state *state) {
    state->waking++;
    pthread_mutex_unlock(&state->lock);
    nanosleep(&(struct timespec){.tv_nsec = POLL_INTERVAL}, NULL);
    pthread_mutex_lock(&state->lock);
    state->waking--;
}

/* Returns why the thread leaves. */
static const char *serve_locked(cistern_workers *workers) {
    cs_workers_state *state = &workers->state;
    cs_time idle_since = cs_now(), awake_since = idle_since;
    int64_t ran = 0; /* since then */
    for (;;) {
        if (state->threads > workers->max && state->threads > cs_workers_active_locked(workers))
            return "resize";
        if (state->ready.count > 0) {
            run_next_locked(workers);
            ran++;
            continue;
        }
        if (!cs_list_empty(&state->finished)) {
            /* Ending a future runs its callbacks, and a thread that is doing so must not pass for asleep. */
            cs_workers_unlock(workers);
            relock(workers);
            continue;
        }
        if (workers->closed)
            return "closed";
        cs_time now = cs_now(), deadline = CS_NEVER;
        idle_since = ran > 0 ? now : idle_since;
        if (state->threads > workers->min)
            deadline = cs_after(idle_since, cs_from_seconds(workers->settings.keep_alive));
        if (now >= deadline)
            return "idle";
        if (state->inbox.has_spares && now >= idle_since + SPARES_LAST)
            cs_inbox_free_spares_locked(&state->inbox);
        else if (state->inbox.has_spares)
            deadline = cs_earlier(deadline, idle_since + SPARES_LAST);
        if (ran >= STREAM_LENGTH && now - awake_since < ran * STREAM_PACE)
            poll_locked(state);
        else
            sleep_locked(state, deadline);
        awake_since = cs_now();
        ran = 0;
    }
}

static void *run_thread(void *argument) {
    cistern_workers *workers = argument;
    /* The hooks are in place once the thread's maker lets go of the lock. */
    relock(workers);
    cs_workers_unlock(workers);
    cs_workers_emit(workers, (cistern_workers_event){.type = CISTERN_WORKERS_THREAD_START});

    relock(workers);
    const char *reason = serve_locked(workers);
    workers->state.threads--;
    cs_inbox_free_spares_locked(&workers->state.inbox);
    wake_if_needed_locked(&workers->state);
    cs_workers_unlock(workers);

    cs_workers_emit(workers, (cistern_workers_event){.type = CISTERN_WORKERS_THREAD_STOP, .reason = reason});
    cs_workers_leave(workers);
    return NULL;
}
