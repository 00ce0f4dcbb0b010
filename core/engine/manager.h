/* The manager thread gives the logic its ticks, notices connections that the server closed, patrols leases,
 * and enforces a close's deadline. It does no I/O on a session, so nothing can stall it. */
#ifndef CS_ENGINE_MANAGER_H
#define CS_ENGINE_MANAGER_H

#include "engine/state.h"

/* Starts it and the helpers. The pool's `control` is held. */
bool cs_start_manager(cistern_pool *pool, cistern_error **error);

#endif
