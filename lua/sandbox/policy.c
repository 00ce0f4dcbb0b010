/* Loads a script into a sandbox, calls it, and works out when to call it next.
 *
 * A call has three steps, of which only the middle one runs the script's code and may be left behind. They
 * pass values in the registry: "script" is the script's function, and "value" its argument, then its result.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "sandbox/sandbox.h"

#define SHORTEST_INTERVAL 0.25
#define LONGEST_INTERVAL 4.0
/* Below this use of its connections, a pool is watched less and less often. */
#define QUIET_UTILIZATION 0.02

struct csl_policy {
    csl_script script;
    csl_policy_setup setup;
    csl_sandbox *box; /* NULL after the script ran out of memory: the next call starts it afresh */
    double pace;      /* a power of two */
    double interval;
    bool wants_peers;
};

typedef struct {
    const csl_observation *observation;
    const cistern_sample *sample;
    const char *literal;
} input;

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

/* The parser recurses too, so it also needs the script's own stack. */
static int run_top_level(lua_State *L) {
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
    if (!csl_sandbox_do(box, take_script, &policy->script, policy->script.path, error) ||
        !csl_sandbox_supervise(box, run_top_level, policy->script.path, error)) {
        csl_sandbox_free(box);
        return false;
    }
    box->trace_lines = false;
    policy->box = box;
    return true;
}

/* Runs fall on multiples of the pace on the wall clock, so that all processes sample the same spans. */
static void schedule(csl_policy *policy, double time, double wake) {
    double next = (floor(time / policy->pace + 0.25) + 1) * policy->pace;
    policy->interval = fmax(fmin(next, wake) - time, SHORTEST_INTERVAL / 4);
}

csl_policy *csl_policy_load(const csl_script *script, const csl_policy_setup *setup, cistern_error **error) {
    csl_policy *policy = calloc(1, sizeof *policy);
    if (!policy) {
        cs_fail_memory(error);
        return NULL;
    }
    policy->setup = *setup;
    policy->pace = SHORTEST_INTERVAL;
    schedule(policy, setup->time, INFINITY);
    if (csl_script_copy(&policy->script, script, error) && start(policy, setup->time, error))
        return policy;
    csl_policy_free(policy);
    return NULL;
}

void csl_policy_free(csl_policy *policy) {
    if (!policy)
        return;
    csl_sandbox_free(policy->box);
    csl_script_clear(&policy->script);
    free(policy);
}

const csl_script *csl_policy_script(const csl_policy *policy) {
    return &policy->script;
}

void csl_policy_set_log(csl_policy *policy, void (*log)(void *context, const char *message), void *context) {
    policy->setup.log = log;
    policy->setup.context = context;
}

/* ---- Calls ---- */

/* Compiles a table constructor, which is evaluated with the script's code: it could loop as well. */
static int push_input(lua_State *L) {
    const input *in = lua_touserdata(L, 1);
    const char *source = lua_pushfstring(L, "return %s", in->literal ? in->literal : "{}");
    lua_getfield(L, LUA_REGISTRYINDEX, "source");
    if (!lua_rawequal(L, -1, -2)) {
        load_text(L, source, strlen(source), "=params");
        lua_setfield(L, LUA_REGISTRYINDEX, "literal");
        lua_pop(L, 1);
        lua_setfield(L, LUA_REGISTRYINDEX, "source");
    }
    if (in->observation)
        csl_push_sample(L, in->observation, in->sample);
    else
        lua_pushnil(L);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static int call_script(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "script");
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    lua_getfield(L, LUA_REGISTRYINDEX, "literal");
    lua_call(L, 0, 1);
    if (lua_istable(L, -2))
        lua_setfield(L, -2, "params");
    else
        lua_remove(L, -2);
    lua_call(L, 1, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static int take_decision(lua_State *L) {
    csl_decision *decision = lua_touserdata(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    csl_read_decision(L, decision);
    return 0;
}

typedef struct {
    lua_CFunction before, call, after;
    void *input, *output;
} steps;

static bool take_steps(csl_policy *policy, double time, const steps *s, cistern_error **error) {
    if (!policy->box && !start(policy, time, error))
        return false;
    csl_sandbox *box = policy->box;
    const char *path = policy->script.path;
    bool ok = csl_sandbox_do(box, s->before, s->input, path, error);
    if (ok) {
        box->time = time;
        box->wake = INFINITY;
        box->wants_peers = false;
        ok = (policy->setup.supervise ? csl_sandbox_supervise(box, s->call, path, error)
                                      : csl_sandbox_do(box, s->call, NULL, path, error)) &&
             csl_sandbox_do(box, s->after, s->output, path, error);
    }
    if (csl_sandbox_is_stuck(box))
        return false;
    if (policy->setup.log) {
        for (int i = 0; i < box->log_count; i++)
            policy->setup.log(policy->setup.context, box->log[i]);
        box->log_count = 0;
    }
    if (!ok && box->out_of_memory) {
        csl_sandbox_free(box);
        policy->box = NULL;
    }
    return ok;
}

static bool decide(csl_policy *policy, double time, input *in, csl_decision *decision,
                   cistern_error **error) {
    const csl_decision empty = {.workers_min = CISTERN_KEEP, .workers_max = CISTERN_KEEP};
    *decision = empty;
    if (take_steps(policy, time, &(steps){push_input, call_script, take_decision, in, decision}, error))
        return true;
    cistern_options_free(decision->options);
    *decision = empty;
    return false;
}

static int evaluate_params(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "literal");
    lua_call(L, 0, 1);
    return lua_istable(L, -1) ? 0 : luaL_error(L, "they must be a table, such as { peak = 32 }");
}

bool csl_policy_check_params(const char *params, cistern_error **error) {
    const char *name = "the policy's parameters";
    csl_sandbox *box = csl_sandbox_new(0, error);
    bool ok = box && csl_sandbox_do(box, push_input, &(input){.literal = params}, name, error) &&
              csl_sandbox_supervise(box, evaluate_params, name, error);
    csl_sandbox_free(box);
    return ok;
}

static double next_pace(double pace, const cistern_stats *stats, const cistern_sample *sample) {
    bool pressed = stats->waiting > 0 || sample->timeouts + sample->rejected > 0;
    double wanted = sample->hold_mean;
    if (!pressed && sample->utilization < QUIET_UTILIZATION)
        wanted = fmax(wanted, pace * 2);
    else if (sample->throughput == 0 && !pressed)
        wanted = pace;
    for (pace = SHORTEST_INTERVAL; pace < wanted && pace < LONGEST_INTERVAL;)
        pace *= 2;
    return pace;
}

bool csl_policy_run(csl_policy *policy, const csl_observation *observation, csl_decision *decision,
                    cistern_error **error) {
    cistern_sample sample = {.size = sizeof sample};
    cistern_sample_between(observation->before, observation->after, &sample);
    bool ok = decide(policy, observation->time, &(input){observation, &sample, observation->params}, decision,
                     error);
    /* A script that fails may be spending its whole budget each time. */
    policy->pace =
        ok ? next_pace(policy->pace, observation->after, &sample) : fmin(policy->pace * 2, LONGEST_INTERVAL);
    schedule(policy, observation->time, ok ? policy->box->wake : INFINITY);
    policy->wants_peers = ok && policy->box->wants_peers;
    return ok;
}

bool csl_policy_try(csl_policy *policy, const char *sample, double time, csl_decision *decision,
                    cistern_error **error) {
    return decide(policy, time, &(input){.literal = sample}, decision, error);
}

bool csl_policy_wants_peers(const csl_policy *policy) {
    return policy->wants_peers;
}

double csl_policy_interval(const csl_policy *policy) {
    return policy->interval;
}

bool csl_policy_is_urgent(const cistern_stats *at_last_run, const cistern_stats *now) {
    /* A pool that already had a queue is being watched at the pace that its work allows. */
    if (at_last_run->waiting > 0)
        return false;
    double busy = now->busy_seconds - at_last_run->busy_seconds;
    uint64_t served = now->released - at_last_run->released;
    bool is_quick = served > 0 && busy / (double)served < CSL_POLICY_GLANCE;
    return now->waiting > 0 || now->timeouts > at_last_run->timeouts ||
           now->rejected > at_last_run->rejected ||
           (is_quick && busy > 0.5 * (now->max_seconds - at_last_run->max_seconds));
}

/* ---- Calendar windows ---- */

static int no_input(lua_State *L) {
    (void)L;
    return 0;
}

static int list_windows(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, "windows");
    lua_pushnumber(L, csl_sandbox_of(L)->time);
    lua_pushinteger(L, CSL_WINDOWS);
    lua_call(L, 2, 1);
    lua_setfield(L, LUA_REGISTRYINDEX, "value");
    return 0;
}

static void push_raw(lua_State *L, const char *name) {
    lua_pushstring(L, name);
    lua_rawget(L, -2);
}

static double take_number(lua_State *L, const char *name) {
    push_raw(L, name);
    double number = lua_type(L, -1) == LUA_TNUMBER ? lua_tonumber(L, -1) : -1;
    lua_pop(L, 1);
    return number;
}

static void take_name(lua_State *L, const char *name, char to[CISTERN_NAME_SIZE]) {
    push_raw(L, name);
    csl_copy_line(to, CISTERN_NAME_SIZE, lua_tostring(L, -1));
    lua_pop(L, 1);
}

static int take_windows(lua_State *L) {
    csl_windows *windows = lua_touserdata(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, "value");
    luaL_checktype(L, -1, LUA_TTABLE);
    for (; windows->count < CSL_WINDOWS; lua_pop(L, 1)) {
        lua_rawgeti(L, -1, (int)windows->count + 1);
        if (!lua_istable(L, -1))
            break;
        csl_window *window = &windows->list[windows->count++];
        take_name(L, "name", window->name);
        take_name(L, "timezone", window->timezone);
        window->warm_from = take_number(L, "warm_from");
        window->from = take_number(L, "from");
        window->to = take_number(L, "to");
        window->cool_until = take_number(L, "cool_until");
        window->from_offset = take_number(L, "from_offset");
        window->to_offset = take_number(L, "to_offset");
        window->min = (int64_t)fmin(fmax(take_number(L, "min"), -1), INT32_MAX);
        window->max = (int64_t)fmin(fmax(take_number(L, "max"), -1), INT32_MAX);
    }
    return 0;
}

bool csl_policy_windows(csl_policy *policy, double time, csl_windows *windows, cistern_error **error) {
    windows->count = 0;
    return take_steps(policy, time, &(steps){no_input, list_windows, take_windows, NULL, windows}, error);
}
