/* The simulator's event loop. It drives each process's pool as the engine does, with no I/O and no lock. */
#include "base/error.h"
#include "simulator/world.h"

#include <stdlib.h>

/* Pools open their `min` before the trace starts, as they would have in a running service. */
#define LEAD_IN (30 * CS_SECOND)

void csl_process_wake_by(csl_process *process, cs_time time) {
    if (time < process->due) {
        process->due = time;
        process->world->due = cs_earlier(process->world->due, time);
    }
}

static void begin_connect(csl_process *process, csl_connection *conn) {
    conn->ready_at = cs_after(process->world->now, process->world->scenario->connect_time);
    cs_list_push_back(&process->connecting, &conn->link);
    csl_process_wake_by(process, conn->ready_at);
}

static void end_connect(csl_process *process, csl_connection *conn) {
    csl_world *world = process->world;
    int64_t room = world->scenario->max_connections;
    bool refused = room > 0 && world->sessions >= room;
    if (!refused && ++world->sessions > world->outcome->peak_open)
        world->outcome->peak_open = world->sessions;
    cs_pool_connected(process->pool, &conn->slot, refused ? "sorry, too many clients already" : NULL,
                      world->now);
}

static void take_back(csl_world *world, const csl_connection *conn) {
    if (conn->holder)
        csl_database_revoke(&world->database, conn->holder, world->now);
}

void csl_process_run_effects(csl_process *process) {
    csl_world *world = process->world;
    cs_effect effect;
    while (cs_pool_next_effect(process->pool, &effect)) {
        switch (effect.kind) {
        case CS_EFFECT_ANSWER:
            csl_requests_answer(world, effect.waiter);
            break;
        case CS_EFFECT_CONNECT:
            begin_connect(process, CS_CONTAINER(effect.slot, csl_connection, slot));
            break;
        case CS_EFFECT_CHECK:
            cs_pool_restored(process->pool, effect.slot, true, world->now);
            break;
        case CS_EFFECT_CLOSE:
            world->sessions--;
            cs_pool_closed(process->pool, effect.slot, world->now);
            break;
        case CS_EFFECT_REVOKE:
            take_back(world, CS_CONTAINER(effect.slot, csl_connection, slot));
            break;
        }
    }
    csl_process_wake_by(process, cs_pool_next_tick(process->pool));
}

void csl_process_release(csl_process *process, cs_slot *slot) {
    csl_connection *conn = CS_CONTAINER(slot, csl_connection, slot);
    bool cancelled = conn->holder->cancelled;
    cistern_stats *counters = cs_pool_counters(process->pool);
    counters->queries++;
    if (cancelled) {
        counters->errors++;
        counters->query_timeouts += !conn->holder->revoked;
    }
    conn->holder = NULL;
    process->released_at = process->world->now;
    cs_pool_release(process->pool, slot, !cancelled, process->world->now);
    if (cancelled) /* a cancel travels on a connection of its own */
        begin_connect(process, conn);
    csl_process_run_effects(process);
}

static cs_time next_connect(const csl_process *process) {
    const cs_link *list = &process->connecting;
    return cs_list_empty(list) ? CS_NEVER : CS_CONTAINER(list->next, csl_connection, link)->ready_at;
}

static void run_process_timers(csl_process *process) {
    csl_world *world = process->world;
    while (next_connect(process) <= world->now) {
        csl_connection *conn = CS_CONTAINER(cs_list_pop_front(&process->connecting), csl_connection, link);
        if (conn->slot.state == CS_SLOT_CLEANING)
            cs_pool_restored(process->pool, &conn->slot, true, world->now);
        else
            end_connect(process, conn);
        csl_process_run_effects(process);
    }
    csl_requests_time_out(process);
    if (process->next_poll <= world->now) {
        csl_process_poll(process);
        csl_process_run_effects(process);
    }
    if (cs_pool_next_tick(process->pool) <= world->now) {
        cs_pool_tick(process->pool, world->now);
        csl_process_run_effects(process);
    }
    process->due = cs_earlier(cs_earlier(next_connect(process), csl_requests_next_timeout(process)),
                              cs_earlier(process->next_poll, cs_pool_next_tick(process->pool)));
}

static void run_timers(csl_world *world) {
    if (world->period_end <= world->now)
        csl_record_period(world);
    if (world->next_renewal <= world->now)
        csl_budget_renew(world);
    cs_time due = cs_earlier(world->period_end, world->next_renewal);
    for (size_t i = 0; i < world->scenario->processes; i++) {
        csl_process *process = &world->processes[i];
        if (process->due <= world->now)
            run_process_timers(process);
        due = cs_earlier(due, process->due);
    }
    world->due = due > world->now ? due : world->now + 1;
}

static bool is_over(const csl_world *world) {
    return world->period == world->scenario->period_count && world->traffic.next->at == CS_NEVER &&
           world->waiting == 0 && world->next_retry == CS_NEVER;
}

/* Runs arrivals, retries and the database's events until a timer is due. */
static void run_requests(csl_world *world) {
    for (;;) {
        cs_time event = csl_database_next_event(&world->database);
        cs_time next = cs_earlier(cs_earlier(world->traffic.next->at, world->next_retry), event);
        if (next >= world->due)
            return;
        world->now = next > world->now ? next : world->now;
        if (next == event)
            csl_requests_proceed(world);
        else if (next == world->next_retry)
            csl_requests_retry(world);
        else
            csl_requests_arrive(world);
    }
}

static void replay(csl_world *world, csl_progress *progress) {
    while (!world->out_of_memory && !atomic_load(&progress->stop)) {
        run_requests(world);
        if (is_over(world) || world->due >= CS_NEVER)
            return;
        world->now = world->due > world->now ? world->due : world->now;
        atomic_store(&progress->reached, world->now - world->origin);
        run_timers(world);
    }
}

static bool open_pools(csl_world *world, cistern_error **error) {
    const csl_scenario *scenario = world->scenario;
    for (size_t i = 0; i < scenario->processes; i++) {
        csl_process *process = &world->processes[i];
        process->world = world;
        process->next_poll = CS_NEVER;
        cs_list_init(&process->connecting);
        process->pool =
            cs_pool_new(scenario->options, sizeof(csl_connection), NULL, scenario->seed + i, 0, error);
        if (!process->pool)
            return false;
        process->settings = cs_pool_settings(process->pool);
        if ((size_t)process->settings->limit > scenario->hold_count / scenario->processes)
            return cs_fail(error, CISTERN_INVALID, "the model does not reach the pools' limit");
        cs_pool_tick(process->pool, 0);
        csl_process_run_effects(process);
    }
    world->outcome->configured_max = world->processes->settings->max;
    world->next_renewal = world->processes->settings->budget_name ? 0 : CS_NEVER;
    for (; world->due < world->origin; run_timers(world))
        world->now = world->due;
    world->now = world->due = world->origin;
    world->configured = cs_pool_configured(world->processes->pool);
    return (world->configured && csl_record_start(world)) || cs_fail_memory(error);
}

static bool load_policies(csl_world *world, cistern_error **error) {
    for (size_t i = 0; world->scenario->script && i < world->scenario->processes; i++) {
        if (!csl_process_load_policy(&world->processes[i], error))
            return false;
        csl_process_wake_by(&world->processes[i], world->processes[i].next_poll);
    }
    return true;
}

static void free_world(csl_world *world) {
    for (size_t i = 0; world->processes && i < world->scenario->processes && world->processes[i].pool; i++) {
        csl_process *process = &world->processes[i];
        csl_process_free_policy(process);
        cs_pool_free(process->pool);
    }
    csl_requests_free(world);
    cistern_options_free(world->configured);
    csl_database_free(&world->database);
    csl_traffic_free(&world->traffic);
    free(world->blocked_by);
    free(world->kinds_at_period_start);
    free(world->processes);
    free(world->members);
    free(world);
}

static bool fail_for_room(const csl_world *world, cistern_error **error) {
    if (world->pausing <= CSL_MOST_PAUSING)
        return cs_fail_memory(error);
    return cs_fail(
        error, CISTERN_INVALID,
        "more than %d callers pause before a retry at once; lower the traffic, or the count or the "
        "backoff of `retry`",
        CSL_MOST_PAUSING);
}

bool csl_simulate(const csl_scenario *scenario, csl_outcome *outcome, csl_progress *progress,
                  cistern_error **error) {
    csl_world *world = calloc(1, sizeof *world);
    if (!world)
        return cs_fail_memory(error);
    world->scenario = scenario;
    world->outcome = outcome;
    world->origin = LEAD_IN;
    world->end = LEAD_IN + scenario->duration;
    world->period_end = CS_NEVER;
    world->processes = calloc(scenario->processes, sizeof(csl_process));
    world->members = calloc(scenario->processes, sizeof(cs_budget_member));
    world->blocked_by = calloc(scenario->incident_count + 1, sizeof(int64_t));
    outcome->kinds = calloc(scenario->name_count, sizeof(csl_kind_outcome));
    csl_requests_init(world);

    bool ok = false;
    if (!world->processes || !world->members || !world->blocked_by || !outcome->kinds ||
        !csl_traffic_start(&world->traffic, scenario, world->origin) ||
        !csl_database_init(&world->database, scenario, world->origin)) {
        cs_fail_memory(error);
    } else if (open_pools(world, error) && load_policies(world, error)) {
        replay(world, progress);
        outcome->totals = csl_record_totals(world);
        csl_requests_drain(world);
        ok = !world->out_of_memory || fail_for_room(world, error);
    }
    free_world(world);
    return ok;
}
