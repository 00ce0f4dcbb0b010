/* The functions that change a pool without waiting, and those that read its settings. */
#include <string.h>

#include "binding/pools/pools.h"

static int name(lua_State *L) {
    lua_pushstring(L, cistern_pool_name(csl_check_pool(L, 1)));
    return 1;
}

static int start(lua_State *L) {
    cistern_error *error = NULL;
    cistern_pool_start(csl_check_pool(L, 1), &error);
    return csl_push_outcome(L, error);
}

static int configure(lua_State *L) {
    cistern_error *error = NULL;
    cistern_pool_configure(csl_check_pool(L, 1), csl_check_options(L, 2), &error);
    return csl_push_outcome(L, error);
}

static int configured(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    cistern_options **options = csl_new_options(L);
    *options = cistern_pool_configured(pool);
    return *options ? 1 : luaL_error(L, "not enough memory");
}

/* As in libpq, the user's name stands in for a missing database, and the address for a missing host. */
static int connects_with(lua_State *L) {
    char value[4096];
    cistern_pool *pool = csl_check_pool(L, 1);
    const char *keyword = luaL_checkstring(L, 2);
    cistern_pool_connects_with(pool, keyword, value, sizeof value);
    if (!*value && strcmp(keyword, "dbname") == 0)
        cistern_pool_connects_with(pool, "user", value, sizeof value);
    else if (!*value && strcmp(keyword, "host") == 0)
        cistern_pool_connects_with(pool, "hostaddr", value, sizeof value);
    lua_pushstring(L, value);
    return 1;
}

static int override(lua_State *L) {
    const cistern_options *sizes = lua_isnoneornil(L, 2) ? NULL : csl_check_options(L, 2);
    cistern_error *error = NULL;
    cistern_pool_override(csl_check_pool(L, 1), sizes, luaL_optnumber(L, 3, 0), luaL_optstring(L, 4, NULL),
                          &error);
    return csl_push_outcome(L, error);
}

static int pause_pool(lua_State *L) {
    cistern_pool_pause(csl_check_pool(L, 1), lua_toboolean(L, 2));
    return 0;
}

static int kill_connections(lua_State *L) {
    cistern_kill which = CISTERN_INIT(
        cistern_kill, .id = (uint64_t)luaL_optinteger(L, 2, 0), .client = luaL_optstring(L, 3, NULL),
        .idle_for = luaL_optnumber(L, 4, 0), .holder = luaL_optstring(L, 5, NULL));
    lua_pushinteger(L, (lua_Integer)cistern_pool_kill(csl_check_pool(L, 1), &which));
    return 1;
}

static int is_connected(lua_State *L) {
    lua_pushboolean(L, cistern_pool_is_connected(csl_check_pool(L, 1)));
    return 1;
}

static int try_once(lua_State *L) {
    cistern_pool_try_once(csl_check_pool(L, 1));
    return 0;
}

static int dismiss(lua_State *L) {
    cistern_pool_dismiss(csl_check_pool(L, 1), (size_t)luaL_checkinteger(L, 2));
    return 0;
}

static int close_dismissed(lua_State *L) {
    lua_pushboolean(L, cistern_pool_close_dismissed(csl_check_pool(L, 1), luaL_checknumber(L, 2)));
    return 1;
}

static int give_up(lua_State *L) {
    cistern_pool_give_up(csl_check_pool(L, 1), luaL_checknumber(L, 2));
    return 0;
}

static int warm(lua_State *L) {
    size_t length;
    const char *sql = luaL_checklstring(L, 2, &length);
    cistern_pool *pool = csl_check_pool(L, 1);
    cistern_error *error = NULL;
    if (strlen(sql) != length)
        error = cistern_error_new(CISTERN_INVALID, "the SQL contains a zero byte");
    else
        cistern_pool_warm(pool, sql, &error);
    return csl_push_outcome(L, error);
}

void csl_open_control(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"pool_name", name},
        {"start", start},
        {"configure", configure},
        {"configured", configured},
        {"connects_with", connects_with},
        {"override", override},
        {"pause", pause_pool},
        {"kill", kill_connections},
        {"is_connected", is_connected},
        {"try_once", try_once},
        {"dismiss", dismiss},
        {"close_dismissed", close_dismissed},
        {"give_up", give_up},
        {"warm", warm},
        {NULL, NULL},
    };
    luaL_setfuncs(L, functions, 0);
}
