/* nginx has one Lua module for its http block and another for its stream block. Each has Lua states of its
 * own, and a process may run both. */
#ifndef CSL_NGINX_SUBSYSTEM_H
#define CSL_NGINX_SUBSYSTEM_H

#include "binding/binding.h"

typedef enum {
    CSL_HTTP,
    CSL_STREAM,
    CSL_SUBSYSTEMS,
    CSL_NO_SUBSYSTEM = CSL_SUBSYSTEMS /* outside nginx, or on another of its threads */
} csl_subsystem;

void csl_set_subsystem(lua_State *L, csl_subsystem subsystem);
csl_subsystem csl_subsystem_of(lua_State *L);

/* The same for every coroutine of one Lua state. */
static inline const void *csl_identity_of(lua_State *L) {
    return lua_topointer(L, LUA_REGISTRYINDEX);
}

#endif
