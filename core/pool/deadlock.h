/* Whether the queue can move at all, when the holders of connections are in it themselves. */
#ifndef CS_POOL_DEADLOCK_H
#define CS_POOL_DEADLOCK_H

#include "pool/pool.h"

/* The queued waiter that the holder of a busy slot waits for, or NULL. */
typedef const cs_waiter *cs_awaited(const cs_slot *slot, void *context);

/* Whether every connection that could come to `waiter` has such a holder. */
bool cs_pool_is_deadlocked(cs_pool *pool, const cs_waiter *waiter, cs_awaited *awaited, void *context);

#endif
