/* The inside of a worker pool, shared by the files of this directory.
 *
 * A task moves [lobby or timer] -> queue -> ready -> running. It is ready once a thread is set aside for it,
 * so the queue's bound and order never depend on how soon that thread is given a CPU.
 *
 * Always: ready + running <= threads, and there is a thread while the queue holds anything.
 * Locks: the pool's, then the inbox's. The one in future.c is never held with either.
 */
#ifndef CS_WORKERS_EXECUTOR_H
#define CS_WORKERS_EXECUTOR_H

#include <pthread.h>

#include "base/process.h"
#include "workers/clock.h"
#include "workers/future.h"
#include "workers/queue.h"

typedef struct cs_workers_spares {
    cs_link *first;
    int64_t count;
} cs_workers_spares;

/* Under its own lock, and padded so that submitters share no cache line with the pool's threads. */
typedef struct cs_workers_inbox {
    char before[CS_CACHE_LINE];
    atomic_bool locked;
    cs_link jobs;
    int64_t count, room;
    cs_task_clock clock;
    cs_workers_spares spares;
    char after[CS_CACHE_LINE];
} cs_workers_inbox;

/* What a forked child starts afresh. All but the inbox is under `lock`. */
typedef struct cs_workers_state {
    cs_workers_inbox inbox;
    pthread_mutex_t lock;
    bool inbox_is_open;
    cs_workers_spares spent;
    cs_time spares_until; /* when a burst's spares are to be freed; 0 if there are few */
    cs_job_queue queue;
    cs_link ready;
    int ready_count, running;
    int threads;  /* those that will take another job */
    int alive;    /* those, the ones that are leaving, and the timer's */
    cs_link idle; /* sleeping threads, the latest first, so that the surplus stays idle and leaves */
    int waking;   /* threads that were woken and have not looked for work yet */

    cs_link lobby;
    int lobby_count;

    cs_heap timers; /* ranked by when they are due */
    cs_link timed;  /* the same jobs */
    int timed_count;
    int repeating; /* wherever they are; the timer's thread stays for them */
    bool has_timer_thread;
    pthread_cond_t timers_changed;

    /* What cs_workers_unlock has to do once the lock is free. */
    cs_link endings;
    cs_link to_wake;

    cistern_future *ended;
    bool has_ended;
    cistern_workers_stats stats; /* the counters and histograms */
} cs_workers_state;

struct cistern_workers {
    char name[CISTERN_NAME_SIZE];
    cistern_workers_hooks hooks;
    atomic_uint mask;
    atomic_int references;
    atomic_int pins; /* keep the memory: one for all references, and one for each thread */
    atomic_uint epoch;
    atomic_bool halting;

    /* Under the lock. */
    cistern_workers_settings settings;
    int decided_min, decided_max; /* negative if there is no decision */
    int min, max;                 /* in force */
    bool closed;

    cs_workers_state s;
};

/* workers.c */
void cs_workers_start_afresh(cistern_workers *workers);

static inline void cs_workers_follow_fork(cistern_workers *workers) {
    if (atomic_load_explicit(&workers->epoch, memory_order_acquire) != cs_fork_epoch() * 2)
        cs_workers_start_afresh(workers);
}

void cs_workers_lock(cistern_workers *workers);
/* Does not touch the pool once the lock is free, so a job may then drop the last reference. */
void cs_workers_unlock(cistern_workers *workers);
void cs_workers_pin(cistern_workers *workers);
void cs_workers_unpin(cistern_workers *workers);
/* The future ends, with the error and fate that it has, when the lock is released. */
void cs_workers_end_locked(cistern_workers *workers, cistern_future *future);
/* Starts a detached thread, which must finish with cs_workers_depart. */
bool cs_workers_launch_locked(cistern_workers *workers, const char *name, void *(*run)(void *),
                              cistern_error **error);
void cs_workers_depart(cistern_workers *workers);

static inline bool cs_workers_wants(cistern_workers *workers, cistern_workers_event_type type) {
    return atomic_load_explicit(&workers->mask, memory_order_relaxed) & (1U << type);
}

void cs_workers_emit(cistern_workers *workers, cistern_workers_event event);

/* settings.c */
/* How much of a caller's struct there is. One with no size is taken to be whole. */
#define CS_SIZE_OR_WHOLE(given) ((given)->size ? (given)->size : sizeof *(given))

/* Lays as much as there is of `given` over `settings`, and checks the result. */
bool cs_workers_read_settings(cistern_workers_settings *settings, const cistern_workers_settings *given,
                              cistern_error **error);
bool cs_workers_reach_min_locked(cistern_workers *workers, cistern_error **error);

/* threads.c */
bool cs_workers_add_thread_locked(cistern_workers *workers, cistern_error **error);
/* Fails only if there is no thread and none can be started. */
bool cs_workers_enqueue_locked(cistern_workers *workers, cs_job *job, cistern_error **error);
/* Call it whenever a thread or a place in the queue may have become free. */
void cs_workers_dispatch_locked(cistern_workers *workers);
void cs_workers_wake_all_locked(cistern_workers *workers);
/* Wakes a thread that was taken from `to_wake`. */
void cs_workers_rouse(cs_link *link);
/* Sleeps for a moment. */
void cs_workers_step_aside(void);
/* Runs a task that was never queued, and ends its future. */
void cs_workers_run_here(cistern_workers *workers, cistern_future *future);

/* submit.c */
void cs_workers_admit_locked(cistern_workers *workers);
void cs_workers_empty_lobby_locked(cistern_workers *workers);
/* Takes a task from the timers, the queue or the ready list, and ends it. */
void cs_workers_cancel_locked(cistern_workers *workers, cistern_future *future, cs_task_fate fate);

/* inbox.c */
/* Queues a task that has no schedule, in `storage` unless that is NULL. Returns its future, which is not the
 * caller's to touch if it is `unheld`, or NULL if the task must take the ordinary way. */
cistern_future *cs_workers_slip_in(cistern_workers *workers, const cistern_task *task, bool unheld,
                                   cistern_future *storage);
/* Ends a future that nobody else holds, and whose argument has been released. */
void cs_workers_retire_locked(cistern_workers *workers, cistern_future *future, cs_time now);
/* Releases the lock while it frees them. */
void cs_workers_drop_spares_locked(cistern_workers *workers);
void cs_workers_free_spares(cs_workers_spares *spares);
/* Opens it if it can be of use. Call it last, before the lock is released. */
void cs_workers_open_inbox_locked(cistern_workers *workers);
/* It also shuts if it was empty, for then a thread is about to be free. */
void cs_workers_empty_inbox_locked(cistern_workers *workers, bool shut);

/* timers.c */
bool cs_workers_schedule_locked(cistern_workers *workers, cistern_future *future, cs_time due,
                                cistern_error **error);
void cs_workers_repeat_locked(cistern_workers *workers, cistern_future *future, cs_time now);
void cs_workers_unschedule_locked(cistern_workers *workers, cistern_future *future);

#endif
