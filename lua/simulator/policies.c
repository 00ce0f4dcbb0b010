/* Gives each simulated process its own copy of the policy, and calls it on the live runner's schedule. */
#include "simulator/world.h"

#include <math.h>
#include <string.h>

static void note_log(void *context, const char *message) {
    csl_record_note(context, CSL_NOTE_LOG, message);
}

static void schedule(csl_process *process, cs_time interval) {
    const csl_world *world = process->world;
    if (interval > 0)
        process->next_run = cs_after(world->now, interval);
    process->next_glance = process->next_run;
    if (world->scenario->policy_interval == 0)
        process->next_glance = cs_earlier(process->next_run, world->now + cs_from_seconds(CSL_POLICY_GLANCE));
    if (process->next_glance >= world->end || world->outcome->policy_errors >= CSL_MAX_POLICY_ERRORS)
        process->next_glance = CS_NEVER;
}

static double unix_time(const csl_world *world) {
    return world->scenario->start + cs_to_seconds(world->now - world->origin);
}

/* Runs keep to the wall clock, so that processes sample together. */
static cs_time interval_of(const csl_process *process) {
    double fixed = cs_to_seconds(process->world->scenario->policy_interval), time = unix_time(process->world);
    double wait =
        fixed > 0 ? (floor(time / fixed + 0.5) + 1) * fixed - time : csl_policy_interval(process->policy);
    return cs_from_seconds(fmax(wait, 0.001));
}

bool csl_process_load_policy(csl_process *process, cistern_error **error) {
    const csl_world *world = process->world;
    const csl_scenario *scenario = world->scenario;
    size_t index = (size_t)(process - world->processes);
    csl_policy_setup setup = {
        .seed = scenario->seed * scenario->processes + index,
        .time = scenario->start,
        .log = note_log,
        .context = process,
    };
    process->policy = csl_policy_load(&scenario->script, &setup, error);
    if (!process->policy)
        return false;
    process->at_last_run.size = sizeof process->at_last_run;
    cs_pool_stats(process->pool, &process->at_last_run, world->now);
    schedule(process, interval_of(process));
    return true;
}

/* Those in use over the interval, since some of the others have already changed size at this instant. */
static int64_t count_peers(const csl_process *process) {
    const csl_world *world = process->world;
    double busy = 0;
    for (size_t i = 0; csl_policy_wants_peers(process->policy) && i < world->scenario->processes; i++) {
        const csl_process *peer = &world->processes[i];
        cistern_stats now;
        cs_pool_stats(peer->pool, &now, world->now);
        double span = now.at - peer->at_last_run.at;
        if (peer != process)
            busy += span > 0.01 ? (now.busy_seconds - peer->at_last_run.busy_seconds) / span : peer->was_busy;
    }
    return llround(busy);
}

static bool decide(csl_process *process, const cistern_stats *stats, cistern_error **error) {
    const csl_world *world = process->world;
    const csl_scenario *scenario = world->scenario;
    cistern_client_info earlier[CSL_CLIENTS];
    size_t earlier_count = process->client_count;
    memcpy(earlier, process->clients, earlier_count * sizeof *earlier);
    process->clients[0].size = sizeof *process->clients;
    size_t count = cs_pool_clients(process->pool, process->clients, CSL_CLIENTS);
    process->client_count = count < CSL_CLIENTS ? count : CSL_CLIENTS;
    csl_observation observation = {
        .time = unix_time(world),
        .before = &process->at_last_run,
        .after = stats,
        .configured = world->configured,
        .params = scenario->params,
        .clients = process->clients,
        .client_count = process->client_count,
        .earlier_clients = earlier,
        .earlier_client_count = earlier_count,
        .server = {scenario->max_connections > 0, scenario->max_connections, world->sessions,
                   csl_policy_wants_peers(process->policy), count_peers(process)},
    };
    cistern_workers_stats idle;
    if (scenario->workers > 0) {
        idle = (cistern_workers_stats){.max = scenario->workers, .limit = scenario->workers};
        observation.workers = (csl_workers_view){&idle, &idle, 0, scenario->workers};
    }
    csl_decision decision;
    if (!csl_policy_run(process->policy, &observation, &decision, error))
        return false;
    if (!decision.options)
        return true;

    bool applied = cs_pool_decide(process->pool, decision.options, decision.reason, world->now, error);
    cistern_options_free(decision.options);
    const cs_settings *settings = process->settings;
    if (settings->min != stats->min || settings->max != stats->max)
        csl_record_note(process, CSL_NOTE_DECISION, decision.reason);
    return applied;
}

void csl_process_glance(csl_process *process) {
    csl_world *world = process->world;
    cistern_stats stats;
    stats.size = sizeof stats;
    cs_pool_stats(process->pool, &stats, world->now);
    if (world->now < process->next_run && !csl_policy_is_urgent(&process->at_last_run, &stats)) {
        schedule(process, 0);
        return;
    }
    cistern_error *error = NULL;
    if (!decide(process, &stats, &error)) {
        world->outcome->policy_errors++;
        cs_pool_counters(process->pool)->policy_errors++;
        csl_record_note(process, CSL_NOTE_ERROR, cistern_error_message(error));
        cistern_error_free(error);
    }
    if (stats.at > process->at_last_run.at)
        process->was_busy =
            (stats.busy_seconds - process->at_last_run.busy_seconds) / (stats.at - process->at_last_run.at);
    process->at_last_run = stats;
    schedule(process, interval_of(process));
}
