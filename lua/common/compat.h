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

static inline int lua_absindex(lua_State *L, int index) {
    return index > 0 || index <= LUA_REGISTRYINDEX ? index : lua_gettop(L) + index + 1;
}
#else
#define CSL_LUAJIT 0
#endif

#endif
