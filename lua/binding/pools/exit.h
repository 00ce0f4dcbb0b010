/* What the Lua states of one process must agree on as it exits. */
#ifndef CSL_EXIT_H
#define CSL_EXIT_H

#include "base/list.h"
#include "binding/binding.h"

/* A pool as a Lua state holds it. */
typedef struct {
    cistern_pool *pool;
    cs_link link; /* among those of all states, under the lock in exit.c */
} csl_pool_handle;

void csl_list_handle(csl_pool_handle *handle);
void csl_unlist_handle(csl_pool_handle *handle);
/* For a task that outlives its submitter: the server would run its statement on, long after the process. */
void csl_close_pools_at_exit(void);
void csl_open_exit(lua_State *L);

#endif
