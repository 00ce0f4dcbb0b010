/* A runner's thread: follows its settings, and on the schedule samples the pool and runs the script. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/error.h"
#include "base/text.h"
#include "base/thread.h"
#include "sandbox/params.h"
#include "sandbox/runner/state.h"

#define WINDOWS_EVERY 30.0
#define IDLE_INTERVAL 1.0 /* for the `sample` event, while there is no script */
#define SHORTEST_SAMPLE 0.05

static void run_soon(csl_thread *thread) {
    thread->next_run = fmin(thread->next_run, thread->before.pool.at + SHORTEST_SAMPLE);
}

static double wait_from(csl_thread *thread, double time) {
    return thread->policy || thread->schedule.fixed > 0 ? csl_schedule_wait(&thread->schedule, time)
                                                        : IDLE_INTERVAL;
}

static void replace_policy(csl_thread *thread, csl_policy *policy) {
    csl_policy_free(thread->policy);
    thread->policy = policy;
    thread->is_fresh = true;
    thread->fingerprint = thread->file.acted_on = 0;
    thread->file.problem[0] = thread->window[0] = '\0';
    memset(&thread->shown, 0, sizeof thread->shown);
    csl_schedule_restart(&thread->schedule);
}

/* ---- Runs ---- */

static void read_workers(const csl_thread *thread, csl_reading *into) {
    into->workers.size = sizeof into->workers;
    if (thread->workers)
        cistern_workers_read_stats(thread->workers, &into->workers);
}

/* What is added after the counting waits for the next reading. */
static void read_lists(cistern_pool *pool, csl_lists *into) {
    csl_lists room = {.client_count = cistern_pool_clients(pool, NULL, 0),
                      .kind_count = cistern_pool_kinds(pool, NULL, 0),
                      .key_count = cistern_pool_keys(pool, NULL, 0)};
    csl_lists_allocate(&room);
    size_t clients = cistern_pool_clients(pool, room.clients, room.client_count);
    size_t kinds = cistern_pool_kinds(pool, room.kinds, room.kind_count);
    size_t keys = cistern_pool_keys(pool, room.keys, room.key_count);
    *into = room;
    into->client_count = MIN(clients, room.client_count);
    into->kind_count = MIN(kinds, room.kind_count);
    into->key_count = MIN(keys, room.key_count);
}

static void read_replicas(cistern_pool *pool, csl_lists *into) {
    cistern_replica_info infos[CISTERN_MAX_REPLICAS] = {{.size = sizeof *infos}};
    size_t count = cistern_pool_replicas(pool, infos, CISTERN_MAX_REPLICAS);
    into->replicas = count > 0 ? calloc(count, sizeof *into->replicas) : NULL;
    for (size_t i = 0; into->replicas && i < count; i++) {
        cistern_pool *own = cistern_pool_replica(pool, infos[i].name);
        if (!own)
            continue;
        csl_replica *replica = &into->replicas[into->replica_count++];
        replica->info = infos[i];
        replica->stats.size = sizeof replica->stats;
        cistern_pool_stats(own, &replica->stats);
        cistern_pool_unref(own);
    }
}

static void take_reading(const csl_thread *thread, csl_reading *into) {
    into->pool.size = sizeof into->pool;
    cistern_pool_stats(thread->pool, &into->pool);
    read_workers(thread, into);
    read_lists(thread->pool, &into->lists);
    read_replicas(thread->pool, &into->lists);
}

static void survey_params(csl_thread *thread) {
    const csl_params *params = &thread->params;
    csl_params_survey survey = {params->configured, params->fleet, params->server, csl_note_param,
                                .context = thread};
    bool has_any = params->configured || params->fleet || params->server;
    thread->shown.has_all_values = !has_any || csl_params_evaluate(&survey, NULL);
    if (survey.misfit[0] && strcmp(survey.misfit, thread->misfit) != 0)
        csl_emit_message(thread->pool, CISTERN_EVENT_POLICY_ERROR, survey.misfit);
    cs_text_copy(thread->misfit, sizeof thread->misfit, survey.misfit);
}

static void run_script(csl_thread *thread, double time) {
    if (!thread->shown.has_all_values)
        survey_params(thread);
    cistern_options *configured = cistern_pool_configured(thread->pool);
    cistern_workers_settings workers = {.size = sizeof workers};
    if (thread->workers)
        cistern_workers_configured(thread->workers, &workers);
    csl_observation seen = {
        .time = time,
        .before = &thread->before,
        .after = &thread->after,
        .configured = configured,
        .workers = thread->workers ? &workers : NULL,
        .params = thread->params.configured,
        .fleet_params = thread->params.fleet,
        .server_params = thread->params.server,
        .failed = thread->failed,
    };
    csl_server_fill_in(thread, &seen);
    csl_locks locks;
    seen.locks = csl_lock_watch_read(thread->runner, &locks) ? &locks : NULL;
    csl_note_shown(thread, &seen);

    csl_decision decision;
    csl_output output;
    cistern_error *error = NULL, *refusal = NULL;
    bool ran = csl_policy_run(thread->policy, &seen, &decision, &output, &error);
    csl_schedule_note_run(&thread->schedule, &seen, ran ? &output : NULL);
    cs_text_copy(thread->window, sizeof thread->window, output.window);
    for (int i = 0; i < output.log_count; i++)
        csl_emit_message(thread->pool, CISTERN_EVENT_POLICY_LOG, output.log[i]);
    if (ran)
        csl_record_run(thread, decision.reason);
    if (ran && !csl_apply_decision(thread, &decision, time, &refusal))
        cs_fail(&error, CISTERN_INVALID, "%s: bad decision: %s", csl_policy_script(thread->policy)->path,
                cistern_error_message(refusal));
    thread->failed = error != NULL;
    if (error)
        csl_thread_report(thread, cistern_error_message(error));
    else
        csl_thread_show_problem(thread, thread->file.problem[0] ? thread->file.problem : thread->misfit);
    cistern_pool_record_run_end(thread->pool);
    cistern_error_free(error);
    cistern_error_free(refusal);
    cistern_options_free(decision.options);
    cistern_options_free(configured);
}

static void refresh_windows(csl_thread *thread, double time) {
    csl_windows windows;
    if (!csl_policy_windows(thread->policy, time, &windows, NULL))
        return;
    for (csl_window *window = windows.list; window < windows.list + windows.count; window++)
        window->is_private = csl_text_is_private(thread, window->texts[CSL_WINDOW_NAME]);
    pthread_mutex_lock(&csl_runners_lock);
    if (thread->version == thread->runner->version)
        thread->runner->windows = windows;
    pthread_mutex_unlock(&csl_runners_lock);
}

static void run(csl_thread *thread) {
    csl_runner *runner = thread->runner;
    take_reading(thread, &thread->after);
    double now = thread->after.pool.at, time = cs_unix_time();
    cistern_pool_emit_sample(thread->pool, &thread->before.pool, &thread->after.pool);
    pthread_mutex_lock(&csl_runners_lock);
    bool is_current = thread->version == runner->version;
    pthread_mutex_unlock(&csl_runners_lock);
    if (thread->policy && is_current)
        run_script(thread, time);
    double wait = wait_from(thread, time);
    thread->next_run = now + wait;
    /* Midway, when no process is changing its size. */
    thread->next_count = thread->schedule.wants_peers ? now + wait / 2 : INFINITY;
    pthread_mutex_lock(&csl_runners_lock);
    runner->status.runs += thread->policy != NULL;
    runner->status.interval = thread->schedule.fixed > 0 ? thread->schedule.fixed : wait;
    pthread_mutex_unlock(&csl_runners_lock);
    csl_lists_free(&thread->before.lists);
    thread->before = thread->after;

    /* These come after the decision, so that they do not delay it. */
    if (thread->policy && now >= thread->next_windows) {
        thread->next_windows = now + WINDOWS_EVERY;
        refresh_windows(thread, time);
    }
    if (thread->policy)
        csl_server_measure_room(thread);
    csl_lock_watch_poll(thread, &thread->before.pool);
}

static void poll_file_and_pool(csl_thread *thread, double now) {
    thread->next_poll = now + CSL_POLL_INTERVAL;
    csl_policy *edited = thread->path[0] ? csl_reload_if_edited(thread, now) : NULL;
    if (edited) {
        replace_policy(thread, edited);
        run_soon(thread);
    }
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(thread->pool, &stats);
    if (thread->schedule.polls && csl_schedule_is_urgent(&thread->before.pool, &stats))
        run_soon(thread);
    csl_lock_watch_poll(thread, &stats);
}

/* ---- Settings ---- */

static void withdraw_from_workers(const csl_thread *thread) {
    if (thread->workers)
        cistern_workers_decide(thread->workers, CISTERN_WITHDRAW, CISTERN_WITHDRAW, "the policy was removed",
                               NULL);
}

/* Takes over the reference. */
static void replace_workers(csl_thread *thread, cistern_workers *workers) {
    bool differs = workers != thread->workers;
    if (differs)
        withdraw_from_workers(thread);
    cistern_workers_unref(thread->workers);
    thread->workers = workers;
    if (differs)
        read_workers(thread, &thread->before);
}

static void take_settings(csl_thread *thread) {
    csl_runner *runner = thread->runner;
    pthread_mutex_lock(&csl_runners_lock);
    thread->version = runner->version;
    memcpy(thread->path, runner->status.path, sizeof thread->path);
    bool retimed = thread->schedule.fixed != runner->interval, has_run = runner->status.runs > 0;
    thread->schedule.fixed = runner->interval;
    if (thread->dry_run != runner->status.dry_run || thread->workers != runner->workers)
        thread->fingerprint = 0; /* the same decision now does something else */
    thread->dry_run = runner->status.dry_run;
    cistern_workers *workers = runner->workers ? cistern_workers_ref(runner->workers) : NULL;
    csl_script *script = csl_script_ref(runner->script);
    csl_policy *incoming = runner->incoming;
    runner->incoming = NULL;
    pthread_mutex_unlock(&csl_runners_lock);

    csl_record_script(runner, thread->pool); /* the caller who changed it may not have yet */
    replace_workers(thread, workers);
    cistern_error *error = NULL;
    csl_params params;
    if (csl_params_copy(&params, runner, thread->pool)) {
        csl_params_clear(&thread->params);
        thread->params = params;
        thread->shown.has_all_values = false;
    }
    bool had_policy = thread->policy != NULL;
    if (!script) {
        csl_policy_free(incoming);
        replace_policy(thread, NULL);
    } else if (incoming) {
        replace_policy(thread, incoming);
    } else if (!thread->policy) {
        replace_policy(thread, csl_policy_load(script, csl_live_setup(), &error));
    }
    if (error)
        csl_thread_report(thread, cistern_error_message(error));
    if (!script && has_run) {
        cistern_pool_decide(thread->pool, NULL, "the policy was removed", NULL);
        withdraw_from_workers(thread);
        runner->has_decided = false;
        runner->decided_min = runner->decided_max = CISTERN_KEEP;
    }
    cistern_error_free(error);
    csl_script_unref(script);

    double now = cistern_now(), fixed = thread->schedule.fixed;
    thread->next_poll = thread->next_windows = now;
    if (retimed || !has_run) {
        double due = now + (fixed > 0 ? fixed : wait_from(thread, cs_unix_time()));
        /* Other changes do not put a first run off, or a stream of them would keep it from coming. */
        bool restarts = retimed || (thread->policy && !had_policy);
        thread->next_run = restarts ? due : fmin(thread->next_run, due);
    }
    if (has_run)
        run_soon(thread);
}

static void end(csl_thread *thread) {
    csl_runner_unref(thread->runner);
    cistern_pool_unpin(thread->pool);
    free(thread);
}

static void *watch(void *argument) {
    csl_thread *thread = argument;
    csl_runner *runner = thread->runner;
    for (bool goes_on = true; goes_on;) {
        cistern_stats stats = {.size = sizeof stats};
        cistern_pool_stats(thread->pool, &stats);
        csl_lock_watch_poll(thread, &stats);
        cs_time due = cs_from_seconds(stats.at + CSL_POLL_INTERVAL);
        pthread_mutex_lock(&csl_runners_lock);
        while (!runner->stopping && cs_cond_wait_until(&runner->changed, &csl_runners_lock, due))
            continue;
        goes_on = runner->is_watching = !runner->stopping && cistern_now() < runner->lock_watch.wanted_until;
        pthread_mutex_unlock(&csl_runners_lock);
    }
    end(thread);
    return NULL;
}

static void *serve(void *argument) {
    csl_thread *thread = argument;
    csl_runner *runner = thread->runner;
    take_reading(thread, &thread->before);
    take_settings(thread);
    for (;;) {
        double due = fmin(fmin(thread->next_run, thread->next_poll), thread->next_count);
        pthread_mutex_lock(&csl_runners_lock);
        bool *has_news = &runner->lock_watch.has_news;
        while (thread->version == runner->version && !runner->stopping && !*has_news && cistern_now() < due)
            cs_cond_wait_until(&runner->changed, &csl_runners_lock, cs_from_seconds(due));
        bool stopping = runner->stopping, changed = thread->version != runner->version;
        if (*has_news && thread->policy && thread->schedule.fixed == 0)
            run_soon(thread);
        *has_news = false;
        pthread_mutex_unlock(&csl_runners_lock);
        if (stopping)
            break;
        if (changed)
            take_settings(thread);
        else if (cistern_now() >= thread->next_run)
            run(thread);
        /* Read after the run, or one that outlasts its interval would starve the rest. */
        double now = cistern_now();
        if (now >= thread->next_count) {
            thread->next_count = INFINITY;
            csl_server_count_peers(thread);
        }
        if (now >= thread->next_poll)
            poll_file_and_pool(thread, now);
    }
    replace_workers(thread, NULL);
    csl_policy_free(thread->policy);
    csl_params_clear(&thread->params);
    csl_lists_free(&thread->before.lists);
    end(thread);
    return NULL;
}

bool csl_thread_start(csl_runner *runner, cistern_pool *pool, cistern_error **error) {
    csl_thread *thread = malloc(sizeof *thread);
    if (!thread)
        return cs_fail_memory(error);
    *thread = (csl_thread){runner, pool, .next_run = INFINITY, .next_count = INFINITY,
                           .server = {.peers = CSL_UNKNOWN, .recovered_at = INFINITY}};
    atomic_fetch_add(&runner->references, 1);
    cistern_pool_pin(pool);
    if (cs_thread_start("cistern-policy", runner->is_watcher ? watch : serve, thread, error))
        return true;
    end(thread);
    return false;
}
