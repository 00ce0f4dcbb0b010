/* Checks what a script returned, and turns it into options. Only raw access is used, so none of the script's
 * code runs here. The pool's own parser judges each value. */
#include "sandbox/decision.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/list.h"
#include "base/text.h"
#include "common/fields.h"
#include "sandbox/sample.h"
#include "sandbox/sandbox.h"

enum {
    /* Far above any limit, to which the pool then clamps it. */
    LARGEST_SIZE = 10000,
    MOST_CLIENTS = 1024
};

static cistern_options *options_of(lua_State *L, csl_decision *decision) {
    if (!decision->options)
        decision->options = cistern_options_new();
    if (!decision->options)
        luaL_error(L, "out of memory");
    return decision->options;
}

void csl_refuse_decision(lua_State *L, cistern_error *error) {
    char message[CISTERN_TEXT_SIZE];
    cs_text_copy(message, sizeof message, cistern_error_message(error));
    cistern_error_free(error);
    luaL_error(L, "bad decision: %s", message);
}

/* Each of these reads the value on top of the stack, whose key is below it. */

static const char *key_in(lua_State *L, const char *where) {
    if (lua_type(L, -2) != LUA_TSTRING)
        luaL_error(L, "bad decision: %s has a key that is a %s, not a name", where, luaL_typename(L, -2));
    return lua_tostring(L, -2);
}

static void expect(lua_State *L, const char *name, int type) {
    if (lua_type(L, -1) != type)
        luaL_error(L, "bad decision: %s must be a %s, not a %s", name, lua_typename(L, type),
                   luaL_typename(L, -1));
}

static double read_number(lua_State *L, const char *name) {
    expect(L, name, LUA_TNUMBER);
    double number = lua_tonumber(L, -1);
    if (!isfinite(number))
        luaL_error(L, "bad decision: %s is %s", name, isnan(number) ? "not a number (NaN)" : "infinite");
    return number;
}

/* Sizes come from arithmetic, so a fraction is rounded up. */
static int read_size(lua_State *L, const char *name) {
    double size = read_number(L, name);
    if (size < 0)
        luaL_error(L, "bad decision: %s is negative", name);
    return (int)fmin(ceil(size - 1e-9), LARGEST_SIZE);
}

static const char *read_text(lua_State *L, const char *name, char buffer[32]) {
    if (lua_type(L, -1) == LUA_TSTRING)
        return lua_tostring(L, -1);
    if (lua_isboolean(L, -1))
        return lua_toboolean(L, -1) ? "true" : "false";
    (void)snprintf(buffer, 32, "%.15g", read_number(L, name));
    buffer[strcspn(buffer, ",")] = strchr(buffer, ',') ? '.' : '\0'; /* the host may have set a locale */
    return buffer;
}

static void set(lua_State *L, csl_decision *decision, const char *name, const char *value) {
    cistern_error *error = NULL;
    if (!cistern_options_set(options_of(L, decision), name, value, &error))
        csl_refuse_decision(L, error);
}

static int set_size(lua_State *L, csl_decision *decision, const char *name) {
    char text[32];
    int size = read_size(L, name);
    (void)snprintf(text, sizeof text, "%d", size);
    set(L, decision, name, text);
    return size;
}

static void set_client(lua_State *L, csl_decision *decision, const char *client, const char *key,
                       const char *value) {
    cistern_error *error = NULL;
    if (!cistern_options_set_client(options_of(L, decision), client, key, value, &error))
        csl_refuse_decision(L, error);
}

static void read_clients(lua_State *L, csl_decision *decision) {
    char buffer[32];
    int count = 0;
    expect(L, "clients", LUA_TTABLE);
    cistern_options_clear_clients(options_of(L, decision));
    decision->sets_clients = true;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        const char *client = key_in(L, "clients");
        if (++count > MOST_CLIENTS)
            luaL_error(L, "bad decision: more than %d client rules", MOST_CLIENTS);
        expect(L, "a client's rule", LUA_TTABLE);
        set_client(L, decision, client, NULL, NULL);
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            const char *key = key_in(L, "a client's rule");
            set_client(L, decision, client, key, read_text(L, key, buffer));
        }
    }
}

static void read_budget(lua_State *L, csl_decision *decision) {
    if (!lua_istable(L, -1)) {
        set_size(L, decision, "budget.total");
        return;
    }
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (strcmp(key_in(L, "budget"), "total") != 0)
            luaL_error(L, "bad decision: a policy can set only a budget's total, not its \"%s\"",
                       lua_tostring(L, -2));
        set_size(L, decision, "budget.total");
    }
}

static void check_order(lua_State *L, const char *prefix, int min, int max) {
    if (max != CISTERN_KEEP && min > max)
        luaL_error(L, "bad decision: %smin (%d) is above %smax (%d)", prefix, min, prefix, max);
}

static void read_workers(lua_State *L, csl_decision *decision) {
    expect(L, "workers", LUA_TTABLE);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        const char *key = key_in(L, "workers");
        if (strcmp(key, "min") == 0)
            decision->workers_min = read_size(L, "workers.min");
        else if (strcmp(key, "max") == 0)
            decision->workers_max = read_size(L, "workers.max");
        else
            luaL_error(L, "bad decision: workers has min and max, not \"%s\"", key);
    }
    if (decision->workers_max == 0)
        luaL_error(L, "bad decision: workers.max must be at least 1");
    check_order(L, "workers.", decision->workers_min, decision->workers_max);
}

static void read_replicas(lua_State *L, csl_decision *decision) {
    expect(L, "replicas", LUA_TTABLE);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        char place[32], name[2 * CISTERN_NAME_SIZE];
        lua_pushvalue(L, -2);
        const char *which = read_text(L, "a key of replicas", place);
        lua_pop(L, 1);
        if (!lua_istable(L, -1))
            luaL_error(L, "bad decision: replicas has sizes by name, by place or for all, such as [\"*\"] = "
                          "{ max = 20 }");
        int min = CISTERN_KEEP, max = CISTERN_KEEP;
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            const char *key = key_in(L, "a replica");
            (void)snprintf(name, sizeof name, "replicas.%s.%s", which, key);
            *(strcmp(key, "min") == 0 ? &min : &max) = set_size(L, decision, name);
        }
        check_order(L, "a replica's ", min, max);
    }
}

/* Reads a plain option of the pool, or refuses a key that is none that a policy may set. */
static void read_option(lua_State *L, csl_decision *decision, const char *key) {
    const char *nearest[] = {"min", "clients", "budget", "workers", "replicas", "reason"};
    cistern_option_info option = {.size = sizeof option};
    for (size_t i = 0; cistern_option_at(i, &option); i++) {
        if (!option.policy_sets || strchr(option.name, '.'))
            continue;
        if (strcmp(key, option.name) == 0) {
            char buffer[32];
            set(L, decision, key, read_text(L, key, buffer));
            return;
        }
        nearest[0] = cs_text_nearest(key, (const char *[]){nearest[0], option.name}, 2);
    }
    luaL_error(L, "bad decision: a policy cannot set \"%s\"; did you mean \"%s\"?", key,
               cs_text_nearest(key, nearest, CS_COUNT(nearest)));
}

static void read_entry(lua_State *L, csl_decision *decision) {
    const char *key = key_in(L, "it");
    if (strcmp(key, "min") == 0) {
        decision->min = set_size(L, decision, key);
    } else if (strcmp(key, "max") == 0) {
        decision->max = set_size(L, decision, key);
    } else if (strcmp(key, "clients") == 0) {
        read_clients(L, decision);
    } else if (strcmp(key, "budget") == 0) {
        read_budget(L, decision);
    } else if (strcmp(key, "workers") == 0) {
        read_workers(L, decision);
    } else if (strcmp(key, "replicas") == 0) {
        read_replicas(L, decision);
    } else if (strcmp(key, "reason") == 0) {
        expect(L, key, LUA_TSTRING);
        if (*lua_tostring(L, -1))
            csl_copy_line(decision->reason, sizeof decision->reason, lua_tostring(L, -1));
    } else {
        read_option(L, decision, key);
    }
}

int csl_read_decision(lua_State *L) {
    csl_decision *decision = lua_touserdata(L, 1);
    if (!lua_toboolean(L, 2))
        return 0;
    if (!lua_istable(L, 2))
        luaL_error(L, "bad decision: a policy returns a table or nothing, not a %s", luaL_typename(L, 2));
    cs_text_copy(decision->reason, sizeof decision->reason, "policy");
    for (lua_pushnil(L); lua_next(L, 2); lua_pop(L, 1))
        read_entry(L, decision);
    check_order(L, "", decision->min, decision->max);
    return 0;
}

void csl_push_decision(lua_State *L, const csl_decision *decision) {
    if (!decision->reason[0]) {
        lua_pushboolean(L, false);
        return;
    }
    csl_push_settings(L, decision->options);
    csl_set_string(L, "reason", decision->reason);
    if (decision->sets_clients) {
        csl_enter(L, "clients"); /* even with no rule, which takes earlier ones back */
        lua_pop(L, 1);
    }
    if (csl_decides_workers(decision)) {
        csl_enter(L, "workers");
        if (decision->workers_min != CISTERN_KEEP)
            csl_set_integer(L, "min", decision->workers_min);
        if (decision->workers_max != CISTERN_KEEP)
            csl_set_integer(L, "max", decision->workers_max);
        lua_pop(L, 1);
    }
}
