/* Pools, and sets of their options, as Lua holds them. */
#ifndef CSL_POOLS_POOLS_H
#define CSL_POOLS_POOLS_H

#include "binding/binding.h"

/* Pushes a new handle to the pool, with a reference of its own. */
void csl_push_pool(lua_State *L, cistern_pool *pool);
/* For a task that outlives its submitter: the server would run its statement on, long after the process. */
void csl_close_pools_at_exit(void);

cistern_options *csl_check_options(lua_State *L, int index);
/* Pushes an empty owner, and returns where its options go. */
cistern_options **csl_new_options(lua_State *L);

#endif
