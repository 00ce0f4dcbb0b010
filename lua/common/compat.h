/* The differences between the C APIs of Lua 5.4 and LuaJIT. */
#ifndef CSL_COMMON_COMPAT_H
#define CSL_COMMON_COMPAT_H

#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <stdbool.h>

#if LUA_VERSION_NUM == 501
#define CSL_LUAJIT 1
#define lua_rawlen lua_objlen
#define lua_getuservalue lua_getfenv
#define lua_setuservalue lua_setfenv
#else
#define CSL_LUAJIT 0

static inline int lua_cpcall(lua_State *L, lua_CFunction function, void *argument) {
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, argument);
    return lua_pcall(L, 1, 0, 0);
}
#endif

#endif
