/* The steps pass values in the registry: "literal" makes the configured parameters and "source" is its text,
 * "fleet" and "server" have those that stand in for them, and "misfit" says why one does not.
 */
#include "sandbox/params.h"

#include <string.h>

#include "common/json.h"

static void keep_layer(lua_State *L, const char *layer, const char *json) {
    lua_pushcfunction(L, csl_decode_json);
    lua_pushstring(L, json ? json : "{}");
    lua_call(L, 1, 1);
    if (!lua_istable(L, -1))
        luaL_error(L, "the parameters that were set are not a JSON object");
    lua_setfield(L, LUA_REGISTRYINDEX, layer);
}

void csl_params_prepare(lua_State *L, const char *literal, const char *fleet, const char *server) {
    int top = lua_gettop(L);
    const char *source = lua_pushfstring(L, "return %s", literal ? literal : "{}");
    lua_getfield(L, LUA_REGISTRYINDEX, "source");
    if (!lua_rawequal(L, -1, -2)) {
        if (luaL_loadbufferx(L, source, strlen(source), "=params", "t") != 0)
            lua_error(L);
        lua_setfield(L, LUA_REGISTRYINDEX, "literal");
        lua_pop(L, 1);
        lua_setfield(L, LUA_REGISTRYINDEX, "source");
    }
    lua_settop(L, top);
    keep_layer(L, "fleet", fleet);
    keep_layer(L, "server", server);
}

/* The rule is also that of lua/cistern/pool/params.lua. */
static void drop_misfits(lua_State *L, int configured, const char *layer) {
    lua_getfield(L, LUA_REGISTRYINDEX, layer);
    int set = lua_gettop(L), name = set + 1, value = set + 2, old = set + 3;
    for (lua_pushnil(L); lua_next(L, set); lua_settop(L, name)) {
        lua_pushvalue(L, name);
        lua_rawget(L, configured);
        if (!lua_toboolean(L, old) || !lua_toboolean(L, value) || lua_type(L, old) == lua_type(L, value))
            continue;
        lua_pushvalue(L, name);
        lua_pushfstring(
            L, "the %s's parameter %s is ignored: it must be a %s, as configured, or false; it is a %s",
            layer, lua_tostring(L, -1), luaL_typename(L, old), luaL_typename(L, value));
        lua_setfield(L, LUA_REGISTRYINDEX, "misfit");
        lua_settop(L, name);
        lua_pushvalue(L, name);
        lua_pushnil(L);
        lua_rawset(L, set);
    }
    lua_pop(L, 1);
}

static void lay_over(lua_State *L, int params, const char *layer) {
    lua_getfield(L, LUA_REGISTRYINDEX, layer);
    for (lua_pushnil(L); lua_next(L, -2);) {
        lua_pushvalue(L, -2);
        lua_insert(L, -2);
        lua_rawset(L, params);
    }
    lua_pop(L, 1);
}

void csl_params_push(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "literal");
    lua_call(L, 0, 1);
    int params = lua_gettop(L);
    if (!lua_istable(L, params))
        return;
    drop_misfits(L, params, "fleet");
    drop_misfits(L, params, "server");
    lay_over(L, params, "fleet");
    lay_over(L, params, "server");
}

/* ---- Surveys ---- */

static int prepare(lua_State *L) {
    const csl_params_survey *survey = lua_touserdata(L, 1);
    csl_params_prepare(L, survey->configured, survey->fleet, survey->server);
    return 0;
}

static int evaluate(lua_State *L) {
    csl_params_push(L);
    if (!lua_istable(L, -1))
        return luaL_error(L, "they must be a table, such as { peak = 32 }");
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

/* The tables are queued, under their numbers and under themselves, since a constructor can make a cycle. */
static void visit_values(lua_State *L, const csl_params_survey *survey) {
    lua_newtable(L);
    int queue = lua_gettop(L), table = queue + 1, key = queue + 2, value = queue + 3, count = 1;
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    lua_rawseti(L, queue, 1);
    for (int at = 1; at <= count; at++, lua_settop(L, queue)) {
        lua_rawgeti(L, queue, at);
        for (lua_pushnil(L); lua_next(L, table); lua_settop(L, key)) {
            if (at > 1 && lua_isstring(L, key)) {
                lua_pushvalue(L, key);
                if (lua_type(L, key) == LUA_TSTRING || lua_tonumber(L, key) > (double)lua_rawlen(L, table))
                    survey->visit(survey->context, lua_tostring(L, -1), true);
            }
            if (lua_isstring(L, value))
                survey->visit(survey->context, lua_tostring(L, value), false);
            if (!lua_istable(L, value))
                continue;
            lua_pushvalue(L, value);
            lua_rawget(L, queue);
            if (lua_toboolean(L, -1))
                continue;
            lua_pushvalue(L, value);
            lua_rawseti(L, queue, ++count);
            lua_pushvalue(L, value);
            lua_pushboolean(L, true);
            lua_rawset(L, queue);
        }
    }
}

static int take_findings(lua_State *L) {
    csl_params_survey *survey = lua_touserdata(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, "misfit");
    csl_copy_line(survey->misfit, sizeof survey->misfit, lua_isstring(L, -1) ? lua_tostring(L, -1) : "");
    if (survey->visit)
        visit_values(L, survey);
    return 0;
}

bool csl_params_evaluate(csl_params_survey *survey, cistern_error **error) {
    const char *name = "the policy's parameters";
    csl_sandbox *box = csl_sandbox_new(0, error);
    bool ok = box && csl_sandbox_do(box, prepare, survey, name, error) &&
              csl_sandbox_supervise(box, evaluate, name, error) &&
              csl_sandbox_do(box, take_findings, survey, name, error);
    csl_sandbox_free(box);
    return ok;
}
