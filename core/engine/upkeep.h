/* What the started pools of a process share: the manager's thread and poller, the order in which their ticks
 * are due, and the helpers. These exist from when the first pool joins until the last one leaves.
 *
 * One lock guards it all. It comes after a pool's, and each function here takes it for itself.
 */
#ifndef CS_ENGINE_UPKEEP_H
#define CS_ENGINE_UPKEEP_H

#include "engine/state.h"

/* Fills in the shared part of `threads`, which is good until the pool leaves. The first pool starts a thread
 * with `manage`. The pool's `control` is held. */
bool cs_upkeep_join(cistern_pool *pool, void *(*manage)(void *), cs_threads *threads, cistern_error **error);
/* Has the pool come up no later than `due`. */
void cs_upkeep_schedule_locked(cistern_pool *pool, cs_time due);
/* Has the manager hear when the server closes the socket. `poller` is that of the pool's threads. */
void cs_upkeep_watch(const cistern_pool *pool, int poller, int fd, uint64_t slot_id);
/* Threads for work that blocks, as many as there is work for, up to `max`. They leave soon after it. */
cistern_workers *cs_upkeep_new_workers(const char *name, int min, int max, cistern_error **error);

/* ---- For the manager's thread, which alone has pools leave, and so may use those that it is given ---- */

typedef struct {
    cistern_pool *pool;
    uint32_t slot_id; /* the low bits */
} cs_hang_up;

/* Sleeps until a pool is due or a socket has hung up. Fills in up to CS_POLL_BATCH of those. */
size_t cs_upkeep_wait(cs_hang_up *hang_ups);
/* The pool that has been due longest at `now`, or NULL. It comes up again only if it is scheduled again. */
cistern_pool *cs_upkeep_take_due(cs_time now);
/* True for the last pool. The thread must then end with no further call, since another may have begun. */
bool cs_upkeep_leave(cistern_pool *pool);

#endif
