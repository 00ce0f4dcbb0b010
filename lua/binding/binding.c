/* Helpers that every part of the binding uses. */
#include "binding/binding.h"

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
