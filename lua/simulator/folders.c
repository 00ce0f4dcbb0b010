/* Lists a folder, which Lua cannot. */
#include <errno.h>
#include <glob.h>
#include <string.h>

#include "simulator/module.h"

static int free_listing(lua_State *L) {
    globfree(lua_touserdata(L, 1));
    return 0;
}

static int stop_at_error(const char *path, int error) {
    (void)path;
    errno = error;
    return 1;
}

static int list_folder(lua_State *L) {
    size_t length;
    const char *path = luaL_checklstring(L, 1, &length);
    luaL_Buffer pattern;
    luaL_buffinit(L, &pattern);
    for (size_t i = 0; i < length; i++) {
        if (strchr("\\*?[", path[i]))
            luaL_addchar(&pattern, '\\');
        luaL_addchar(&pattern, path[i]);
    }
    luaL_addstring(&pattern, "/*");
    luaL_pushresult(&pattern);
    const char *text = lua_tostring(L, -1);

    glob_t *listing = memset(lua_newuserdata(L, sizeof *listing), 0, sizeof *listing);
    lua_newtable(L);
    lua_pushcfunction(L, free_listing);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    int outcome = glob(text, GLOB_MARK, stop_at_error, listing);
    if (outcome != 0 && outcome != GLOB_NOMATCH)
        return luaL_fileresult(L, 0, path);
    lua_newtable(L);
    for (size_t i = 0; i < listing->gl_pathc; i++) {
        lua_pushstring(L, listing->gl_pathv[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

void csl_open_folders(lua_State *L) {
    lua_pushcfunction(L, list_folder);
    lua_setfield(L, -2, "list_folder");
}
