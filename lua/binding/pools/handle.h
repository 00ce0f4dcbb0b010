#ifndef CSL_POOLS_HANDLE_H
#define CSL_POOLS_HANDLE_H

#include "binding/binding.h"

/* Pushes a new handle to the pool, with a reference of its own. */
void csl_push_pool(lua_State *L, cistern_pool *pool);
/* For a task that outlives its submitter: the server would run its statement on, long after the process. */
void csl_close_pools_at_exit(void);

#endif
