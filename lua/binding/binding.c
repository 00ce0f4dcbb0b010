/* Helpers that every part of the binding uses. */
#include "binding/binding.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "binding/numbers.h"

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

void csl_push_weak_table(lua_State *L, const char *name, const char *mode) {
    lua_getfield(L, LUA_REGISTRYINDEX, name);
    if (!lua_isnil(L, -1))
        return;
    lua_pop(L, 1);
    lua_newtable(L);
    lua_createtable(L, 0, 1);
    csl_set_string(L, "__mode", mode);
    lua_setmetatable(L, -2);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, name);
}

void csl_require(lua_State *L, const char *name) {
    lua_getglobal(L, "require");
    lua_pushstring(L, name);
    lua_call(L, 1, 1);
}

void csl_set_histogram(lua_State *L, const char *name, const cistern_histogram *histogram) {
    lua_createtable(L, 0, 5);
    csl_set_integer(L, "count", (int64_t)histogram->count);
    csl_set_number(L, "sum", histogram->sum);
    csl_set_number(L, "p50", cistern_histogram_quantile(histogram, 0.5));
    csl_set_number(L, "p99", cistern_histogram_quantile(histogram, 0.99));
    int used = CISTERN_BUCKETS;
    while (used > 0 && histogram->buckets[used - 1] == 0)
        used--;
    lua_createtable(L, used, 0);
    for (int i = 0; i < used; i++) {
        lua_pushinteger(L, (lua_Integer)histogram->buckets[i]);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -2, "buckets");
    lua_setfield(L, -2, name);
}

static int push_error(lua_State *L) {
    const cistern_error *error = lua_touserdata(L, 1);
    lua_pushnil(L);
    lua_pushstring(L, cistern_error_message(error));
    lua_pushstring(L, cistern_error_name(error));
    lua_newtable(L);
    const char *key, *value;
    for (size_t i = 0; cs_error_detail_at(error, i, &key, &value); i++) {
        if (strcmp(key, "row") == 0 || strcmp(key, "position") == 0)
            csl_set_integer(L, key, strtoll(value, NULL, 10));
        else if (strcmp(key, "retry_after") == 0)
            csl_set_number(L, key, csl_parse_number(value));
        else
            csl_set_string(L, key, value);
    }
    return 4;
}

/* The push is protected, so that running out of memory in it does not leak the error. */
int csl_push_failure(lua_State *L, cistern_error *error) {
    lua_pushcfunction(L, push_error);
    lua_pushlightuserdata(L, error);
    int status = lua_pcall(L, 1, 4, 0);
    cistern_error_free(error);
    return status == 0 ? 4 : lua_error(L);
}

int csl_push_outcome(lua_State *L, cistern_error *error) {
    if (error)
        return csl_push_failure(L, error);
    lua_pushboolean(L, true);
    return 1;
}
