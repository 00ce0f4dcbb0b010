#include "binding/values/steps.h"

#include <limits.h>

#include "binding/values/params.h"

static cistern_transaction read_options(lua_State *L, int plan) {
    static const char *const levels[] = {[CISTERN_DEFAULT_ISOLATION] = "",
                                         [CISTERN_READ_UNCOMMITTED] = "read uncommitted",
                                         [CISTERN_READ_COMMITTED] = "read committed",
                                         [CISTERN_REPEATABLE_READ] = "repeatable read",
                                         [CISTERN_SERIALIZABLE] = "serializable",
                                         NULL};
    lua_getfield(L, plan, "options");
    int given = lua_gettop(L);
    lua_getfield(L, given, "isolation");
    lua_getfield(L, given, "read_only");
    double retries = csl_get_number(L, given, "retry");
    cistern_transaction options =
        CISTERN_INIT(cistern_transaction, .isolation = (cistern_isolation)luaL_checkoption(L, -2, "", levels),
                     .deferrable = csl_get_boolean(L, given, "deferrable"),
                     .retries = retries < UINT_MAX ? (unsigned)retries : UINT_MAX);
    if (!lua_isnil(L, -1))
        options.access = lua_toboolean(L, -1) ? CISTERN_READ_ONLY : CISTERN_READ_WRITE;
    lua_settop(L, given - 1);
    return options;
}

/* Of the step on top of the stack, above which it leaves what `step` points at. */
static cistern_error *read_step(lua_State *L, cistern_step *step, csl_params *room, bool *suspect) {
    int planned = lua_gettop(L);
    cistern_request own = CISTERN_INIT(cistern_request, .count = (size_t)csl_get_number(L, planned, "count"));
    lua_getfield(L, planned, "sql");
    own.sql = lua_tolstring(L, -1, &own.sql_length);
    lua_getfield(L, planned, "expect");
    *step = CISTERN_INIT(cistern_step, .sql = own.sql, .sql_length = own.sql_length, .count = own.count,
                         .expect = (int64_t)lua_tonumber(L, -1), .has_expect = !lua_isnil(L, -1));
    lua_settop(L, planned);
    lua_getfield(L, planned, "values");
    cistern_error *error = csl_read_listed_params(L, planned + 1, 2, &own, room);
    step->params = own.params;
    step->flags = own.flags;
    *suspect = !error && csl_push_suspects(L, &own, room);
    return error;
}

cistern_error *csl_read_atomic(lua_State *L, int plan, cistern_request *request,
                               cistern_transaction *options) {
    *options = read_options(L, plan);
    size_t count = lua_rawlen(L, plan);
    cistern_step *steps = lua_newuserdata(L, count * (sizeof *steps + sizeof(csl_params)));
    csl_params *rooms = (csl_params *)(steps + count);
    request->steps = steps;
    request->step_count = count;
    /* LuaJIT's stack is too short to keep what every step points at. */
    lua_newtable(L);
    lua_pushnil(L);
    int suspects = lua_gettop(L), kept = suspects - 1, kept_count = 0;
    for (size_t i = 0; i < count; i++) {
        bool suspect;
        lua_rawgeti(L, plan, (int)i + 1);
        cistern_error *error = read_step(L, &steps[i], &rooms[i], &suspect);
        if (error)
            return cistern_step_error(error, i);
        if (suspect && lua_isnil(L, suspects)) {
            lua_newtable(L);
            lua_replace(L, suspects);
        }
        if (suspect)
            lua_rawseti(L, suspects, (int)i + 1);
        while (lua_gettop(L) > suspects)
            lua_rawseti(L, kept, ++kept_count);
    }
    return NULL;
}
