/* simulator.simulate: reads a scenario from Lua, runs it on a thread of its own, and hands back the outcome.
 */
#include "base/error.h"
#include "common/failure.h"
#include "common/fields.h"
#include "common/objects.h"
#include "simulator/module.h"
#include "simulator/simulate.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#define TYPE "cistern.simulation"

/* The handle and the thread each own a reference, so a script that never returns holds nobody up. */
typedef struct {
    atomic_int references;
    csl_scenario scenario;
    csl_progress progress;
    sem_t done; /* once it is posted, the rest can be read */
    csl_outcome outcome;
    cistern_error *error;
} simulation;

static void unref(simulation *run) {
    if (atomic_fetch_sub(&run->references, 1) != 1)
        return;
    free(run->scenario.spans);
    free(run->scenario.holds);
    free(run->scenario.client);
    free(run->scenario.params);
    cistern_options_free(run->scenario.options);
    csl_script_unref(run->scenario.script);
    free(run->outcome.periods);
    free(run->outcome.notes);
    cistern_error_free(run->error);
    sem_destroy(&run->done);
    free(run);
}

static void *work(void *argument) {
    simulation *run = argument;
    csl_simulate(&run->scenario, &run->outcome, &run->progress, &run->error);
    sem_post(&run->done);
    unref(run);
    return NULL;
}

/* ---- The scenario: the table at index 1 ---- */

static void *need(lua_State *L, void *memory) {
    if (!memory)
        luaL_error(L, "not enough memory");
    return memory;
}

static double pop_number(lua_State *L, const char *name, double low, double high) {
    double value = lua_tonumber(L, -1);
    if (!(value >= low && value <= high))
        luaL_error(L, "the scenario's %s is out of range", name);
    lua_pop(L, 1);
    return value;
}

static double number_field(lua_State *L, const char *name, double low, double high) {
    lua_getfield(L, 1, name);
    return pop_number(L, name, low, high);
}

static char *text_field(lua_State *L, const char *name) {
    lua_getfield(L, 1, name);
    char *copy = lua_isstring(L, -1) ? need(L, strdup(lua_tostring(L, -1))) : NULL;
    lua_pop(L, 1);
    return copy;
}

static size_t push_list(lua_State *L, const char *name) {
    lua_getfield(L, 1, name);
    luaL_argcheck(L, lua_istable(L, -1) && lua_rawlen(L, -1) > 0, 1, name);
    return lua_rawlen(L, -1);
}

static void read_spans(lua_State *L, csl_scenario *scenario) {
    scenario->span_count = push_list(L, "ends");
    push_list(L, "counts");
    scenario->spans = need(L, calloc(scenario->span_count, sizeof(csl_span)));
    double end = 0;
    for (size_t i = 0; i < scenario->span_count; i++) {
        lua_rawgeti(L, -2, (int)i + 1);
        end = pop_number(L, "ends", fmax(end, 1e-3), 1e9);
        lua_rawgeti(L, -1, (int)i + 1);
        scenario->spans[i] = (csl_span){cs_from_seconds(end), (uint64_t)pop_number(L, "counts", 0, 1e15)};
    }
    lua_pop(L, 2);
}

static void read_holds(lua_State *L, csl_scenario *scenario) {
    scenario->hold_count = push_list(L, "holds");
    scenario->holds = need(L, calloc(scenario->hold_count, sizeof(double)));
    for (size_t i = 0; i < scenario->hold_count; i++) {
        lua_rawgeti(L, -1, (int)i + 1);
        scenario->holds[i] = pop_number(L, "holds", 1e-9, 1e30);
    }
    lua_pop(L, 1);
}

static bool read_options(lua_State *L, csl_scenario *scenario, cistern_error **error) {
    scenario->options = need(L, cistern_options_new());
    lua_getfield(L, 1, "options");
    luaL_argcheck(L, lua_istable(L, -1), 1, "options");
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        luaL_argcheck(L, lua_type(L, -2) == LUA_TSTRING && lua_isstring(L, -1), 1, "options");
        if (!cistern_options_set(scenario->options, lua_tostring(L, -2), lua_tostring(L, -1), error))
            return false;
    }
    lua_pop(L, 1);
    return true;
}

static bool read_scenario(lua_State *L, csl_scenario *scenario, cistern_error **error) {
    scenario->start = number_field(L, "start", -1e12, 1e12);
    scenario->seed = (uint64_t)number_field(L, "seed", 0, 1e15);
    scenario->variation = number_field(L, "variation", 0, 100);
    scenario->connect_time = cs_from_seconds(number_field(L, "connect_time", 0, 1e9));
    scenario->max_connections = (int64_t)number_field(L, "max_connections", 0, 1e9);
    scenario->processes = (size_t)number_field(L, "processes", 1, 1e6);
    scenario->policy_interval = number_field(L, "policy_interval", 0, 1e9);
    scenario->period_count = (size_t)number_field(L, "periods", 1, 1e5);
    scenario->workers = (int)number_field(L, "workers", 0, 1e6);
    scenario->client = text_field(L, "client");
    scenario->params = text_field(L, "params");
    read_spans(L, scenario);
    read_holds(L, scenario);
    if (!read_options(L, scenario, error))
        return false;
    lua_getfield(L, 1, "policy");
    return !lua_isstring(L, -1) || (scenario->script = csl_script_read(lua_tostring(L, -1), error));
}

static int simulate(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    simulation **handle = csl_new_object(L, sizeof(simulation *), TYPE);
    int top = lua_gettop(L);
    simulation *run = *handle = calloc(1, sizeof *run);
    if (!run)
        return csl_push_failure(L, cs_error_memory());
    atomic_init(&run->references, 1);
    sem_init(&run->done, 0, 0);

    cistern_error *error = NULL;
    if (!read_scenario(L, &run->scenario, &error))
        return csl_push_failure(L, error);
    atomic_fetch_add(&run->references, 1);
    pthread_t thread;
    if (!cistern_start_thread(&thread, "simulate", CSL_STACK_SIZE, work, run, &error)) {
        atomic_fetch_sub(&run->references, 1);
        return csl_push_failure(L, error);
    }
    pthread_detach(thread);
    lua_settop(L, top);
    return 1;
}

/* ---- The outcome ---- */

static void push_period(lua_State *L, const csl_period *period) {
    lua_createtable(L, 0, 7);
    csl_set_number(L, "arrivals", period->arrivals);
    csl_set_number(L, "refused", period->refused);
    csl_set_number(L, "open", period->open);
    csl_set_number(L, "busy", period->busy);
    csl_set_number(L, "max", period->max);
    csl_set_number(L, "wait_p50", period->wait_p50);
    csl_set_number(L, "wait_p99", period->wait_p99);
}

static void push_note(lua_State *L, const csl_note *note) {
    static const char *const kinds[] = {
        [CSL_NOTE_DECISION] = "decision", [CSL_NOTE_LOG] = "log", [CSL_NOTE_ERROR] = "error"};
    lua_createtable(L, 0, 5);
    csl_set_number(L, "at", note->at);
    csl_set_integer(L, "min", note->min);
    csl_set_integer(L, "max", note->max);
    csl_set_string(L, "kind", kinds[note->kind]);
    csl_set_string(L, "text", note->text);
}

static void push_outcome(lua_State *L, const csl_outcome *outcome, size_t period_count) {
    const cistern_histogram *wait = &outcome->totals.wait;
    double longest = cs_to_seconds(outcome->longest_wait);
    lua_newtable(L);
    csl_set_integer(L, "requests", (int64_t)outcome->requests);
    csl_set_integer(L, "served", (int64_t)outcome->served);
    csl_set_integer(L, "timeouts", (int64_t)outcome->timeouts);
    csl_set_integer(L, "rejected", (int64_t)outcome->rejected);
    csl_set_integer(L, "opened", (int64_t)outcome->totals.opened);
    csl_set_integer(L, "connect_errors", (int64_t)outcome->totals.connect_errors);
    csl_set_integer(L, "resizes", (int64_t)outcome->totals.resizes);
    csl_set_integer(L, "policy_errors", (int64_t)outcome->policy_errors);
    csl_set_integer(L, "peak_connections", outcome->peak_open);
    csl_set_number(L, "connection_seconds", outcome->connection_seconds);
    csl_set_number(L, "wait_mean", wait->count ? wait->sum / (double)wait->count : 0);
    csl_set_number(L, "wait_p50", fmin(cistern_histogram_quantile(wait, 0.5), longest));
    csl_set_number(L, "wait_p99", fmin(cistern_histogram_quantile(wait, 0.99), longest));
    csl_set_number(L, "wait_max", longest);

    lua_createtable(L, (int)period_count, 0);
    for (size_t i = 0; i < period_count; i++) {
        push_period(L, &outcome->periods[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "periods");
    lua_createtable(L, (int)outcome->note_count, 0);
    for (size_t i = 0; i < outcome->note_count; i++) {
        push_note(L, &outcome->notes[i]);
        lua_rawseti(L, -2, (int)i + 1);
    }
    lua_setfield(L, -2, "notes");
}

static simulation *check_simulation(lua_State *L) {
    simulation *run = *(simulation **)luaL_checkudata(L, 1, TYPE);
    luaL_argcheck(L, run != NULL, 1, "the simulation is closed");
    return run;
}

static int simulation_wait(lua_State *L) {
    simulation *run = check_simulation(L);
    struct timespec until = cs_to_timespec(cs_after(cs_now(), cs_from_seconds(luaL_checknumber(L, 2))));
    if (sem_clockwait(&run->done, CLOCK_MONOTONIC, &until) != 0) {
        lua_pushboolean(L, false);
        return 1;
    }
    sem_post(&run->done);
    if (run->error)
        return csl_push_failure(L, cs_error_copy(run->error));
    push_outcome(L, &run->outcome, run->scenario.period_count);
    return 1;
}

static int simulation_reached(lua_State *L) {
    lua_pushnumber(L, cs_to_seconds(atomic_load(&check_simulation(L)->progress.reached)));
    return 1;
}

static int simulation_close(lua_State *L) {
    simulation **handle = luaL_checkudata(L, 1, TYPE);
    if (*handle) {
        atomic_store(&(*handle)->progress.stop, true);
        unref(*handle);
        *handle = NULL;
    }
    return 0;
}

void csl_open_simulate(lua_State *L) {
    static const luaL_Reg methods[] = {
        {"wait", simulation_wait},
        {"reached", simulation_reached},
        {"close", simulation_close},
        {NULL, NULL},
    };
    csl_define_type(L, TYPE, methods, simulation_close);
    lua_pushcfunction(L, simulate);
    lua_setfield(L, -2, "simulate");
}
