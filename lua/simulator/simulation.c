/* simulator.simulate: runs a scenario on a thread of its own, and hands back the outcome. */
#include "base/error.h"
#include "common/failure.h"
#include "common/fields.h"
#include "common/objects.h"
#include "simulator/module.h"
#include "simulator/scenario.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>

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
    csl_scenario_free(&run->scenario);
    free(run->outcome.kinds);
    free(run->outcome.kind_periods);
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
    if (!csl_read_scenario(L, &run->scenario, &error))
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

static double quantile(const csl_durations *durations, double share) {
    return fmin(cistern_histogram_quantile(&durations->histogram, share), cs_to_seconds(durations->longest));
}

static void set_counts(lua_State *L, const csl_kind_outcome *kind) {
    uint64_t refused = kind->timeouts + kind->rejected;
    csl_set_integer(L, "requests", (int64_t)kind->requests);
    csl_set_integer(L, "attempts", (int64_t)kind->attempts);
    csl_set_integer(L, "served", (int64_t)(kind->requests - refused - kind->query_timeouts));
    csl_set_integer(L, "refused", (int64_t)refused);
    csl_set_integer(L, "timeouts", (int64_t)kind->timeouts);
    csl_set_integer(L, "rejected", (int64_t)kind->rejected);
    csl_set_integer(L, "query_timeouts", (int64_t)kind->query_timeouts);
}

static void set_times(lua_State *L, const csl_kind_outcome *kind) {
    const csl_durations *wait = &kind->wait;
    const cistern_histogram *all = &wait->histogram;
    csl_set_number(L, "wait_mean", all->count ? all->sum / (double)all->count : 0);
    csl_set_number(L, "wait_p50", quantile(wait, 0.5));
    csl_set_number(L, "wait_p99", quantile(wait, 0.99));
    csl_set_number(L, "wait_max", cs_to_seconds(wait->longest));
    csl_set_number(L, "latency_p50", quantile(&kind->latency, 0.5));
    csl_set_number(L, "latency_p99", quantile(&kind->latency, 0.99));
}

static void push_kind(lua_State *L, const csl_kind_outcome *kind) {
    lua_createtable(L, 0, 16);
    set_counts(L, kind);
    set_times(L, kind);
    csl_set_number(L, "failure_p50", quantile(&kind->failure, 0.5));
    csl_set_number(L, "failure_p99", quantile(&kind->failure, 0.99));
    csl_set_number(L, "lock_seconds", kind->lock_seconds);
    csl_set_number(L, "busy_seconds", kind->busy_seconds);
}

/* A list for each figure, since a table for each period of each kind would take ten times the memory. */
static void set_kind_periods(lua_State *L, const csl_kind_period *periods, int count) {
    lua_createtable(L, 0, 3);
    for (int figure = 0; figure < 3; figure++)
        lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushnumber(L, periods[i].arrivals);
        lua_rawseti(L, -4, i + 1);
        lua_pushnumber(L, periods[i].refused);
        lua_rawseti(L, -3, i + 1);
        lua_pushnumber(L, periods[i].wait_p99);
        lua_rawseti(L, -2, i + 1);
    }
    lua_setfield(L, -4, "wait_p99");
    lua_setfield(L, -3, "refused");
    lua_setfield(L, -2, "arrivals");
    lua_setfield(L, -2, "by_period");
}

/* Sets `kinds`, and the same figures for all of them together. */
static void set_kinds(lua_State *L, const csl_outcome *outcome, const csl_scenario *scenario) {
    csl_kind_outcome all = {0};
    lua_createtable(L, 0, (int)scenario->name_count);
    for (size_t i = 0; i < scenario->name_count; i++) {
        push_kind(L, &outcome->kinds[i]);
        set_kind_periods(L, &outcome->kind_periods[i * scenario->period_count], (int)scenario->period_count);
        lua_setfield(L, -2, scenario->names[i]);
        csl_add_outcome(&all, &outcome->kinds[i]);
    }
    lua_setfield(L, -2, "kinds");
    set_counts(L, &all);
    set_times(L, &all);
}

static void push_outcome(lua_State *L, const csl_outcome *outcome, const csl_scenario *scenario) {
    lua_newtable(L);
    set_kinds(L, outcome, scenario);
    csl_set_integer(L, "opened", (int64_t)outcome->totals.opened);
    csl_set_integer(L, "connect_errors", (int64_t)outcome->totals.connect_errors);
    csl_set_integer(L, "resizes", (int64_t)outcome->totals.resizes);
    csl_set_integer(L, "policy_errors", (int64_t)outcome->policy_errors);
    csl_set_integer(L, "configured_max", outcome->configured_max);
    csl_set_integer(L, "peak_connections", outcome->peak_open);
    csl_set_number(L, "connection_seconds", outcome->connection_seconds);

    lua_createtable(L, (int)scenario->period_count, 0);
    for (size_t i = 0; i < scenario->period_count; i++) {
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
    push_outcome(L, &run->outcome, &run->scenario);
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
