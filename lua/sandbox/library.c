/* The C functions that the policy library calls, in a sandbox and outside one alike. */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "common/fields.h"
#include "sandbox/decision.h"
#include "sandbox/sandbox.h"
#include "sandbox/script.h"

enum {
    LARGEST_ZONE = 1 << 16
};

static int nearest(lua_State *L) {
    const char *name = luaL_checkstring(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    size_t count = lua_rawlen(L, 2);
    const char **names = lua_newuserdata(L, count * sizeof *names);
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(L, 2, (int)i + 1);
        luaL_argcheck(L, lua_type(L, -1) == LUA_TSTRING, 2, "expected a list of strings");
        names[i] = lua_tostring(L, -1);
        lua_pop(L, 1);
    }
    lua_pushstring(L, cs_text_nearest(name, names, count));
    return 1;
}

/* The only file that a script can read is a time zone. A name has no dot, so it stays in their directory. */
static int read_zone(lua_State *L) {
    static const char allowed[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789/_+-";
    size_t length;
    const char *name = luaL_checklstring(L, 1, &length), *directory = getenv("TZDIR");
    if (strspn(name, allowed) < length)
        return 0;
    const char *path = lua_pushfstring(L, "%s/%s", directory ? directory : "/usr/share/zoneinfo", name);
    char *copy = lua_newuserdata(L, LARGEST_ZONE);
    char *data = csl_read_file(path, &length, NULL);
    bool found = data && length <= LARGEST_ZONE && strncmp(data, "TZif", 4) == 0;
    if (found)
        memcpy(copy, data, length);
    free(data);
    if (found)
        lua_pushlstring(L, copy, length);
    return found;
}

static int pool_options(lua_State *L) {
    cistern_option_info option = {.size = sizeof option};
    lua_newtable(L);
    for (size_t i = 0; cistern_option_at(i, &option); i++) {
        lua_newtable(L);
        csl_set_string(L, "kind", option.kind);
        csl_set_string(L, "default", option.fallback);
        csl_set_number(L, "least", option.least);
        csl_set_boolean(L, "policy_sets", option.policy_sets);
        csl_set_boolean(L, "policy_sees", option.policy_sees);
        lua_setfield(L, -2, option.name);
    }
    return 1;
}

static int read_and_judge(lua_State *L) {
    const csl_decision *decision = lua_touserdata(L, 1);
    csl_read_decision(L);
    cistern_error *error = NULL;
    if (decision->options && !cistern_options_check_clients(decision->options, &error))
        csl_refuse_decision(L, error);
    return 0;
}

/* Takes a decision, and returns why any pool would refuse it, or nothing. */
static int check_decision(lua_State *L) {
    csl_decision decision = CSL_NO_DECISION;
    lua_settop(L, 1);
    lua_pushcfunction(L, read_and_judge);
    lua_pushlightuserdata(L, &decision);
    lua_pushvalue(L, 1);
    int status = lua_pcall(L, 2, 0, 0);
    cistern_options_free(decision.options);
    return status != 0;
}

void csl_open_library_functions(lua_State *L) {
    static const luaL_Reg functions[] = {{"nearest", nearest},
                                         {"read_zone", read_zone},
                                         {"pool_options", pool_options},
                                         {"check_decision", check_decision},
                                         {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
