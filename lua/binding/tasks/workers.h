/* A worker pool as a userdata. Lua's objects keep it in the field `handle`. */
#ifndef CSL_TASKS_WORKERS_H
#define CSL_TASKS_WORKERS_H

#include "binding/tasks/host.h"

#define CSL_WORKERS "cistern.workers"

typedef struct {
    cistern_workers *workers;
    csl_host *host;
    bool closed;
    cistern_future *dropped; /* what an immediate shutdown dropped, the last first, until Lua has read it */
} csl_workers;

/* NULL if the value is no worker pool's handle. */
cistern_workers *csl_test_workers(lua_State *L, int index);

#endif
