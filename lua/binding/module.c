/* The module `cistern.core`: its parts, and the few functions that belong to none. */
#include "base/error.h"
#include "base/time.h"
#include "binding/binding.h"

static int now(lua_State *L) {
    lua_pushnumber(L, cistern_now());
    return 1;
}

static int unix_time(lua_State *L) {
    lua_pushnumber(L, cs_unix_time());
    return 1;
}

static int is_code(lua_State *L) {
    lua_pushboolean(L, cs_error_is_name(luaL_checkstring(L, 1)));
    return 1;
}

static int can_yield(lua_State *L) {
    lua_pushboolean(L, lua_isyieldable(L));
    return 1;
}

/* pcall under a C frame, so that the function cannot yield. */
static int protect(lua_State *L) {
    luaL_checkany(L, 1);
    bool ok = lua_pcall(L, lua_gettop(L) - 1, 0, 0) == 0;
    lua_pushboolean(L, ok);
    lua_insert(L, 1);
    return lua_gettop(L);
}

CISTERN_API int luaopen_cistern_core(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"now", now},         {"unix_time", unix_time}, {"can_yield", can_yield},
        {"protect", protect}, {"is_code", is_code},     {NULL, NULL},
    };
    lua_newtable(L);
    luaL_setfuncs(L, functions, 0);
    csl_set_string(L, "version", CISTERN_VERSION);
    csl_open_options(L);
    csl_open_handle(L);
    csl_open_control(L);
    csl_open_credentials(L);
    csl_open_inspect(L);
    csl_open_events(L);
    csl_open_params(L);
    csl_open_json(L);
    csl_open_decode(L);
    csl_open_results(L);
    csl_open_rows(L);
    csl_open_sql(L);
    csl_open_call(L);
    csl_open_lease(L);
    csl_open_deadlocks(L);
    csl_open_start(L);
    csl_open_outcomes(L);
    csl_open_signals(L);
    csl_open_listen(L);
    csl_open_waiting(L);
    csl_open_nginx(L);
    csl_open_workers(L);
    csl_open_futures(L);
    csl_open_policy(L);
    return 1;
}
