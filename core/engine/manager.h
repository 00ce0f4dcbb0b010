/* The manager thread gives each pool's logic its ticks, notices connections that the server closed, patrols
 * leases, and enforces a close's deadline. A process has one. It does no I/O on a session and runs no user's
 * code, so no pool can stall it. */
#ifndef CS_ENGINE_MANAGER_H
#define CS_ENGINE_MANAGER_H

#include "engine/state.h"

/* Puts the pool in its care, and starts it and the helpers if need be. The pool's `control` is held. */
bool cs_start_manager(cistern_pool *pool, cistern_error **error);

#endif
