/* Loads a script into a sandbox, and calls it.
 *
 * A call has three steps, of which only the middle one runs the script's code and may be left behind. They
 * pass values in the registry: "script" is the script's function, and "value" its argument, then its result.
 */
#include "sandbox/policy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/time.h"
#include "common/fields.h"
#include "sandbox/params.h"

struct csl_policy {
    csl_script *script;
    csl_policy_setup setup;
    csl_sandbox *box; /* NULL after the script ran out of memory: the next call starts it afresh */
};

static void load_text(lua_State *L, const char *text, size_t length, const char *name) {
    if (luaL_loadbufferx(L, text, length, name, "t") != 0)
        lua_error(L);
}

static int take_script(lua_State *L) {
    const csl_script *script = lua_touserdata(L, 1);
    if (script->text[0] == LUA_SIGNATURE[0])
        return luaL_error(L, "it is compiled bytecode, and a policy must be Lua source");
    if (strlen(script->text) < script->length)
        return luaL_error(L, "it holds a zero byte, as UTF-16 text does; save it as UTF-8");
    lua_pushlstring(L, script->text, script->length);
    lua_setfield(L, LUA_REGISTRYINDEX, "script");
    return 0;
}

static void push_question(lua_State *L, const char *name) {
    lua_getfield(L, LUA_REGISTRYINDEX, "questions");
    lua_getfield(L, -1, name);
    lua_remove(L, -2);
}

/* The parser recurses too, so it also needs the script's own stack. */
static int run_top_level(lua_State *L) {
    if (csl_sandbox_of(L)->coverage) {
        push_question(L, "probe");
        lua_call(L, 0, 1);
        lua_setfield(L, LUA_REGISTRYINDEX, "watch");
    }
    lua_getfield(L, LUA_REGISTRYINDEX, "script");
    load_text(L, lua_tostring(L, -1), lua_rawlen(L, -1), "=" CSL_CHUNK);
    lua_call(L, 0, 1);
    if (!lua_isfunction(L, -1))
        return luaL_error(L, "a policy file must return a function, and this one returns %s%s",
                          lua_isnil(L, -1) ? "" : "a ", lua_isnil(L, -1) ? "nothing" : luaL_typename(L, -1));
    lua_setfield(L, LUA_REGISTRYINDEX, "script");
    return 0;
}

static bool start(csl_policy *policy, double time, cistern_error **error) {
    csl_sandbox *box = csl_sandbox_new(policy->setup.seed, error);
    if (!box)
        return false;
    box->time = time;
    /* `return policy.calendar {...}` is a tail call, after which the stack no longer shows the line. */
    box->trace_lines = true;
    if ((policy->setup.probe && !csl_sandbox_cover(box, policy->script->length + 1, error)) ||
        !csl_sandbox_do(box, take_script, policy->script, policy->script->path, error) ||
        !csl_sandbox_supervise(box, run_top_level, policy->script->path, error)) {
        csl_sandbox_free(box);
        return false;
    }
    box->trace_lines = false;
    policy->box = box;
    return true;
}

csl_policy_setup csl_live_setup(void) {
    return (csl_policy_setup){(uint64_t)cs_now() ^ (uint64_t)getpid() << 32, cs_unix_time(),
                              .supervise = true};
}

csl_policy *csl_policy_load(csl_script *script, csl_policy_setup setup, cistern_error **error) {
    csl_policy *policy = cs_allocate(sizeof *policy, error);
    if (!policy)
        return NULL;
    *policy = (csl_policy){csl_script_ref(script), setup, NULL};
    if (start(policy, setup.time, error))
        return policy;
    csl_policy_free(policy);
    return NULL;
}

csl_policy *csl_policy_load_file(const char *path, csl_policy_setup setup, cistern_error **error) {
    csl_script *script = csl_script_read(path, error);
    csl_policy *policy = script ? csl_policy_load(script, setup, error) : NULL;
    csl_script_unref(script);
    return policy;
}

void csl_policy_free(csl_policy *policy) {
    if (!policy)
        return;
    csl_sandbox_free(policy->box);
    csl_script_unref(policy->script);
    free(policy);
}

csl_script *csl_policy_script(const csl_policy *policy) {
    return policy ? policy->script : NULL;
}

/* ---- Calls ---- */

static int push_input(lua_State *L) {
    const csl_observation *seen = lua_touserdata(L, 1);
    csl_params_prepare(L, seen->sample ? seen->sample : seen->params, seen->fleet_params,
                       seen->server_params);
    if (seen->after)
        csl_push_sample(L, seen);
    else
        lua_pushnil(L);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static int call_script(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "script");
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    csl_params_push(L);
    if (lua_istable(L, -2))
        lua_setfield(L, -2, "params");
    else
        lua_remove(L, -2);
    if (csl_sandbox_of(L)->coverage) {
        lua_getfield(L, LUA_REGISTRYINDEX, "watch");
        lua_pushvalue(L, -2);
        lua_call(L, 1, 0);
    }
    lua_call(L, 1, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static int take_decision(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    return csl_read_decision(L);
}

typedef struct {
    lua_CFunction push, call, take;
    const void *input;
    void *result;
    bool is_brief; /* it runs nothing that can stick, and so needs no thread */
} steps;

/* With no `output`, what was logged waits for a later call. */
static bool run_steps(csl_policy *policy, double time, const steps *s, csl_output *output,
                      cistern_error **error) {
    if (!policy->box && !start(policy, time, error))
        return false;
    csl_sandbox *box = policy->box;
    const char *path = policy->script->path;
    bool ok = csl_sandbox_do(box, s->push, (void *)s->input, path, error);
    if (ok) {
        box->time = time;
        box->output.wake = INFINITY;
        box->output.wants_peers = false;
        box->output.window[0] = '\0';
        ok = (policy->setup.supervise && !s->is_brief ? csl_sandbox_supervise(box, s->call, path, error)
                                                      : csl_sandbox_do(box, s->call, NULL, path, error)) &&
             csl_sandbox_do(box, s->take, s->result, path, error);
    }
    if (csl_sandbox_is_stuck(box))
        return false;
    if (output) {
        *output = box->output;
        box->output.log_count = 0;
    }
    if (!ok && box->out_of_memory) {
        csl_sandbox_free(box);
        policy->box = NULL;
    }
    return ok;
}

bool csl_policy_run(csl_policy *policy, const csl_observation *seen, csl_decision *decision,
                    csl_output *output, cistern_error **error) {
    *decision = CSL_NO_DECISION;
    output->log_count = 0;
    output->window[0] = '\0';
    steps s = {push_input, call_script, take_decision, seen, decision, false};
    if (run_steps(policy, seen->time, &s, output, error))
        return true;
    cistern_options_free(decision->options);
    *decision = CSL_NO_DECISION;
    return false;
}

/* ---- Questions ---- */

typedef struct {
    const char *name;
    int number;
    const csl_pool_traits *pool; /* in place of the number */
    const char *text;            /* the script's */
} question;

/* A script that names a thing may leave it out of its decisions for a pool that has none. */
static void push_traits(lua_State *L, const question *q) {
    if (q->pool->literal) {
        csl_params_prepare(L, q->pool->literal, NULL, NULL);
        csl_params_push(L);
    } else {
        csl_push_settings(L, q->pool->configured);
    }
    if (q->pool->has_workers || strstr(q->text, ".workers"))
        csl_set_boolean(L, "workers", true);
    if (strstr(q->text, ".fleet") || strstr(q->text, ".budget"))
        csl_set_boolean(L, "budget", true);
}

static int push_asked(lua_State *L) {
    const question *q = lua_touserdata(L, 1);
    push_question(L, q->name);
    lua_setfield(L, LUA_REGISTRYINDEX, "question");
    if (q->pool)
        push_traits(L, q);
    else
        lua_pushinteger(L, q->number);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static int call_asked(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "question");
    lua_getfield(L, LUA_REGISTRYINDEX, "script");
    lua_pushnumber(L, csl_sandbox_of(L)->time);
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    lua_call(L, 3, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static bool ask(csl_policy *policy, double time, const question *q, lua_CFunction take, void *answer,
                cistern_error **error) {
    return run_steps(policy, time,
                     &(steps){push_asked, call_asked, take, q, answer, strcmp(q->name, "news") == 0}, NULL,
                     error);
}

static int take_windows(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    return csl_read_windows(L);
}

bool csl_policy_windows(csl_policy *policy, double time, csl_windows *windows, cistern_error **error) {
    windows->count = 0;
    return ask(policy, time, &(question){"windows", .number = CSL_WINDOWS}, take_windows, windows, error);
}

static int take_text(lua_State *L) {
    char **text = lua_touserdata(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    if (lua_type(L, -1) == LUA_TSTRING && !(*text = strdup(lua_tostring(L, -1))))
        return luaL_error(L, "out of memory");
    return 0;
}

bool csl_policy_suits(csl_policy *policy, double time, const csl_pool_traits *pool, cistern_error **error) {
    char *misfit = NULL, line[2 * CISTERN_TEXT_SIZE];
    /* One that cannot say, as with more windows than a call can go through, is given the benefit. */
    ask(policy, time, &(question){"misfit", .pool = pool, .text = policy->script->text}, take_text,
        (void *)&misfit, NULL);
    if (!misfit)
        return true;
    csl_copy_line(line, sizeof line, misfit);
    free(misfit);
    return cs_fail(error, CISTERN_INVALID, "%s: %s", policy->script->path, line);
}

bool csl_policy_ask(csl_policy *policy, double time, const char *name, int number, char **answer,
                    cistern_error **error) {
    return ask(policy, time, &(question){name, .number = number}, take_text, (void *)answer, error);
}

csl_coverage *csl_policy_coverage(const csl_policy *policy) {
    return policy->box && !csl_sandbox_is_stuck(policy->box) ? policy->box->coverage : NULL;
}
