/* Getting one of the pool's connections for a caller, on that caller's own thread. */
#ifndef CS_ENGINE_CHECKOUT_H
#define CS_ENGINE_CHECKOUT_H

#include "engine/caller.h"

/* Asks for one the first time, and later sees what has come of that. While it is queued, the call is woken by
 * the answer or at its deadline. */
cs_caller_state cs_check_out_locked(cs_caller *caller, cs_time now);
/* For a caller that has been served. True if its connection is dead, and it has asked for another. */
bool cs_replace_if_dead(cs_caller *caller, cs_time now);
/* Takes the caller out of the queue. False if it holds a connection by now. */
bool cs_withdraw(cs_caller *caller);

#endif
