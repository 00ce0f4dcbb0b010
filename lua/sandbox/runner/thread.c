/* A runner's thread: samples the pool, runs the script, applies what it decides, and watches its file. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"
#include "base/thread.h"
#include "sandbox/runner/runner.h"

/* A changed file must read the same twice, this far apart, so that one being written is left alone. */
#define SETTLE 0.25
#define REMIND_EVERY 30.0 /* that there is no script at all */
#define WINDOWS_EVERY 30.0
#define IDLE_INTERVAL 1.0 /* for the `sample` event, while there is no script */
#define SHORTEST_SAMPLE 0.05

typedef struct {
    cistern_stats pool;
    cistern_workers_stats workers;
    cistern_client_info *clients;
    size_t client_count;
} reading;

typedef struct {
    csl_runner *runner;
    cistern_pool *pool;

    /* Copies of the runner's settings, as of `version`. */
    uint64_t version;
    char path[sizeof((csl_runner *)NULL)->status.path];
    double interval;
    char *params;
    cistern_workers *workers;
    bool dry_run;

    csl_policy *policy;
    bool is_fresh;        /* it has not yet had a decision applied */
    uint64_t fingerprint; /* of the latest decision */
    reading before, after;
    csl_server_watch server;
    double next_run, next_look, next_count, next_windows, next_reminder;

    uint64_t seen, judged; /* what the file read as when it was last looked at, and last acted on */
    bool was_readable;
    char file_problem[sizeof((csl_runner *)NULL)->status.error];
} state;

static void log_line(void *context, const char *message) {
    const state *s = context;
    cistern_pool_emit(s->pool, CISTERN_EVENT_POLICY_LOG, &(cistern_field){"message", message, 0}, 1);
}

static void show_problem(state *s, const char *problem) {
    csl_runners_lock();
    if (s->version == s->runner->version)
        cs_text_copy(s->runner->status.error, sizeof s->runner->status.error, problem);
    csl_runners_unlock();
}

static void report(state *s, cistern_error *error) {
    show_problem(s, cistern_error_message(error));
    csl_report_policy_error(s->pool, cistern_error_message(error));
    cistern_error_free(error);
}

static void run_soon(state *s) {
    s->next_run = fmin(s->next_run, s->before.pool.at + SHORTEST_SAMPLE);
}

static void adopt(state *s, csl_policy *policy) {
    csl_policy_free(s->policy);
    s->policy = policy;
    s->is_fresh = true;
    s->fingerprint = s->judged = 0;
    s->file_problem[0] = '\0';
    if (policy)
        csl_policy_set_log(policy, log_line, s);
}

/* ---- Decisions ---- */

typedef struct {
    char *text;
    uint64_t fingerprint;
} summary;

/* The fingerprint is a sum, since the order of a Lua table's keys means nothing. */
static void add_setting(void *context, const char *client, const char *name, const char *value) {
    summary *sum = context;
    char entry[CISTERN_TEXT_SIZE];
    (void)snprintf(entry, sizeof entry, "%s%s%s%s%s = %s", sum->text[0] ? ", " : "", client ? "clients." : "",
                   client ? client : "", client && name ? "." : "", name ? name : "", name ? value : "{}");
    const char *bare = entry + (sum->text[0] ? 2 : 0);
    sum->fingerprint += cs_text_hash(bare, strlen(bare));
    size_t used = strlen(sum->text);
    cs_text_copy(sum->text + used, CISTERN_TEXT_SIZE - used, entry);
}

static void add_size(summary *sum, const char *name, int size) {
    char text[16];
    (void)snprintf(text, sizeof text, "%d", size);
    if (size != CISTERN_KEEP)
        add_setting(sum, NULL, name, text);
}

static int64_t size_in(const cistern_options *options, const char *name, int64_t otherwise) {
    const char *text = options ? cistern_options_get(options, name) : NULL;
    return text ? strtol(text, NULL, 10) : otherwise;
}

static bool set_size(cistern_options *options, const char *name, int64_t size, cistern_error **error) {
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRId64, size);
    return size == CISTERN_KEEP || cistern_options_set(options, name, text, error);
}

/* A new script inherits its predecessor's sizes, so that an edit does not empty a busy pool, and nothing
 * else: it could not know what to undo. */
static bool apply_to_pool(state *s, csl_decision *decision, cistern_error **error) {
    csl_runner *runner = s->runner;
    int64_t min = size_in(decision->options, "min", runner->decided_min);
    int64_t max = size_in(decision->options, "max", runner->decided_max);
    if (max != CISTERN_KEEP && min > max)
        min = max = size_in(decision->options, "max", min);
    if (s->is_fresh && runner->has_decided) {
        if (!decision->options && !(decision->options = cistern_options_new()))
            return cs_fail_memory(error);
        cistern_options_withdraw_others(decision->options);
        if (!set_size(decision->options, "min", min, error) ||
            !set_size(decision->options, "max", max, error))
            return false;
    }
    const char *reason = decision->reason[0] ? decision->reason : "a new policy";
    if (decision->options && !cistern_pool_decide(s->pool, decision->options, reason, error))
        return false;
    s->is_fresh = false;
    runner->has_decided |= decision->options != NULL;
    runner->decided_min = min;
    runner->decided_max = max;
    return true;
}

static void withdraw_from_workers(state *s) {
    if (s->workers)
        cistern_workers_decide(s->workers, CISTERN_WITHDRAW, CISTERN_WITHDRAW, "the policy was removed",
                               NULL);
}

static bool apply(state *s, csl_decision *decision, double time, cistern_error **error) {
    const cistern_stats *now = &s->after.pool;
    cistern_policy_decision record = {
        .time = time,
        .min = size_in(decision->options, "min", now->min),
        .max = size_in(decision->options, "max", now->max),
        .old_min = now->min,
        .old_max = now->max,
        .applied = !s->dry_run,
    };
    summary sum = {record.settings, decision->options != NULL};
    if (decision->options)
        cistern_options_each(decision->options, add_setting, &sum);
    add_size(&sum, "workers.min", decision->workers_min);
    add_size(&sum, "workers.max", decision->workers_max);
    bool is_news = sum.fingerprint != 0 && sum.fingerprint != s->fingerprint;
    bool sizes_workers = decision->workers_min != CISTERN_KEEP || decision->workers_max != CISTERN_KEEP;

    if (sizes_workers && !s->workers)
        return cs_fail(error, CISTERN_INVALID, "it sets workers, and the pool has no `workers` option");
    if (!s->dry_run && (is_news || s->is_fresh) && !apply_to_pool(s, decision, error))
        return false;
    if (!s->dry_run && is_news && sizes_workers &&
        !cistern_workers_decide(s->workers, decision->workers_min, decision->workers_max, decision->reason,
                                error))
        return false;
    if (is_news) {
        s->fingerprint = sum.fingerprint;
        cs_text_copy(record.reason, sizeof record.reason, decision->reason);
        csl_runners_lock();
        s->runner->history[s->runner->decisions++ % CISTERN_POLICY_DECISIONS] = record;
        csl_runners_unlock();
    }
    return true;
}

/* ---- Runs ---- */

static void read_workers(const state *s, reading *into) {
    into->workers.size = sizeof into->workers;
    if (s->workers)
        cistern_workers_read_stats(s->workers, &into->workers);
}

static void take_reading(const state *s, reading *into) {
    into->pool.size = sizeof into->pool;
    cistern_pool_stats(s->pool, &into->pool);
    read_workers(s, into);
    size_t count = cistern_pool_clients(s->pool, &(cistern_client_info){.size = sizeof *into->clients}, 1);
    into->clients = count ? malloc(count * sizeof *into->clients) : NULL;
    into->client_count = 0;
    if (into->clients) {
        into->clients->size = sizeof *into->clients;
        size_t filled = cistern_pool_clients(s->pool, into->clients, count);
        into->client_count = filled < count ? filled : count;
    }
}

static bool is_current(state *s) {
    csl_runners_lock();
    bool current = s->version == s->runner->version;
    csl_runners_unlock();
    return current;
}

static void consult(state *s, double time) {
    cistern_options *configured = cistern_pool_configured(s->pool);
    csl_observation observation = {
        .time = time,
        .before = &s->before.pool,
        .after = &s->after.pool,
        .configured = configured,
        .params = s->params,
        .clients = s->after.clients,
        .client_count = s->after.client_count,
        .earlier_clients = s->before.clients,
        .earlier_client_count = s->before.client_count,
        .server = csl_server_take_view(&s->server, &s->after.pool),
    };
    if (s->workers) {
        cistern_workers_settings settings = {.size = sizeof settings};
        cistern_workers_configured(s->workers, &settings);
        observation.workers =
            (csl_workers_view){&s->before.workers, &s->after.workers, settings.min, settings.max};
    }
    csl_decision decision;
    cistern_error *error = NULL;
    if (!csl_policy_run(s->policy, &observation, &decision, &error)) {
        report(s, error);
    } else if (!apply(s, &decision, time, &error)) {
        report(s, cistern_error_new(CISTERN_INVALID, "%s: bad decision: %s",
                                    csl_policy_script(s->policy)->path, cistern_error_message(error)));
        cistern_error_free(error);
    } else {
        show_problem(s, s->file_problem);
    }
    cistern_options_free(decision.options);
    cistern_options_free(configured);
}

static void refresh_windows(state *s, double time) {
    csl_windows windows;
    if (!csl_policy_windows(s->policy, time, &windows, NULL))
        return;
    csl_runners_lock();
    if (s->version == s->runner->version)
        s->runner->windows = windows;
    csl_runners_unlock();
}

/* A fixed interval keeps to the wall clock as the automatic one does, so that processes sample together. */
static double interval_from(const state *s, double time) {
    if (s->interval > 0)
        return (floor(time / s->interval + 0.5) + 1) * s->interval - time;
    return s->policy ? csl_policy_interval(s->policy) : IDLE_INTERVAL;
}

static void run(state *s) {
    take_reading(s, &s->after);
    double now = s->after.pool.at, time = csl_unix_time();
    cistern_pool_emit_sample(s->pool, &s->before.pool, &s->after.pool);
    if (s->policy && is_current(s))
        consult(s, time);
    double interval = interval_from(s, time);
    s->next_run = now + interval;
    /* Midway, when no process is changing its size. */
    s->next_count = s->policy && csl_policy_wants_peers(s->policy) ? now + interval / 2 : INFINITY;
    csl_runners_lock();
    s->runner->status.runs += s->policy != NULL;
    s->runner->status.interval = s->interval > 0 ? s->interval : interval;
    csl_runners_unlock();
    free(s->before.clients);
    s->before = s->after;

    /* These come after the decision, so that they do not delay it. */
    if (s->policy && now >= s->next_windows) {
        s->next_windows = now + WINDOWS_EVERY;
        refresh_windows(s, time);
    }
    if (s->policy)
        csl_server_measure_room(&s->server, s->pool, &s->before.pool);
}

/* ---- The file ---- */

static void note_file_problem(state *s, cistern_error *error, double now) {
    cs_text_copy(s->file_problem, sizeof s->file_problem, cistern_error_message(error));
    s->next_reminder = now + REMIND_EVERY;
    /* A server's worker may lack the rights of the process that loaded the script. That is no fault. */
    if (s->policy && !s->was_readable && access(s->path, R_OK) != 0 && errno == EACCES) {
        char line[CISTERN_TEXT_SIZE + sizeof s->file_problem];
        (void)snprintf(line, sizeof line, "%s; this process will not see edits to it", s->file_problem);
        log_line(s, line);
        s->file_problem[0] = '\0';
        cistern_error_free(error);
        return;
    }
    report(s, error);
}

static void look_at_file(state *s, double now) {
    csl_script script;
    cistern_error *error = NULL;
    bool readable = csl_script_read(&script, s->path, &error);
    const char *identity = readable ? script.hash : cistern_error_message(error);
    uint64_t seen = cs_text_hash(identity, strlen(identity));
    bool settled = seen == s->seen;
    s->seen = seen;
    s->was_readable |= readable;

    if (readable && s->policy && strcmp(script.hash, csl_policy_script(s->policy)->hash) == 0) {
        s->file_problem[0] = '\0';
        s->judged = seen;
    } else if (!settled) {
        s->next_look = now + SETTLE;
    } else if (seen != s->judged) {
        csl_policy *policy = readable ? csl_runner_load(&script, &error) : NULL;
        if (!policy) {
            s->judged = seen;
            note_file_problem(s, error, now);
            error = NULL;
        } else if (csl_runner_publish(s->runner, policy, &s->version)) {
            adopt(s, policy);
            run_soon(s);
        } else {
            csl_policy_free(policy);
        }
    } else if (!s->policy && now >= s->next_reminder) {
        s->next_reminder = now + REMIND_EVERY;
        csl_report_policy_error(s->pool, s->file_problem);
    }
    cistern_error_free(error);
    csl_script_clear(&script);
}

static void glance(state *s, double now) {
    s->next_look = now + CSL_POLICY_GLANCE;
    if (s->path[0])
        look_at_file(s, now);
    if (s->policy && s->interval == 0 && s->next_run - s->before.pool.at > CSL_POLICY_GLANCE) {
        cistern_stats stats = {.size = sizeof stats};
        cistern_pool_stats(s->pool, &stats);
        if (csl_policy_is_urgent(&s->before.pool, &stats))
            run_soon(s);
    }
}

/* ---- Settings ---- */

static void follow_workers(state *s, cistern_workers *workers) {
    if (workers != s->workers)
        withdraw_from_workers(s);
    if (s->workers)
        cistern_workers_unref(s->workers);
    bool changed = workers != s->workers;
    s->workers = workers;
    if (changed)
        read_workers(s, &s->before);
}

static void take_settings(state *s) {
    csl_runner *runner = s->runner;
    csl_script inherited = {0};
    free(s->params);
    csl_runners_lock();
    s->version = runner->version;
    memcpy(s->path, runner->status.path, sizeof s->path);
    bool retimed = s->interval != runner->interval;
    s->interval = runner->interval;
    s->dry_run = runner->status.dry_run;
    s->params = runner->params ? strdup(runner->params) : NULL;
    cistern_workers *workers = runner->workers ? cistern_workers_ref(runner->workers) : NULL;
    csl_policy *incoming = runner->incoming;
    runner->incoming = NULL;
    bool has_script = runner->script.text != NULL, has_run = runner->status.runs > 0;
    if (has_script && !incoming && !s->policy)
        csl_script_copy(&inherited, &runner->script, NULL);
    csl_runners_unlock();

    follow_workers(s, workers);
    s->fingerprint = 0;
    if (inherited.text) {
        cistern_error *error = NULL;
        incoming = csl_runner_load(&inherited, &error);
        if (!incoming)
            report(s, error);
        csl_script_clear(&inherited);
    }
    if (incoming || !has_script)
        adopt(s, incoming);
    if (!has_script && has_run) {
        cistern_pool_decide(s->pool, NULL, "the policy was removed", NULL);
        withdraw_from_workers(s);
        runner->has_decided = false;
        runner->decided_min = runner->decided_max = CISTERN_KEEP;
    }

    double now = cistern_now();
    s->next_look = now;
    if (retimed || !has_run)
        s->next_run = now + (s->interval > 0 ? s->interval : interval_from(s, csl_unix_time()));
    if (has_run)
        run_soon(s);
}

static void *serve(void *argument) {
    state *s = argument;
    csl_runner *runner = s->runner;
    take_reading(s, &s->before);
    take_settings(s);
    for (;;) {
        double due = fmin(fmin(s->next_run, s->next_look), s->next_count);
        csl_runners_lock();
        while (s->version == runner->version && !runner->stopping && cistern_now() < due)
            csl_runner_wait_locked(runner, due);
        bool stopping = runner->stopping, changed = s->version != runner->version;
        csl_runners_unlock();
        if (stopping)
            break;
        double now = cistern_now();
        if (changed)
            take_settings(s);
        else if (now >= s->next_run)
            run(s);
        if (now >= s->next_count) {
            s->next_count = INFINITY;
            csl_server_count_peers(&s->server, s->pool);
        }
        if (now >= s->next_look)
            glance(s, now);
    }
    follow_workers(s, NULL);
    csl_policy_free(s->policy);
    free(s->params);
    free(s->before.clients);
    csl_runner_unref(runner);
    cistern_pool_unpin(s->pool);
    free(s);
    return NULL;
}

bool csl_runner_start_thread(csl_runner *runner, cistern_pool *pool, cistern_error **error) {
    state *s = calloc(1, sizeof *s);
    if (!s)
        return cs_fail_memory(error);
    s->runner = runner;
    s->pool = pool;
    s->next_count = INFINITY;
    cistern_pool_pin(pool);
    pthread_t thread;
    if (cs_thread_start(&thread, "cistern-policy", serve, s, error)) {
        pthread_detach(thread);
        return true;
    }
    cistern_pool_unpin(pool);
    free(s);
    return false;
}
