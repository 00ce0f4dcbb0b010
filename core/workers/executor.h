/* The inside of a worker pool, shared by the files of this directory. Each of them calls only those that are
 * listed above it here.
 *
 * A task moves [blocked or scheduled] -> queued -> ready -> running. It is ready once a thread is set aside
 * for it, so the queue's bound and order never depend on how soon that thread is given a CPU.
 *
 * Always: ready + running <= threads, and there is a thread while anything is blocked or queued.
 * Locks: the pool's, then the inbox's. The one in future.c is never held with either.
 */
#ifndef CS_WORKERS_EXECUTOR_H
#define CS_WORKERS_EXECUTOR_H

#include "workers/inbox.h"

/* What a forked child starts afresh. All but the inbox is under `lock`. */
typedef struct {
    pthread_mutex_t lock;
    cs_work_queue blocked;   /* not accepted yet: their submitters wait for room. `rank` is the deadline */
    cs_work_queue scheduled; /* ranked by when they are due */
    cs_work_queue queued, ready;
    int running;
    cs_link finished; /* futures that end once the lock is free */

    int threads;  /* those that will take another item */
    int alive;    /* those, the ones that are leaving, and the timer's */
    cs_link idle; /* sleeping threads, the latest first, so that the surplus stays idle and leaves */
    int waking;   /* threads that were woken and have not looked for work yet */

    int repeating; /* wherever they are; the timer's thread stays for them */
    bool has_timer_thread;
    pthread_cond_t schedule_changed;

    cistern_future *ended;
    bool has_ended;
    cistern_workers_stats stats; /* the counters and histograms */
    cs_inbox inbox;
} cs_workers_state;

struct cistern_workers {
    char name[CISTERN_NAME_SIZE];
    cistern_workers_hooks hooks;
    bool never_defers;
    atomic_uint mask;
    atomic_int references;
    atomic_int pins; /* keep the memory: one for all references, and one for each thread */
    atomic_uint epoch;
    atomic_bool stopping; /* every running task has been asked to */

    /* Under the lock. */
    cistern_workers_settings settings;
    int decided_min, decided_max; /* negative if there is no decision */
    int min, max;                 /* in force */
    bool closed;

    cs_workers_state state;
};

static inline int cs_workers_active_locked(const cistern_workers *workers) {
    return (int)workers->state.ready.count + workers->state.running;
}

/* How much of a caller's struct there is. One with no size is taken to be whole. */
#define CS_SIZE_OR_WHOLE(given) ((given)->size ? (given)->size : sizeof *(given))

/* executor.c */
/* Sets the state up, in a new pool or a forked child. */
void cs_workers_follow_fork(cistern_workers *workers);
/* It drains and closes the inbox, so its callers need not know of that. */
void cs_workers_lock(cistern_workers *workers);
/* Ends the finished futures. It does not touch the pool once the lock is free, so an item may then drop the
 * last reference. */
void cs_workers_unlock(cistern_workers *workers);
void cs_workers_pin(cistern_workers *workers);
void cs_workers_unpin(cistern_workers *workers);
void cs_workers_emit(cistern_workers *workers, cistern_workers_event event);
bool cs_workers_fail_closed(const cistern_workers *workers, cistern_error **error);
void cs_workers_queue_locked(cistern_workers *workers, cs_work_item *item);
void cs_workers_set_due_locked(cistern_workers *workers, cs_work_item *item, cs_time due);
void cs_workers_finish_locked(cistern_workers *workers, cistern_future *future, cs_cancel_reason cancelled);
/* Starts a detached thread, which must end with cs_workers_leave. */
bool cs_workers_start_thread_locked(cistern_workers *workers, const char *name, void *(*run)(void *),
                                    cistern_error **error);
void cs_workers_leave(cistern_workers *workers);
void cs_workers_check_end_locked(cistern_workers *workers);

/* room.c */
bool cs_workers_have_room_locked(const cistern_workers *workers);
bool cs_workers_fail_full_locked(const cistern_workers *workers, cistern_code code, const char *remark,
                                 cistern_error **error);
/* Makes room by cancelling a task. False if there is none to cancel. */
bool cs_workers_drop_oldest_locked(cistern_workers *workers);
/* Gives the future its `admission`. */
bool cs_workers_block_locked(cistern_workers *workers, cistern_future *future, cistern_error **error);
/* Refuses a blocked task, because the pool has closed or the task's time is up. */
void cs_workers_refuse_blocked_locked(cistern_workers *workers, cistern_future *future);
/* Queues or refuses the first blocked task. False if it must go on waiting, or there is none. */
bool cs_workers_unblock_first_locked(cistern_workers *workers);

/* threads.c */
bool cs_workers_reach_min_locked(cistern_workers *workers, cistern_error **error);
/* Queues and dispatches. Fails only if there is no thread and none can be started. */
bool cs_workers_accept_locked(cistern_workers *workers, cs_work_item *item, cistern_error **error);
/* Call it whenever a thread or a place in the queue may have become free. */
void cs_workers_dispatch_locked(cistern_workers *workers);
void cs_workers_wake_all_locked(cistern_workers *workers);
/* Runs a task that was never queued, and ends its future. */
void cs_workers_run_here(cistern_workers *workers, cistern_future *future);

/* timer.c */
bool cs_workers_schedule_locked(cistern_workers *workers, cistern_future *future, cs_time due,
                                cistern_error **error);

/* settings.c */
/* Lays as much as there is of `given` over `settings`, and checks the result. */
bool cs_workers_read_settings(cistern_workers_settings *settings, const cistern_workers_settings *given,
                              cistern_error **error);

#endif
