#include "binding/nginx/subsystem.h"

static char key; /* its address, in the registry */

void csl_set_subsystem(lua_State *L, csl_subsystem subsystem) {
    lua_pushlightuserdata(L, &key);
    lua_pushinteger(L, subsystem);
    lua_rawset(L, LUA_REGISTRYINDEX);
}

csl_subsystem csl_subsystem_of(lua_State *L) {
    lua_pushlightuserdata(L, &key);
    lua_rawget(L, LUA_REGISTRYINDEX);
    csl_subsystem subsystem = lua_isnil(L, -1) ? CSL_NO_SUBSYSTEM : (csl_subsystem)lua_tointeger(L, -1);
    lua_pop(L, 1);
    return subsystem;
}
