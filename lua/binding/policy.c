/* The policy functions of `cistern.core`: scripts that can be tried on samples, and a pool's runner. */
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/time.h"
#include "binding/binding.h"
#include "binding/tasks/workers.h"
#include "sandbox/runner/runner.h"

#define SCRIPT "cistern.script"
#define PARAMS "cistern.params"

typedef struct {
    csl_policy *policy;
    csl_decision decision; /* kept here while it is pushed, since that may jump out */
    char *answer;          /* likewise */
} script;

/* ---- Scripts ---- */

static script *check_script(lua_State *L, int index) {
    script *self = luaL_checkudata(L, index, SCRIPT);
    luaL_argcheck(L, self->policy, index, "the script is closed");
    return self;
}

static void close_script(script *self) {
    csl_policy_free(self->policy);
    cistern_options_free(self->decision.options);
    free(self->answer);
    *self = (script){0};
}

static int script_free(lua_State *L) {
    close_script(luaL_checkudata(L, 1, SCRIPT));
    return 0;
}

static int load_policy(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    /* With a time it is only to be tried, and gives the same answers each time. */
    csl_policy_setup setup = lua_isnoneornil(L, 2)
                                 ? csl_live_setup()
                                 : (csl_policy_setup){.time = luaL_checknumber(L, 2), .supervise = true};
    script *self = csl_new_object(L, sizeof *self, SCRIPT);
    cistern_error *error = NULL;
    self->policy = csl_policy_load_file(path, setup, &error);
    return self->policy ? 1 : csl_push_failure(L, error);
}

static int script_hash(lua_State *L) {
    lua_pushstring(L, csl_policy_script(check_script(L, 1)->policy)->hash);
    return 1;
}

static int script_try(lua_State *L) {
    script *self = check_script(L, 1);
    csl_observation seen = {.sample = luaL_checkstring(L, 2), .time = luaL_checknumber(L, 3)};
    cistern_error *error = NULL;
    cistern_options_free(self->decision.options);
    csl_output output;
    if (!csl_policy_run(self->policy, &seen, &self->decision, &output, &error))
        return csl_push_failure(L, error);
    csl_push_decision(L, &self->decision);
    lua_createtable(L, output.log_count, 0);
    for (int i = 0; i < output.log_count; i++) {
        lua_pushstring(L, output.log[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 2;
}

static int script_windows(lua_State *L) {
    csl_windows windows;
    cistern_error *error = NULL;
    if (!csl_policy_windows(check_script(L, 1)->policy, luaL_checknumber(L, 2), &windows, &error))
        return csl_push_failure(L, error);
    csl_push_windows(L, &windows);
    return 1;
}

static int script_suits(lua_State *L) {
    csl_policy *policy = check_script(L, 1)->policy;
    csl_pool_traits pool = {.literal = luaL_checkstring(L, 2)};
    cistern_error *error = NULL;
    csl_policy_suits(policy, luaL_optnumber(L, 3, cs_unix_time()), &pool, &error);
    return csl_push_outcome(L, error);
}

/* ---- Probes ---- */

static int probe_policy(lua_State *L) {
    const char *path = luaL_checkstring(L, 1), *given = luaL_checkstring(L, 2);
    csl_policy_setup setup = {.time = luaL_checknumber(L, 3), .supervise = true, .probe = true};
    script *self = csl_new_object(L, sizeof *self, SCRIPT);
    char *text = strdup(given);
    if (!text)
        return luaL_error(L, "out of memory");
    cistern_error *error = NULL;
    csl_script *source = csl_script_new(path, text, strlen(text), &error);
    self->policy = source ? csl_policy_load(source, setup, &error) : NULL;
    csl_script_unref(source);
    return self->policy ? 1 : csl_push_failure(L, error);
}

static int script_ask(lua_State *L) {
    script *self = check_script(L, 1);
    cistern_error *error = NULL;
    free(self->answer);
    self->answer = NULL;
    if (!csl_policy_ask(self->policy, luaL_checknumber(L, 3), luaL_checkstring(L, 2),
                        (int)luaL_optinteger(L, 4, 0), &self->answer, &error))
        return csl_push_failure(L, error);
    lua_pushstring(L, self->answer ? self->answer : "");
    return 1;
}

/* Returns the lines and the count of instructions that have run since it was last asked, and the latest line.
 */
static int script_coverage(lua_State *L) {
    csl_coverage *coverage = csl_policy_coverage(check_script(L, 1)->policy);
    if (!coverage)
        return 0;
    lua_newtable(L);
    for (int line = 1, count = 0; line <= (int)coverage->top; line++) {
        if (!coverage->has_run[line])
            continue;
        coverage->has_run[line] = false;
        lua_pushinteger(L, line);
        lua_rawseti(L, -2, ++count);
    }
    lua_pushinteger(L, coverage->instructions);
    coverage->instructions = 0;
    lua_pushinteger(L, coverage->latest);
    return 3;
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
    script *loaded = has_field(L, "script", &named, 0) ? check_script(L, -1) : NULL;
    cistern_error *error = NULL;
    csl_runner_change(pool, &settings, named, loaded ? &loaded->policy : &(csl_policy *){NULL}, problem,
                      &error);
    if (loaded)
        close_script(loaded); /* the collector does not see how much memory its Lua state holds */
    return csl_push_outcome(L, error);
}

/* A pool's configured settings as its policy sees them, and whether it has workers. */
static int policy_sees(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    script *holder = csl_new_object(L, sizeof *holder, SCRIPT);
    holder->decision.options = cistern_pool_configured(pool);
    csl_push_settings(L, holder->decision.options);
    close_script(holder);
    lua_pushboolean(L, csl_runner_has_workers(pool));
    return 2;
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
    csl_set_text(L, "path", status.path);
    csl_set_text(L, "hash", status.hash);
    csl_set_text(L, "error", status.error);
    csl_set_boolean(L, "error_is_private", status.error_is_private);
    csl_set_boolean(L, "edit_failed", status.edit_failed);
    csl_set_text(L, "window", status.window);
    csl_set_boolean(L, "window_is_private", status.window_is_private);
    csl_set_number(L, "loaded_at", status.loaded_at);
    csl_set_number(L, "interval", status.interval);
    csl_set_integer(L, "runs", (int64_t)status.runs);
    csl_set_boolean(L, "dry_run", status.dry_run);
    csl_set_boolean(L, "fallback", status.fallback);
    return 1;
}

/* A number that changes with the status or the decisions, and not with a run that leaves them alone. */
static int policy_mark(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    struct {
        cistern_policy_status status;
        cistern_policy_decision latest;
    } seen;
    memset(&seen, 0, sizeof seen);
    seen.status.size = sizeof seen.status;
    seen.latest.size = sizeof seen.latest;
    if (!cistern_pool_policy_status(pool, &seen.status))
        return 0;
    cistern_pool_decisions(pool, &seen.latest, 1);
    seen.status.runs = 0;
    seen.status.interval = 0;
    lua_pushnumber(L, (lua_Number)cs_block_hash(&seen, sizeof seen));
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
        csl_set_integer(L, "new_min", list[i].new_min);
        csl_set_integer(L, "new_max", list[i].new_max);
        csl_set_boolean(L, "applied", list[i].applied);
        csl_set_boolean(L, "overridden", list[i].overridden);
        csl_set_boolean(L, "is_private", list[i].is_private);
        csl_set_text(L, "reason", list[i].reason);
        csl_set_text(L, "settings", list[i].settings);
        lua_rawseti(L, -2, (int)i + 1);
    }
    return 1;
}

/* Also returns the time by the policy's clock, which os.time() can trail by a kernel tick. */
static int policy_windows(lua_State *L) {
    csl_windows windows;
    csl_runner_windows(csl_check_pool(L, 1), &windows);
    csl_push_windows(L, &windows);
    lua_pushnumber(L, cs_unix_time());
    return 2;
}

static int params_free(lua_State *L) {
    csl_params_clear(luaL_checkudata(L, 1, PARAMS));
    return 0;
}

static int policy_params(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    csl_params *params = csl_new_object(L, sizeof *params, PARAMS);
    if (!csl_runner_params(pool, params))
        return luaL_error(L, "out of memory");
    lua_pushstring(L, params->configured);
    lua_pushstring(L, params->fleet);
    lua_pushstring(L, params->server);
    csl_params_clear(params);
    return 3;
}

static int set_server_params(lua_State *L) {
    cistern_error *error = NULL;
    csl_runner_set_server_params(csl_check_pool(L, 1), luaL_optstring(L, 2, NULL), &error);
    return csl_push_outcome(L, error);
}

static int server_locks(lua_State *L) {
    csl_locks locks;
    if (!csl_runner_locks(csl_check_pool(L, 1), lua_toboolean(L, 2), &locks))
        return 0;
    csl_push_locks(L, &locks);
    return 1;
}

void csl_open_policy(lua_State *L) {
    static const luaL_Reg methods[] = {{"hash", script_hash},       {"try", script_try},
                                       {"windows", script_windows}, {"suits", script_suits},
                                       {"ask", script_ask},         {"coverage", script_coverage},
                                       {"close", script_free},      {NULL, NULL}};
    static const luaL_Reg functions[] = {
        {"load_policy", load_policy},
        {"probe_policy", probe_policy},
        {"policy_sees", policy_sees},
        {"set_policy", set_policy},
        {"reload_policy", reload_policy},
        {"policy_status", policy_status},
        {"policy_mark", policy_mark},
        {"policy_decisions", policy_decisions},
        {"policy_windows", policy_windows},
        {"policy_params", policy_params},
        {"set_server_params", set_server_params},
        {"server_locks", server_locks},
        {"is_workers", is_workers},
        {NULL, NULL},
    };
    csl_define_type(L, SCRIPT, methods, script_free);
    csl_define_type(L, PARAMS, NULL, params_free);
    luaL_setfuncs(L, functions, 0);
    csl_open_library_functions(L);
}
