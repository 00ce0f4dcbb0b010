/* The simulator's event loop. It drives each process's pool as the engine does, with no I/O and no lock. */
#include "base/error.h"
#include "simulator/world.h"

#include <stdlib.h>

/* Pools open their `min` before the trace starts, as they would have in a running service. */
#define LEAD_IN (30 * CS_SECOND)
#define TIMER_GRAIN CS_MILLISECOND

typedef struct {
    cs_waiter waiter;
    cs_link link;
    double work;
} request;

typedef struct {
    cs_slot slot;
    csl_process *process;
    cs_link link; /* while it connects */
    cs_time ready_at;
    csl_running running; /* while it is lent */
} connection;

static void wake_by(csl_process *process, cs_time time) {
    if (time < process->due) {
        process->due = time;
        process->world->due = cs_earlier(process->world->due, time);
    }
}

static void take_answer(csl_world *world, request *caller) {
    cs_waiter *waiter = &caller->waiter;
    csl_outcome *outcome = world->outcome;
    if (waiter->slot) {
        outcome->served++;
        if (world->now - waiter->arrived > outcome->longest_wait)
            outcome->longest_wait = world->now - waiter->arrived;
        csl_database_start(&world->database, &CS_CONTAINER(waiter->slot, connection, slot)->running,
                           caller->work, world->now);
    } else {
        cistern_code code = cistern_error_code(waiter->error);
        if (code == CISTERN_TIMEOUT || code == CISTERN_UNAVAILABLE)
            outcome->timeouts++;
        else
            outcome->rejected++;
        cistern_error_free(waiter->error);
    }
    cs_list_push_front(&world->spare, &caller->link);
}

static void begin_connect(csl_process *process, connection *conn) {
    conn->process = process;
    conn->ready_at = cs_after(process->world->now, process->world->scenario->connect_time);
    cs_list_push_back(&process->connecting, &conn->link);
    wake_by(process, conn->ready_at);
}

static void end_connect(csl_process *process, connection *conn) {
    csl_world *world = process->world;
    int64_t room = world->scenario->max_connections;
    bool refused = room > 0 && world->sessions >= room;
    if (!refused && ++world->sessions > world->outcome->peak_open)
        world->outcome->peak_open = world->sessions;
    cs_list_remove(&conn->link);
    cs_pool_connected(process->pool, &conn->slot, refused ? "sorry, too many clients already" : NULL,
                      world->now);
}

void csl_process_run_effects(csl_process *process) {
    csl_world *world = process->world;
    cs_effect effect;
    while (cs_pool_next_effect(process->pool, &effect)) {
        switch (effect.kind) {
        case CS_EFFECT_ANSWER: {
            request *caller = CS_CONTAINER(effect.waiter, request, waiter);
            cs_list_remove(&caller->link);
            take_answer(world, caller);
            break;
        }
        case CS_EFFECT_CONNECT:
            begin_connect(process, CS_CONTAINER(effect.slot, connection, slot));
            break;
        case CS_EFFECT_CHECK:
            cs_pool_restored(process->pool, effect.slot, true, world->now);
            break;
        case CS_EFFECT_CLOSE:
            world->sessions--;
            cs_pool_closed(process->pool, effect.slot, world->now);
            break;
        case CS_EFFECT_REVOKE: /* a modelled request always ends by itself */
            break;
        }
    }
    wake_by(process, cs_pool_next_tick(process->pool));
}

/* Rounded up, so that a flood of timeouts is handled in batches. */
static cs_time timer_for(const cs_link *link) {
    return (CS_CONTAINER(link, request, link)->waiter.deadline / TIMER_GRAIN + 1) * TIMER_GRAIN;
}

static void enqueue(csl_process *process, request *caller) {
    cs_link *before = process->waiting.prev;
    while (before != &process->waiting &&
           CS_CONTAINER(before, request, link)->waiter.deadline > caller->waiter.deadline)
        before = before->prev; /* the policy has shortened acquire_timeout */
    cs_list_push_front(before, &caller->link);
    if (caller->waiter.deadline < process->due)
        wake_by(process, timer_for(&caller->link));
}

static void arrive(csl_world *world) {
    csl_process *process = &world->processes[world->traffic.process];
    cs_link *spare = cs_list_pop_front(&world->spare);
    request *caller = spare ? CS_CONTAINER(spare, request, link) : calloc(1, sizeof *caller);
    if (!caller) {
        world->out_of_memory = true;
        world->due = world->now;
        return;
    }
    caller->work = world->traffic.work;
    caller->waiter.client = world->scenario->client;
    caller->waiter.deadline = CS_NEVER;
    world->outcome->requests++;
    csl_traffic_advance(&world->traffic);
    if (cs_pool_acquire(process->pool, &caller->waiter, world->now))
        take_answer(world, caller);
    else
        enqueue(process, caller);
    csl_process_run_effects(process);
}

static void depart(csl_world *world) {
    connection *conn = CS_CONTAINER(csl_database_finish(&world->database), connection, running);
    csl_process *process = conn->process;
    cs_pool_counters(process->pool)->queries++;
    cs_pool_release(process->pool, &conn->slot, true, world->now);
    csl_process_run_effects(process);
}

static cs_time next_connect(const csl_process *process) {
    const cs_link *list = &process->connecting;
    return cs_list_empty(list) ? CS_NEVER : CS_CONTAINER(list->next, connection, link)->ready_at;
}

static cs_time next_timeout(const csl_process *process) {
    return cs_list_empty(&process->waiting) ? CS_NEVER : timer_for(process->waiting.next);
}

static void run_process_timers(csl_process *process) {
    csl_world *world = process->world;
    while (next_connect(process) <= world->now) {
        end_connect(process, CS_CONTAINER(process->connecting.next, connection, link));
        csl_process_run_effects(process);
    }
    while (next_timeout(process) <= world->now) {
        request *caller = CS_CONTAINER(cs_list_pop_front(&process->waiting), request, link);
        cs_pool_withdraw(process->pool, &caller->waiter, true, world->now);
        take_answer(world, caller);
        csl_process_run_effects(process);
    }
    if (process->next_poll <= world->now) {
        csl_process_poll(process);
        csl_process_run_effects(process);
    }
    if (cs_pool_next_tick(process->pool) <= world->now) {
        cs_pool_tick(process->pool, world->now);
        csl_process_run_effects(process);
    }
    process->due = cs_earlier(cs_earlier(next_connect(process), next_timeout(process)),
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
    const csl_outcome *outcome = world->outcome;
    return world->period == world->scenario->period_count && world->traffic.at == CS_NEVER &&
           outcome->served + outcome->timeouts + outcome->rejected == outcome->requests;
}

static void replay(csl_world *world, csl_progress *progress) {
    while (!world->out_of_memory && !atomic_load(&progress->stop)) {
        for (cs_time next; (next = cs_earlier(world->traffic.at, world->database.next_end)) < world->due;) {
            world->now = next > world->now ? next : world->now;
            if (next == world->database.next_end)
                depart(world);
            else
                arrive(world);
        }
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
        *process = (csl_process){.world = world, .next_poll = CS_NEVER};
        cs_list_init(&process->waiting);
        cs_list_init(&process->connecting);
        process->pool =
            cs_pool_new(scenario->options, sizeof(connection), NULL, scenario->seed + i, 0, error);
        if (!process->pool)
            return false;
        process->settings = cs_pool_settings(process->pool);
        if ((size_t)process->settings->limit > scenario->hold_count / scenario->processes)
            return cs_fail(error, CISTERN_INVALID, "the model does not reach the pools' limit");
        cs_pool_tick(process->pool, 0);
        csl_process_run_effects(process);
    }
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
        wake_by(&world->processes[i], world->processes[i].next_poll);
    }
    return true;
}

static void free_requests(cs_link *list) {
    CS_EACH(link, list) {
        free(CS_CONTAINER(link, request, link));
    }
}

static void free_world(csl_world *world) {
    for (size_t i = 0; world->processes && i < world->scenario->processes && world->processes[i].pool; i++) {
        csl_process *process = &world->processes[i];
        csl_policy_free(process->policy);
        cs_pool_free(process->pool);
        free_requests(&process->waiting);
    }
    free_requests(&world->spare);
    cistern_options_free(world->configured);
    free(world->database.speeds);
    free(world->processes);
    free(world->members);
    free(world);
}

bool csl_simulate(const csl_scenario *scenario, csl_outcome *outcome, csl_progress *progress,
                  cistern_error **error) {
    csl_world *world = calloc(1, sizeof *world);
    if (!world)
        return cs_fail_memory(error);
    world->scenario = scenario;
    world->outcome = outcome;
    world->origin = LEAD_IN;
    world->end = LEAD_IN + scenario->spans[scenario->span_count - 1].end;
    world->period_end = CS_NEVER;
    world->processes = calloc(scenario->processes, sizeof(csl_process));
    world->members = calloc(scenario->processes, sizeof(cs_budget_member));
    cs_list_init(&world->spare);
    csl_traffic_start(&world->traffic, scenario, world->origin);

    bool ok = false;
    if (!world->processes || !world->members || !csl_database_init(&world->database, scenario)) {
        cs_fail_memory(error);
    } else if (open_pools(world, error) && load_policies(world, error)) {
        replay(world, progress);
        outcome->totals = csl_record_totals(world);
        ok = !world->out_of_memory || cs_fail_memory(error);
    }
    free_world(world);
    return ok;
}
