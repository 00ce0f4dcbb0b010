/* A result is a plain list of rows. Its other fields come from its metatable, which is shared by all results
 * with the same command tag and column names, so a repeated query builds nothing but its rows. An empty
 * one needs CSL_EMPTY_ARRAY instead, to be encoded as a list, so its own is kept in a weak table.
 */
#include "binding/values/results.h"

#include <string.h>

#include "binding/values/decode.h"

#define DISPLACED "cistern.displaced_metatables"

static const char metatables_key = 0; /* its address is quicker to look up than a name */

/* Pushes a result's own metatable, or else any other that the value has. */
static bool push_metatable(lua_State *L, int index) {
    if (!lua_getmetatable(L, index))
        return false;
    luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    bool displaced = lua_rawequal(L, -1, -2);
    lua_pop(L, 1 + displaced);
    if (!displaced)
        return true;
    lua_getfield(L, LUA_REGISTRYINDEX, DISPLACED);
    lua_pushvalue(L, index);
    lua_rawget(L, -2);
    lua_remove(L, -2);
    bool found = !lua_isnil(L, -1);
    lua_pop(L, !found);
    return found;
}

/* Gives the list at `rows` the metatable on top of the stack, and leaves the list on top. */
static void set_metatable(lua_State *L, int rows) {
    if (lua_rawlen(L, rows) == 0) {
        lua_getfield(L, LUA_REGISTRYINDEX, DISPLACED);
        lua_pushvalue(L, rows);
        lua_pushvalue(L, -3);
        lua_rawset(L, -3);
        luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    }
    lua_setmetatable(L, rows);
    lua_settop(L, rows);
}

/* A metatable's entry 1 is its signature: the tag and each column's name, with a zero byte after each. */
static int index_result(lua_State *L) {
    const char *key = lua_type(L, 2) == LUA_TSTRING ? lua_tostring(L, 2) : "";
    if (!*key || !push_metatable(L, 1))
        return 0;
    lua_getfield(L, -1, "__index");
    if (lua_istable(L, -1)) {
        lua_getfield(L, -1, key);
        return 1;
    }
    lua_pop(L, 1);
    if (strcmp(key, "affected") == 0) {
        lua_rawgeti(L, -1, 2);
        return 1;
    }
    lua_rawgeti(L, -1, 1);
    size_t length;
    const char *signature = luaL_checklstring(L, -1, &length), *end = signature + length;
    if (strcmp(key, "tag") == 0) {
        lua_pushstring(L, signature);
        return 1;
    }
    if (strcmp(key, "columns") != 0)
        return 0;
    lua_newtable(L);
    int count = 0;
    for (const char *name = signature + strlen(signature) + 1; name < end; name += strlen(name) + 1) {
        lua_pushstring(L, name);
        lua_rawseti(L, -2, ++count);
    }
    return 1;
}

bool csl_push_result_fields(lua_State *L, int index) {
    int top = lua_gettop(L);
    if (!push_metatable(L, index))
        return false;
    lua_pushliteral(L, "__index");
    lua_rawget(L, -2);
    if (lua_tocfunction(L, -1) != index_result) {
        lua_settop(L, top);
        return false;
    }
    lua_pop(L, 1);
    lua_rawgeti(L, top + 1, 1);
    lua_rawgeti(L, top + 1, 2);
    lua_remove(L, top + 1);
    return true;
}

void csl_set_result_fields(lua_State *L) {
    int rows = lua_gettop(L) - 2, signature = rows + 1, affected = rows + 2, metatables = rows + 3;
    lua_pushlightuserdata(L, (void *)&metatables_key);
    lua_rawget(L, LUA_REGISTRYINDEX);
    lua_pushvalue(L, signature);
    lua_rawget(L, metatables);
    if (lua_isnil(L, -1)) {
        lua_createtable(L, 2, 1);
        lua_pushvalue(L, signature);
        lua_rawseti(L, -2, 1);
        lua_pushvalue(L, affected);
        lua_rawseti(L, -2, 2);
        lua_pushcfunction(L, index_result);
        lua_setfield(L, -2, "__index");
        lua_pushvalue(L, signature);
        lua_pushvalue(L, -2);
        lua_rawset(L, metatables);
    }
    set_metatable(L, rows);
}

void csl_make_result(lua_State *L, const cistern_result *part) {
    luaL_Buffer buffer;
    luaL_buffinit(L, &buffer);
    for (int column = -1, columns = cistern_result_columns(part); column < columns; column++) {
        const char *text = column < 0 ? cistern_result_tag(part) : cistern_result_column_name(part, column);
        luaL_addlstring(&buffer, text, strlen(text) + 1);
    }
    luaL_pushresult(&buffer);
    lua_pushinteger(L, (lua_Integer)cistern_result_affected(part));
    csl_set_result_fields(L);
}

int csl_push_types(lua_State *L, const cistern_result *result) {
    lua_pushboolean(L, false);
    lua_newtable(L);
    for (const cistern_result *part = result; part; part = cistern_result_next(part)) {
        for (int column = 0; column < cistern_result_columns(part); column++) {
            lua_pushinteger(L, csl_type_key(part, cistern_result_column_type(part, column)));
            lua_pushboolean(L, true);
            lua_rawset(L, -3);
        }
    }
    return 2;
}

/* (list, fields) */
static int as_result(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    luaL_checktype(L, 2, LUA_TTABLE);
    lua_createtable(L, 0, 1);
    lua_pushvalue(L, 2);
    lua_setfield(L, -2, "__index");
    set_metatable(L, 1);
    return 1;
}

void csl_open_results(lua_State *L) {
    static const luaL_Reg functions[] = {{"as_result", as_result}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
    csl_push_weak_table(L, DISPLACED, "k");
    luaL_getmetatable(L, CSL_EMPTY_ARRAY);
    lua_pushcfunction(L, index_result);
    lua_setfield(L, -2, "__index");
    lua_pop(L, 2);
    lua_pushlightuserdata(L, (void *)&metatables_key);
    csl_push_weak_table(L, "cistern.result_metatables", "v");
    lua_rawset(L, LUA_REGISTRYINDEX);
}
