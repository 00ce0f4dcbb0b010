/* Helpers that every part of the binding uses. */
#include "binding/binding.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void csl_lock(void) {
    pthread_mutex_lock(&lock);
}

void csl_unlock(void) {
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void keep_lock_over_forks(void) {
    cistern_hold_over_forks(csl_lock, csl_unlock);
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

double csl_get_number(lua_State *L, int index, const char *name) {
    lua_getfield(L, index, name);
    double number = lua_tonumber(L, -1);
    lua_pop(L, 1);
    return number;
}

bool csl_get_boolean(lua_State *L, int index, const char *name) {
    lua_getfield(L, index, name);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}
