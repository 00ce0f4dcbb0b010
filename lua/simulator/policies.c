/* Gives each simulated process its own copy of the policy, and runs it as the live runner does. */
#include "base/text.h"
#include "simulator/world.h"

#include <math.h>
#include <string.h>

static double unix_time(const csl_world *world) {
    return world->scenario->start + cs_to_seconds(world->now - world->origin);
}

static void plan_poll(csl_process *process) {
    const csl_world *world = process->world;
    process->next_poll = process->next_run;
    if (process->schedule.polls)
        process->next_poll = cs_earlier(process->next_run, world->now + cs_from_seconds(CSL_POLL_INTERVAL));
    if (process->next_poll >= world->end || world->outcome->policy_errors >= CSL_MAX_POLICY_ERRORS)
        process->next_poll = CS_NEVER;
}

static void plan_run(csl_process *process) {
    double wait = csl_schedule_wait(&process->schedule, unix_time(process->world));
    process->next_run = cs_after(process->world->now, cs_from_seconds(fmax(wait, 0.001)));
    plan_poll(process);
}

bool csl_process_load_policy(csl_process *process, cistern_error **error) {
    const csl_world *world = process->world;
    const csl_scenario *scenario = world->scenario;
    size_t index = (size_t)(process - world->processes);
    csl_policy_setup setup = {.seed = scenario->seed * scenario->processes + index, .time = scenario->start};
    process->policy = csl_policy_load(scenario->script, setup, error);
    if (!process->policy)
        return false;
    cs_pool_stats(process->pool, &process->at_last_run.pool, world->now);
    process->fingerprint = 1; /* no rules, and nothing else */
    process->schedule.fixed = scenario->policy_interval;
    csl_schedule_restart(&process->schedule);
    plan_run(process);
    return true;
}

void csl_process_free_policy(csl_process *process) {
    csl_policy_free(process->policy);
    csl_lists_free(&process->at_last_run.lists);
}

static bool read_lists(const csl_process *process, csl_lists *into) {
    cs_pool *pool = process->pool;
    cs_time now = process->world->now;
    *into = (csl_lists){.client_count = cs_pool_clients(pool, NULL, 0),
                        .kind_count = cs_pool_kinds(pool, NULL, 0, now),
                        .key_count = cs_pool_keys(pool, NULL, 0, now)};
    bool ok = csl_lists_allocate(into);
    cs_pool_clients(pool, into->clients, into->client_count);
    cs_pool_kinds(pool, into->kinds, into->kind_count, now);
    cs_pool_keys(pool, into->keys, into->key_count, now);
    return ok;
}

/* Those in use over the interval, since some of the others have already changed size at this instant. */
static int64_t count_peers(const csl_process *process) {
    const csl_world *world = process->world;
    double busy = 0;
    for (size_t i = 0; i < world->scenario->processes; i++) {
        const csl_process *peer = &world->processes[i];
        const cistern_stats *then = &peer->at_last_run.pool;
        cistern_stats now;
        cs_pool_stats(peer->pool, &now, world->now);
        double span = now.at - then->at;
        if (peer != process)
            busy += span > 0.01 ? (now.busy_seconds - then->busy_seconds) / span : peer->was_busy;
    }
    return llround(busy);
}

/* A sum, since the order of a Lua table's keys means nothing. */
static void add_to_fingerprint(void *context, const char *client, const char *name, const char *value) {
    if (!client && (strcmp(name, "min") == 0 || strcmp(name, "max") == 0))
        return;
    const char *parts[] = {client, name, value};
    uint64_t hash = 0;
    for (size_t i = 0; i < CS_COUNT(parts); i++)
        hash = hash * 31 + (parts[i] ? cs_text_hash(parts[i], strlen(parts[i])) : 0);
    *(uint64_t *)context += hash * (hash >> 32 | 1);
}

/* Whether it sets more than sizes, and differs in that from the last decision that did. */
static bool changes_settings(csl_process *process, const csl_decision *decision) {
    uint64_t fingerprint = decision->sets_clients;
    cistern_options_each(decision->options, add_to_fingerprint, &fingerprint);
    if (fingerprint == 0 || fingerprint == process->fingerprint)
        return false;
    process->fingerprint = fingerprint;
    return true;
}

static bool run_script(csl_process *process, const csl_reading *now, cistern_error **error) {
    const csl_world *world = process->world;
    const csl_scenario *scenario = world->scenario;
    cistern_workers_settings workers = {.max = scenario->workers};
    csl_observation seen = {
        .time = unix_time(world),
        .before = &process->at_last_run,
        .after = now,
        .configured = world->configured,
        .workers = scenario->workers > 0 ? &workers : NULL,
        .params = scenario->params,
        .room = scenario->max_connections > 0 ? scenario->max_connections - world->sessions : CSL_UNKNOWN,
        .locks = csl_process_locks(process, &now->pool),
        .peers = process->schedule.wants_peers ? count_peers(process) : CSL_UNKNOWN,
        .failed = process->failed,
    };
    csl_decision decision;
    csl_output output;
    bool ran = csl_policy_run(process->policy, &seen, &decision, &output, error);
    csl_schedule_note_run(&process->schedule, &seen, ran ? &output : NULL);
    for (int i = 0; i < output.log_count; i++)
        csl_record_note(process, CSL_NOTE_LOG, output.log[i]);
    if (!decision.options)
        return ran;

    bool applied = cs_pool_decide(process->pool, decision.options, decision.reason, world->now, error);
    if ((applied && changes_settings(process, &decision)) || process->settings->min != now->pool.min ||
        process->settings->max != now->pool.max)
        csl_record_note(process, CSL_NOTE_DECISION, decision.reason);
    cistern_options_free(decision.options);
    return applied;
}

void csl_process_poll(csl_process *process) {
    csl_world *world = process->world;
    csl_reading *then = &process->at_last_run;
    csl_reading now = {.workers = {.max = world->scenario->workers, .limit = world->scenario->workers}};
    cs_pool_stats(process->pool, &now.pool, world->now);
    if (world->now < process->next_run && !csl_schedule_is_urgent(&then->pool, &now.pool)) {
        plan_poll(process);
        return;
    }
    world->out_of_memory |= !read_lists(process, &now.lists);
    cistern_error *error = NULL;
    process->failed = !run_script(process, &now, &error);
    if (process->failed) {
        world->outcome->policy_errors++;
        cs_pool_counters(process->pool)->policy_errors++;
        csl_record_note(process, CSL_NOTE_ERROR, cistern_error_message(error));
        cistern_error_free(error);
    }
    if (now.pool.at > then->pool.at)
        process->was_busy = (now.pool.busy_seconds - then->pool.busy_seconds) / (now.pool.at - then->pool.at);
    csl_lists_free(&then->lists);
    *then = now;
    plan_run(process);
}
