/* A pool's credentials, as a Lua state that fetches them gives them to the core. */
#include "binding/calls/calls.h"
#include "binding/pools/pools.h"

/* (options, a signal or nil) */
static int set_credentials(lua_State *L) {
    cistern_options *options = csl_check_options(L, 1);
    cistern_credentials_source source = CISTERN_INIT(
        cistern_credentials_source, .due = lua_isnoneornil(L, 2) ? NULL : csl_check_signal(L, 2));
    cistern_options_set_credentials(options, source.due ? &source : NULL, NULL);
    return 0;
}

static int begin_fetch(lua_State *L) {
    uint64_t id = cistern_pool_begin_fetch(csl_check_pool(L, 1));
    lua_pushinteger(L, (lua_Integer)id);
    return id != 0;
}

/* (pool, id, why it failed) or (pool, id, nil, user, password, valid_for) */
static int end_fetch(lua_State *L) {
    const char *failure = luaL_optstring(L, 3, NULL);
    cistern_credentials credentials =
        CISTERN_INIT(cistern_credentials, .user = luaL_optstring(L, 4, NULL),
                     .password = luaL_optstring(L, 5, NULL), .valid_for = luaL_optnumber(L, 6, 0));
    cistern_pool_end_fetch(csl_check_pool(L, 1), (uint64_t)luaL_checkinteger(L, 2),
                           failure ? NULL : &credentials, failure);
    return 0;
}

void csl_open_credentials(lua_State *L) {
    static const luaL_Reg functions[] = {{"set_credentials", set_credentials},
                                         {"begin_fetch", begin_fetch},
                                         {"end_fetch", end_fetch},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
