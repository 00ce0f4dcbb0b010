/* Giving work to other threads from under a pool's lock. Most of it waits there for cs_outbox_send. */
#ifndef CS_ENGINE_OUTBOX_H
#define CS_ENGINE_OUTBOX_H

#include "engine/call.h"
#include "engine/state.h"

void cs_wake_call_locked(cistern_call *call);
/* Each of a list of calls. */
void cs_wake_calls_locked(cs_link *calls);
/* Has the manager tick no later than `due`. */
void cs_wake_manager_locked(cistern_pool *pool, cs_time due);
/* Gives the pool its `stop`, which stays while it has any chore or addon. Each chore does this, and an addon
 * must before it reads that. If no descriptor is to be had, their waits end only at their deadlines. */
void cs_open_stop_locked(cistern_pool *pool);
/* Returns when to try again. */
cs_time cs_close_unused_stop_locked(cistern_pool *pool, cs_time now);
void cs_add_chore_locked(cistern_pool *pool, cs_chore *chore, void (*run)(cs_chore *));

/* Empties the pool's outbox into `taken`. Returns a reference to the helpers if its chores need them. */
cistern_workers *cs_outbox_take_locked(cistern_pool *pool, cs_outbox *taken);
/* With no lock held. It takes over `helpers`; without them, the chores run on this thread. */
void cs_outbox_send(cs_outbox *taken, cistern_workers *helpers);

#endif
