/* The one place where the logic's decisions turn into wake-ups and chores. */
#ifndef CS_ENGINE_DISPATCH_H
#define CS_ENGINE_DISPATCH_H

#include "engine/call.h"
#include "engine/state.h"

/* The type of a call in the pool's `conditions`, which is taken out and woken after the change that makes it
 * hold. */
typedef struct {
    cs_call_type call;
    bool (*holds_locked)(const cistern_call *call);
    cistern_error *(*outcome_locked)(const cistern_call *call); /* when it holds, or time is up */
} cs_condition;

/* Leaves the lock after a change. It can make this thread's own calls ready, so a public function follows it
 * with cs_loop_run_ready. */
void cs_unlock_and_dispatch(cistern_pool *pool);

#endif
