/* The policy functions of `cistern.core`: scripts that can be tried on samples, and a pool's runner. */
#include <string.h>

#include "base/text.h"
#include "binding/binding.h"
#include "binding/workers/handle.h"
#include "options/options.h"
#include "sandbox/runner/runner.h"
#include "sandbox/sandbox.h"

#define SCRIPT "cistern.script"

typedef struct {
    csl_policy *policy;    /* NULL once a pool has taken it */
    csl_decision decision; /* kept here while it is pushed, since that may jump out */
    int log_count;
    char log[2 * CSL_LOG_LINES][CISTERN_TEXT_SIZE];
} script;

static void set_text(lua_State *L, const char *name, const char *text) {
    if (!text[0])
        return;
    lua_pushstring(L, text);
    lua_setfield(L, -2, name);
}

static void set_size(lua_State *L, const char *name, int64_t size) {
    if (size >= 0)
        csl_set_integer(L, name, size);
}

static int push_windows(lua_State *L, const csl_windows *windows) {
    lua_createtable(L, (int)windows->count, 0);
    for (size_t i = 0; i < windows->count; i++) {
        const csl_window *window = &windows->list[i];
        lua_createtable(L, 0, 10);
        set_text(L, "name", window->name);
        set_text(L, "timezone", window->timezone);
        csl_set_number(L, "warm_from", window->warm_from);
        csl_set_number(L, "from", window->from);
        csl_set_number(L, "to", window->to);
        csl_set_number(L, "cool_until", window->cool_until);
        csl_set_number(L, "from_offset", window->from_offset);
        csl_set_number(L, "to_offset", window->to_offset);
        set_size(L, "min", window->min);
        set_size(L, "max", window->max);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

/* ---- Scripts ---- */

static script *check_script(lua_State *L, int index) {
    script *self = luaL_checkudata(L, index, SCRIPT);
    luaL_argcheck(L, self->policy, index, "a pool has taken this script");
    return self;
}

static int script_free(lua_State *L) {
    script *self = luaL_checkudata(L, 1, SCRIPT);
    csl_policy_free(self->policy);
    cistern_options_free(self->decision.options);
    self->policy = NULL;
    self->decision.options = NULL;
    return 0;
}

static int load_policy(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    bool at_a_time = !lua_isnoneornil(L, 2);
    csl_policy_setup setup = {.time = luaL_optnumber(L, 2, 0), .supervise = true};
    script *self = csl_new_object(L, sizeof *self, SCRIPT);
    csl_script file;
    cistern_error *error = NULL;
    if (csl_script_read(&file, path, &error))
        self->policy = at_a_time ? csl_policy_load(&file, &setup, &error) : csl_runner_load(&file, &error);
    csl_script_clear(&file);
    return self->policy ? 1 : csl_push_failure(L, error);
}

static int script_hash(lua_State *L) {
    lua_pushstring(L, csl_policy_script(check_script(L, 1)->policy)->hash);
    return 1;
}

static void keep_line(void *context, const char *message) {
    script *self = context;
    if (self->log_count < 2 * CSL_LOG_LINES)
        cs_text_copy(self->log[self->log_count++], CISTERN_TEXT_SIZE, message);
}

static void push_decision(lua_State *L, const csl_decision *decision) {
    if (!decision->reason[0]) {
        lua_pushboolean(L, false);
        return;
    }
    csl_push_settings(L, decision->options);
    lua_getfield(L, -1, "clients");
    bool takes_rules_back = lua_isnil(L, -1) && cs_options_rules(decision->options);
    lua_pop(L, 1);
    if (takes_rules_back) {
        lua_newtable(L);
        lua_setfield(L, -2, "clients");
    }
    set_text(L, "reason", decision->reason);
    if (decision->workers_min != CISTERN_KEEP || decision->workers_max != CISTERN_KEEP) {
        lua_newtable(L);
        set_size(L, "min", decision->workers_min);
        set_size(L, "max", decision->workers_max);
        lua_setfield(L, -2, "workers");
    }
}

static int script_try(lua_State *L) {
    script *self = check_script(L, 1);
    const char *sample = luaL_checkstring(L, 2);
    double time = luaL_checknumber(L, 3);
    cistern_error *error = NULL;
    cistern_options_free(self->decision.options);
    self->log_count = 0;
    csl_policy_set_log(self->policy, keep_line, self);
    bool ok = csl_policy_try(self->policy, sample, time, &self->decision, &error);
    csl_policy_set_log(self->policy, NULL, NULL);
    if (!ok)
        return csl_push_failure(L, error);
    push_decision(L, &self->decision);
    lua_createtable(L, self->log_count, 0);
    for (int i = 0; i < self->log_count; i++) {
        lua_pushstring(L, self->log[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 2;
}

static int script_windows(lua_State *L) {
    csl_windows windows;
    cistern_error *error = NULL;
    if (!csl_policy_windows(check_script(L, 1)->policy, luaL_checknumber(L, 2), &windows, &error))
        return csl_push_failure(L, error);
    return push_windows(L, &windows);
}

/* ---- A pool's runner ---- */

/* Leaves the field on the stack, where its text stays valid. */
static bool has_field(lua_State *L, const char *name, unsigned *named, unsigned bit) {
    lua_getfield(L, 2, name);
    if (!lua_isnil(L, -1))
        *named |= bit;
    return lua_toboolean(L, -1);
}

static int set_policy(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    cistern_policy_settings settings = {.size = sizeof settings};
    unsigned named = 0;
    if (has_field(L, "path", &named, CSL_SET_PATH))
        settings.path = luaL_checkstring(L, -1);
    if (has_field(L, "interval", &named, CSL_SET_INTERVAL))
        settings.interval = luaL_checknumber(L, -1);
    if (has_field(L, "params", &named, CSL_SET_PARAMS))
        settings.params = luaL_checkstring(L, -1);
    if (has_field(L, "workers", &named, CSL_SET_WORKERS))
        settings.workers = csl_test_workers(L, -1);
    settings.dry_run = has_field(L, "dry_run", &named, CSL_SET_DRY_RUN);
    settings.fallback = has_field(L, "fallback", &named, CSL_SET_FALLBACK);
    const char *problem = has_field(L, "problem", &named, 0) ? luaL_checkstring(L, -1) : NULL;
    csl_policy *policy = NULL;
    if (has_field(L, "script", &named, 0)) {
        script *loaded = check_script(L, -1);
        policy = loaded->policy;
        loaded->policy = NULL;
    }
    cistern_error *error = NULL;
    csl_runner_change(pool, &settings, named, policy, problem, &error);
    return csl_push_outcome(L, error);
}

static int is_workers(lua_State *L) {
    lua_pushboolean(L, csl_test_workers(L, 1) != NULL);
    return 1;
}

static int reload_policy(lua_State *L) {
    cistern_error *error = NULL;
    cistern_pool_reload_policy(csl_check_pool(L, 1), &error);
    return csl_push_outcome(L, error);
}

static int policy_status(lua_State *L) {
    cistern_policy_status status = {.size = sizeof status};
    if (!cistern_pool_policy_status(csl_check_pool(L, 1), &status))
        return 0;
    lua_createtable(L, 0, 8);
    set_text(L, "path", status.path);
    set_text(L, "hash", status.hash);
    set_text(L, "error", status.error);
    csl_set_number(L, "loaded_at", status.loaded_at);
    csl_set_number(L, "interval", status.interval);
    csl_set_integer(L, "runs", (int64_t)status.runs);
    csl_set_boolean(L, "dry_run", status.dry_run);
    csl_set_boolean(L, "fallback", status.fallback);
    return 1;
}

static int policy_decisions(lua_State *L) {
    cistern_policy_decision list[CISTERN_POLICY_DECISIONS] = {{.size = sizeof list[0]}};
    size_t count = cistern_pool_decisions(csl_check_pool(L, 1), list, CISTERN_POLICY_DECISIONS);
    lua_createtable(L, (int)count, 0);
    for (size_t i = 0; i < count; i++) {
        lua_createtable(L, 0, 8);
        csl_set_number(L, "time", list[i].time);
        csl_set_integer(L, "min", list[i].min);
        csl_set_integer(L, "max", list[i].max);
        csl_set_integer(L, "old_min", list[i].old_min);
        csl_set_integer(L, "old_max", list[i].old_max);
        csl_set_boolean(L, "applied", list[i].applied);
        set_text(L, "reason", list[i].reason);
        set_text(L, "settings", list[i].settings);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

/* Also returns the time by the policy's clock, which os.time() can trail by a kernel tick. */
static int policy_windows(lua_State *L) {
    csl_windows windows;
    csl_runner_windows(csl_check_pool(L, 1), &windows);
    push_windows(L, &windows);
    lua_pushnumber(L, csl_unix_time());
    return 2;
}

void csl_open_policy(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"hash", script_hash}, {"try", script_try}, {"windows", script_windows}, {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"load_policy", load_policy},
        {"set_policy", set_policy},
        {"reload_policy", reload_policy},
        {"policy_status", policy_status},
        {"policy_decisions", policy_decisions},
        {"policy_windows", policy_windows},
        {"is_workers", is_workers},
        {NULL, NULL},
    };
    csl_define_type(L, SCRIPT, methods, script_free);
    luaL_setfuncs(L, functions, 0);
    csl_open_library_functions(L);
}
