#include "common/objects.h"

#include <string.h>

void csl_define_type(lua_State *L, const char *name, const luaL_Reg *methods, lua_CFunction collect) {
    luaL_newmetatable(L, name);
    if (methods) {
        lua_newtable(L);
        luaL_setfuncs(L, methods, 0);
        lua_setfield(L, -2, "__index");
    }
    if (collect) {
        lua_pushcfunction(L, collect);
        lua_setfield(L, -2, "__gc");
    }
    lua_pop(L, 1);
}

void *csl_new_object(lua_State *L, size_t size, const char *name) {
    void *object = memset(lua_newuserdata(L, size), 0, size);
    luaL_setmetatable(L, name);
    return object;
}

cistern_pool *csl_test_pool(lua_State *L, int index) {
    cistern_pool **handle = luaL_testudata(L, index, CSL_POOL);
    return handle ? *handle : NULL;
}

cistern_pool *csl_check_pool(lua_State *L, int index) {
    cistern_pool *pool = csl_test_pool(L, index);
    luaL_argcheck(L, pool, index, "expected a pool's handle");
    return pool;
}
