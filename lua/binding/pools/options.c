/* Sets of options, filled from Lua values. The core's table decides what is valid. */
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/value.h"
#include "binding/pools/pools.h"
#include "common/numbers.h"

#define OPTIONS "cistern.options"

cistern_options *csl_check_options(lua_State *L, int index) {
    return *(cistern_options **)luaL_checkudata(L, index, OPTIONS);
}

cistern_options **csl_new_options(lua_State *L) {
    return csl_new_object(L, sizeof(cistern_options *), OPTIONS);
}

static const char *to_text(lua_State *L, int index, const char *name, char number[CSL_NUMBER_SIZE],
                           cistern_error **error) {
    size_t length;
    const char *text;
    switch (lua_type(L, index)) {
    case LUA_TBOOLEAN:
        return lua_toboolean(L, index) ? "true" : "false";
    case LUA_TNUMBER:
        csl_format_number(L, index, number);
        return number;
    case LUA_TSTRING:
        text = lua_tolstring(L, index, &length);
        if (strlen(text) == length)
            return text;
        cs_fail(error, CISTERN_INVALID, "%s contains a zero byte", name);
        return NULL;
    default:
        cs_fail(error, CISTERN_INVALID, "%s must be a string, a number or a boolean, not a %s", name,
                luaL_typename(L, index));
        return NULL;
    }
}

static int set(lua_State *L) {
    cistern_options *options = csl_check_options(L, 1);
    const char *name = luaL_checkstring(L, 2);
    char number[CSL_NUMBER_SIZE];
    cistern_error *error = NULL;
    const char *text = to_text(L, 3, name, number, &error);
    if (text)
        cistern_options_set(options, name, text, &error);
    return csl_push_outcome(L, error);
}

static int unset(lua_State *L) {
    cistern_error *error = NULL;
    cistern_options_unset(csl_check_options(L, 1), luaL_checkstring(L, 2), &error);
    return csl_push_outcome(L, error);
}

static int set_client(lua_State *L) {
    cistern_options *options = csl_check_options(L, 1);
    const char *key = luaL_optstring(L, 3, NULL);
    char name_number[CSL_NUMBER_SIZE], number[CSL_NUMBER_SIZE];
    cistern_error *error = NULL;
    const char *client = to_text(L, 2, "a client's name", name_number, &error);
    const char *text = client && key ? to_text(L, 4, key, number, &error) : NULL;
    if (!error)
        cistern_options_set_client(options, client, key, text, &error);
    return csl_push_outcome(L, error);
}

static int clear_clients(lua_State *L) {
    cistern_options_clear_clients(csl_check_options(L, 1));
    return 0;
}

static int get(lua_State *L) {
    lua_pushstring(L, cistern_options_get(csl_check_options(L, 1), luaL_checkstring(L, 2)));
    return 1;
}

static int collect(lua_State *L) {
    cistern_options **options = lua_touserdata(L, 1);
    cistern_options_free(*options);
    *options = NULL;
    return 0;
}

static int new_options(lua_State *L) {
    cistern_options **options = csl_new_options(L);
    *options = cistern_options_new();
    return *options ? 1 : luaL_error(L, "not enough memory");
}

static int duration(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    if (lua_type(L, 2) == LUA_TNUMBER && lua_tonumber(L, 2) >= 0) {
        lua_settop(L, 2);
        return 1;
    }
    char number[CSL_NUMBER_SIZE];
    cistern_error *error = NULL;
    cs_time parsed = 0;
    const char *text = to_text(L, 2, name, number, &error);
    if (!text || !cs_parse_duration(name, text, &parsed, &error))
        return csl_push_failure(L, error);
    lua_pushnumber(L, parsed >= CS_NEVER ? HUGE_VAL : cs_to_seconds(parsed));
    return 1;
}

void csl_open_options(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"set", set}, {"unset", unset}, {"set_client", set_client}, {"clear_clients", clear_clients},
        {"get", get}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"options", new_options}, {"duration", duration}, {NULL, NULL}};
    csl_define_type(L, OPTIONS, methods, collect);
    luaL_setfuncs(L, functions, 0);
}
