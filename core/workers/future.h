/* A future: one task, how it ended, and who is waiting to hear. It may outlive its pool. */
#ifndef CS_WORKERS_FUTURE_H
#define CS_WORKERS_FUTURE_H

#include <stdatomic.h>

#include "base/process.h"
#include "cistern.h"
#include "workers/job.h"

#define CS_CACHE_LINE 64

typedef enum cs_task_place {
    CS_TASK_NOWHERE,
    CS_TASK_LOBBY, /* not accepted yet: its submitter waits for room */
    CS_TASK_TIMER,
    CS_TASK_QUEUE,
    CS_TASK_READY, /* a thread is on its way to it */
    CS_TASK_RUNNING
} cs_task_place;

/* Why a task was cancelled. A code instead of an error, so that cancelling needs no memory. */
typedef enum cs_task_fate {
    CS_FATE_RAN,
    CS_FATE_CANCELLED,
    CS_FATE_DISPLACED,
    CS_FATE_SHUT_DOWN,
    CS_FATE_FORKED
} cs_task_fate;

struct cistern_future {
    cs_job job;
    atomic_uint state;
    atomic_int references;

    /* Constant once it is submitted. */
    cistern_workers *workers; /* valid until the future is done; NULL if it has no task */
    cistern_error *(*run)(void *argument);
    void *argument;
    void (*release)(void *argument);
    cs_time period; /* 0 unless it repeats */
    unsigned epoch;
    int priority;
    bool scheduled, fixed_rate;
    bool unheld; /* it runs once, and only the pool ever has a reference */

    /* Under the pool's lock, then constant once the future is done. */
    bool has_run;
    uint8_t place, fate;
    cistern_error *error;
    cistern_future *ticket; /* in the lobby */

    struct cs_watcher *watchers; /* under the lock in future.c */
};

/* It has two references: the caller's, and one that cs_future_end drops. */
cistern_future *cs_future_new(cistern_error **error);
/* Publishes `error` and `fate`, and tells the watchers. Call it once, with no lock held. */
void cs_future_end(cistern_future *future);
/* Frees a future that nobody else has seen, without releasing its argument. */
void cs_future_discard(cistern_future *future);
void cs_future_ask_to_stop(cistern_future *future);
bool cs_future_asked_to_stop(const cistern_future *future);
/* Calls `hold` unless the future is done, and keeps cs_future_end from returning meanwhile. */
bool cs_future_hold_workers(cistern_future *future, void (*hold)(cistern_workers *workers));

/* Makes `future` stand for a task with no schedule. Field by field, since the compiler clears a whole
 * structure with an instruction that is slow to start. */
static inline void cs_future_describe(cistern_future *future, cistern_workers *workers,
                                      const cistern_task *task, bool unheld, cs_time now) {
    future->job.run = NULL;
    future->job.since = now;
    future->job.rank = -(int64_t)task->priority;
    atomic_init(&future->state, 0);
    atomic_init(&future->references, unheld ? 1 : 2);
    future->workers = workers;
    future->run = task->run;
    future->argument = task->argument;
    future->release = task->release;
    future->period = 0;
    future->epoch = cs_fork_epoch();
    future->priority = task->priority;
    future->scheduled = future->fixed_rate = future->has_run = false;
    future->unheld = unheld;
    future->place = CS_TASK_NOWHERE;
    future->fate = CS_FATE_RAN;
    future->error = NULL;
    future->ticket = NULL;
    future->watchers = NULL;
}

/* For a future that another processor wrote last. The address need not be valid. */
static inline void cs_future_prefetch(const void *future) {
    for (size_t offset = 0; offset < sizeof(cistern_future); offset += CS_CACHE_LINE)
        __builtin_prefetch((const void *)((uintptr_t)future + offset), 1);
}

static inline cistern_future *cs_future_of(cs_job *job) {
    return CS_CONTAINER(job, cistern_future, job);
}

#endif
