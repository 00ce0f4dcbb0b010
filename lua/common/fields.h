/* Setting a field of the table on top of the stack. A NULL string is skipped. */
#ifndef CSL_COMMON_FIELDS_H
#define CSL_COMMON_FIELDS_H

#include <stdint.h>

#include "common/compat.h"

static inline void csl_set_number(lua_State *L, const char *name, double value) {
    lua_pushnumber(L, value);
    lua_setfield(L, -2, name);
}

static inline void csl_set_integer(lua_State *L, const char *name, int64_t value) {
    lua_pushinteger(L, (lua_Integer)value);
    lua_setfield(L, -2, name);
}

static inline void csl_set_boolean(lua_State *L, const char *name, bool value) {
    lua_pushboolean(L, value);
    lua_setfield(L, -2, name);
}

static inline void csl_set_string(lua_State *L, const char *name, const char *value) {
    lua_pushstring(L, value);
    lua_setfield(L, -2, name);
}

/* Also skips an empty one. */
static inline void csl_set_text(lua_State *L, const char *name, const char *value) {
    csl_set_string(L, name, *value ? value : NULL);
}

/* Pushes the table that the one on top has under `name`, making it if need be. */
static inline void csl_enter(lua_State *L, const char *name) {
    lua_getfield(L, -1, name);
    if (lua_istable(L, -1))
        return;
    lua_pop(L, 1);
    lua_newtable(L);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, name);
}

#endif
