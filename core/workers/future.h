/* A future: one task, how it ended, and who is waiting to hear. It may outlive its pool. */
#ifndef CS_WORKERS_FUTURE_H
#define CS_WORKERS_FUTURE_H

#include <stdatomic.h>

#include "workers/item.h"

/* Why a task was cancelled. A code instead of an error, so that cancelling needs no memory. */
typedef enum {
    CS_NOT_CANCELLED,
    CS_CANCELLED_BY_CALLER,
    CS_CANCELLED_FOR_ROOM,
    CS_CANCELLED_BY_SHUTDOWN,
    CS_CANCELLED_BY_FORK
} cs_cancel_reason;

struct cistern_future {
    cs_work_item item;
    atomic_uint state;
    atomic_int references;
    atomic_bool stopping; /* its task has been asked to */

    /* Constant once it is submitted. */
    cistern_workers *workers; /* valid until the future is done; NULL if it has no task */
    cistern_error *(*run)(void *argument);
    void *argument;
    void (*release)(void *argument);
    cs_time period; /* 0 unless it repeats */
    unsigned epoch;
    int priority;
    bool scheduled, fixed_rate;

    /* Under the pool's lock, then constant once the future is done. */
    bool running, has_run;
    cs_cancel_reason cancelled;
    cistern_error *error;
    cistern_future *admission; /* while it is blocked */

    struct cs_watcher *watchers; /* under the lock in future.c */
};

/* It has two references: the caller's, and one that cs_future_end drops. `spare` may be NULL. */
cistern_future *cs_future_new(cistern_future *spare, cistern_error **error);
/* Whether only the pool has it, so that nobody can learn how it ends. */
bool cs_future_is_abandoned(const cistern_future *future);
/* Publishes `error` and `cancelled`, and tells the watchers. Call it once, with no lock held. */
void cs_future_end(cistern_future *future);
/* Frees a future that nobody else has seen, without releasing its argument. */
void cs_future_discard(cistern_future *future);
/* Calls `pin` unless the future is done, and keeps cs_future_end from returning meanwhile. */
bool cs_future_pin_workers(cistern_future *future, void (*pin)(cistern_workers *workers));

/* NULL for an item that was posted. */
static inline cistern_future *cs_future_of(cs_work_item *item) {
    return item->run ? NULL : CS_CONTAINER(item, cistern_future, item);
}

#endif
