/* Types of userdata. */
#ifndef CSL_COMMON_OBJECTS_H
#define CSL_COMMON_OBJECTS_H

#include "cistern.h"
#include "common/compat.h"

/* Makes the metatable `name`. `methods` becomes its __index, and `collect` its __gc; either may be NULL. */
void csl_define_type(lua_State *L, const char *name, const luaL_Reg *methods, lua_CFunction collect);
/* Pushes a zeroed userdata of that type. */
void *csl_new_object(lua_State *L, size_t size, const char *name);

/* A pool's handle is a userdata that starts with the pool's pointer, and owns one reference. Lua's pool
 * objects keep it in the field `handle`. */
#define CSL_POOL "cistern.pool"

cistern_pool *csl_check_pool(lua_State *L, int index);
/* NULL if the value is no pool handle. */
cistern_pool *csl_test_pool(lua_State *L, int index);

#endif
