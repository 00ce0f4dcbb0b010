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
void cs_add_chore_locked(cistern_pool *pool, cs_chore *chore, void (*run)(cs_chore *));

/* Empties the pool's outbox into `taken`. Returns a reference to the helpers if its chores need them. */
cistern_workers *cs_outbox_take_locked(cistern_pool *pool, cs_outbox *taken);
/* With no lock held. It takes over `helpers`; without them, the chores run on this thread. */
void cs_outbox_send(cs_outbox *taken, cistern_workers *helpers);

#endif
