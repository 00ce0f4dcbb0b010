/* Attaches a runner to a pool, changes its settings and reads its records. This runs on callers' threads. */
#include "sandbox/runner/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/thread.h"
#include "sandbox/params.h"
#include "sandbox/runner/state.h"

#define KIND "policy"
#define WATCHER_KIND "lock watcher"
#define SHORTEST_INTERVAL 0.001
#define LONGEST_INTERVAL 86400.0
#define LOCKS_WANTED_FOR 20.0

static void wake_locked(csl_runner *runner) {
    runner->version++;
    if (runner->started_in == getpid())
        pthread_cond_signal(&runner->changed);
}

/* ---- The attachment ---- */

static bool start(void *context, cistern_pool *pool, cistern_error **error) {
    csl_runner *runner = context;
    pthread_mutex_lock(&csl_runners_lock);
    cs_cond_init(&runner->changed);
    runner->started_in = getpid();
    runner->decisions = runner->status.runs = 0;
    runner->lock_watch = (csl_lock_watch){0};
    runner->is_watching = false;
    /* One that was loaded before a fork would have the same random numbers in every child. */
    csl_policy *inherited = runner->incoming;
    runner->incoming = NULL;
    pthread_mutex_unlock(&csl_runners_lock);
    csl_policy_free(inherited);
    return runner->is_watcher || csl_thread_start(runner, pool, error);
}

static void stop(void *context, bool started) {
    (void)started;
    csl_runner *runner = context;
    pthread_mutex_lock(&csl_runners_lock);
    runner->stopping = true;
    wake_locked(runner);
    pthread_mutex_unlock(&csl_runners_lock);
    csl_runner_unref(runner);
}

static void params_changed(void *context) {
    pthread_mutex_lock(&csl_runners_lock);
    wake_locked(context);
    pthread_mutex_unlock(&csl_runners_lock);
}

static bool accepts_params(void *context, const char *json) {
    csl_runner *runner = context;
    pthread_mutex_lock(&csl_runners_lock);
    bool is_configured = runner->params != NULL;
    char *configured = is_configured ? strdup(runner->params) : NULL;
    pthread_mutex_unlock(&csl_runners_lock);
    csl_params_survey survey = {.configured = configured, .fleet = json};
    bool accepts = !is_configured || (configured && csl_params_evaluate(&survey, NULL) && !survey.misfit[0]);
    free(configured);
    return accepts;
}

static void take_reference(void *context, void *argument) {
    csl_runner *runner = *(csl_runner **)argument = context;
    atomic_fetch_add(&runner->references, 1);
}

static csl_runner *find_kind(cistern_pool *pool, const char *kind) {
    csl_runner *runner = NULL;
    cistern_pool_visit(pool, kind, take_reference, (void *)&runner);
    return runner;
}

static csl_runner *find(cistern_pool *pool) {
    return find_kind(pool, KIND);
}

static csl_runner *attach(cistern_pool *pool, const char *kind, cistern_error **error) {
    csl_runner *runner = cs_allocate(sizeof *runner, error);
    if (!runner)
        return NULL;
    atomic_init(&runner->references, 2);
    runner->is_watcher = strcmp(kind, WATCHER_KIND) == 0;
    runner->decided_min = runner->decided_max = CISTERN_KEEP;
    cistern_attachment attachment =
        CISTERN_INIT(cistern_attachment, .kind = kind, .context = runner, .start = start, .stop = stop,
                     .params_changed = params_changed, .accepts_params = accepts_params);
    if (cistern_pool_attach(pool, &attachment, error))
        return runner;
    free(runner);
    return NULL;
}

/* ---- Changes ---- */

/* The process may change its directory later. Links are left alone, since they may be pointed elsewhere. */
static bool make_absolute(const char *path, char *to, size_t size, cistern_error **error) {
    char *directory = path[0] == '/' ? NULL : getcwd(NULL, 0);
    int length = snprintf(to, size, "%s%s%s", directory ? directory : "", directory ? "/" : "", path);
    free(directory);
    return (size_t)length < size || cs_fail(error, CISTERN_INVALID, "the policy's path is too long");
}

static bool is_same_text(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

/* Waking the thread brings a run forward, which a program that repeats its settings does not ask for. */
static bool repeats_locked(const csl_runner *runner, const cistern_policy_settings *settings, unsigned named,
                           const char *path) {
    const cistern_policy_status *status = &runner->status;
    unsigned same = (strcmp(path, status->path) == 0 ? CSL_SET_PATH : 0) |
                    (settings->interval == runner->interval ? CSL_SET_INTERVAL : 0) |
                    (settings->dry_run == status->dry_run ? CSL_SET_DRY_RUN : 0) |
                    (settings->fallback == status->fallback ? CSL_SET_FALLBACK : 0) |
                    (is_same_text(settings->params, runner->params) ? CSL_SET_PARAMS : 0) |
                    (settings->workers == runner->workers ? CSL_SET_WORKERS : 0);
    return named != 0 && (named & ~same) == 0;
}

static bool change(csl_runner *runner, cistern_pool *pool, const cistern_policy_settings *settings,
                   unsigned named, csl_policy **policy, const char *problem, cistern_error **error) {
    cistern_policy_status *status = &runner->status;
    char path[sizeof status->path] = "", *params = NULL;
    if (settings->path && !make_absolute(settings->path, path, sizeof path, error))
        return false;
    if (settings->params && !(params = strdup(settings->params)))
        return cs_fail_memory(error);
    csl_script *script = csl_policy_script(*policy);
    csl_windows windows = {0};
    if (*policy)
        csl_policy_windows(*policy, cs_unix_time(), &windows, NULL);

    pthread_mutex_lock(&csl_runners_lock);
    bool is_new = script && (strcmp(path, status->path) != 0 || strcmp(script->hash, status->hash) != 0);
    uint64_t problem_hash = problem ? cs_text_hash(problem, strlen(problem)) : 0;
    if (problem_hash == runner->given_problem && strcmp(path, status->path) == 0)
        problem = NULL;
    bool is_mended = script && runner->given_problem != 0;
    bool is_repeat = !is_new && !is_mended && !problem && repeats_locked(runner, settings, named, path);
    if (named & CSL_SET_PATH) {
        cs_text_copy(status->path, sizeof status->path, path);
        runner->given_problem = problem_hash;
    }
    bool removes = !status->path[0] && runner->script;
    if (!status->path[0]) {
        csl_runner_use_locked(runner, NULL, &(csl_windows){0});
    } else if (is_new) {
        csl_runner_use_locked(runner, script, &windows);
        csl_policy *untaken = runner->incoming;
        runner->incoming = *policy;
        *policy = untaken;
    }
    if (problem)
        cs_text_copy(status->error, sizeof status->error, problem);
    if ((named & CSL_SET_INTERVAL) && settings->interval != runner->interval)
        runner->interval = status->interval = settings->interval;
    if (named & CSL_SET_DRY_RUN)
        status->dry_run = settings->dry_run;
    if (named & CSL_SET_FALLBACK)
        status->fallback = settings->fallback;
    if (named & CSL_SET_PARAMS) {
        free(runner->params);
        runner->params = params;
    }
    cistern_workers *old_workers = named & CSL_SET_WORKERS ? runner->workers : NULL;
    if (named & CSL_SET_WORKERS)
        runner->workers = settings->workers ? cistern_workers_ref(settings->workers) : NULL;
    if (!is_repeat)
        wake_locked(runner);
    pthread_mutex_unlock(&csl_runners_lock);

    csl_record_script(runner, pool);
    /* The thread withdraws them too, in case it is about to apply one. This is so the caller sees it done. */
    if (removes)
        cistern_pool_decide(pool, NULL, "the policy was removed", NULL);
    if (problem)
        csl_emit_message(pool, CISTERN_EVENT_POLICY_ERROR, problem);
    cistern_workers_unref(old_workers);
    return true;
}

bool csl_runner_change(cistern_pool *pool, const cistern_policy_settings *settings, unsigned named,
                       csl_policy **policy, const char *problem, cistern_error **error) {
    csl_runner *runner = find(pool);
    bool sets_nothing = !settings->path && !settings->params && !settings->workers &&
                        settings->interval == 0 && !settings->dry_run && !settings->fallback;
    if (!runner && sets_nothing)
        return true;
    if (!runner)
        runner = attach(pool, KIND, error);
    bool ok = runner && change(runner, pool, settings, named, policy, problem, error);
    csl_runner_unref(runner);
    return ok;
}

bool csl_runner_has_workers(cistern_pool *pool) {
    csl_runner *runner = find(pool);
    pthread_mutex_lock(&csl_runners_lock);
    bool has_workers = runner && runner->workers;
    pthread_mutex_unlock(&csl_runners_lock);
    csl_runner_unref(runner);
    return has_workers;
}

bool cistern_pool_set_policy(cistern_pool *pool, const cistern_policy_settings *given,
                             cistern_error **error) {
    cistern_policy_settings spare = {0};
    const cistern_policy_settings *settings = cs_sized_read(given, &spare, sizeof spare);
    if (settings->interval != 0 &&
        !(settings->interval >= SHORTEST_INTERVAL && settings->interval <= LONGEST_INTERVAL))
        return cs_fail(error, CISTERN_INVALID, "a policy's interval must be 0, or from 1 ms to a day");
    if (settings->params && !csl_params_evaluate(&(csl_params_survey){.configured = settings->params}, error))
        return false;
    cistern_error *problem = NULL;
    csl_policy *policy =
        settings->path ? csl_policy_load_file(settings->path, csl_live_setup(), &problem) : NULL;
    policy = csl_keep_if_suited(policy, pool, settings->workers != NULL, &problem);
    if (problem && !settings->fallback)
        return cs_fail_with(error, problem);
    bool ok = csl_runner_change(pool, settings, CSL_SET_ALL, &policy,
                                problem ? cistern_error_message(problem) : NULL, error);
    csl_policy_free(policy);
    cistern_error_free(problem);
    return ok;
}

bool cistern_pool_reload_policy(cistern_pool *pool, cistern_error **error) {
    cistern_policy_status status = {.size = sizeof status};
    if (!cistern_pool_policy_status(pool, &status) || !status.path[0])
        return cs_fail(error, CISTERN_INVALID, "the pool \"%s\" has no policy", cistern_pool_name(pool));
    csl_policy *policy = csl_policy_load_file(status.path, csl_live_setup(), error);
    policy = csl_keep_if_suited(policy, pool, csl_runner_has_workers(pool), error);
    bool ok = policy && csl_runner_change(pool, &(cistern_policy_settings){0}, 0, &policy, NULL, error);
    if (ok)
        cistern_pool_record_action(pool, "reload_policy", NULL);
    csl_policy_free(policy);
    return ok;
}

bool csl_runner_set_server_params(cistern_pool *pool, const char *json, cistern_error **error) {
    char *copy = json ? strdup(json) : NULL;
    if (json && !copy)
        return cs_fail_memory(error);
    csl_runner *runner = find(pool);
    if (!runner && !(json && (runner = attach(pool, KIND, error)))) {
        free(copy);
        return !json;
    }
    pthread_mutex_lock(&csl_runners_lock);
    bool differs = strcmp(runner->server_params ? runner->server_params : "{}", json ? json : "{}") != 0;
    free(runner->server_params);
    runner->server_params = copy;
    if (differs)
        wake_locked(runner);
    pthread_mutex_unlock(&csl_runners_lock);
    if (differs)
        cistern_pool_record_action(pool, json && strcmp(json, "{}") != 0 ? "set_params" : "reset_params",
                                   NULL);
    csl_runner_unref(runner);
    return true;
}

/* ---- Records ---- */

bool csl_runner_params(cistern_pool *pool, csl_params *params) {
    csl_runner *runner = find(pool);
    bool ok = csl_params_copy(params, runner, pool);
    csl_runner_unref(runner);
    return ok;
}

bool cistern_pool_policy_status(cistern_pool *pool, cistern_policy_status *status) {
    csl_runner *runner = find(pool);
    if (!runner)
        return false;
    size_t size = status->size < sizeof *status ? status->size : sizeof *status;
    pthread_mutex_lock(&csl_runners_lock);
    cs_sized_copy(status, size, &runner->status, sizeof *status);
    pthread_mutex_unlock(&csl_runners_lock);
    csl_runner_unref(runner);
    return true;
}

size_t cistern_pool_decisions(cistern_pool *pool, cistern_policy_decision *out, size_t capacity) {
    csl_runner *runner = find(pool);
    if (!runner)
        return 0;
    pthread_mutex_lock(&csl_runners_lock);
    size_t count =
        runner->decisions < CISTERN_POLICY_DECISIONS ? runner->decisions : CISTERN_POLICY_DECISIONS;
    count = count < capacity ? count : capacity;
    for (size_t i = 0; i < count; i++) {
        size_t at = (runner->decisions - count + i) % CISTERN_POLICY_DECISIONS;
        cs_sized_store(out, capacity, i, &runner->history[at], sizeof *out);
    }
    pthread_mutex_unlock(&csl_runners_lock);
    csl_runner_unref(runner);
    return count;
}

static void want_locks(csl_runner *runner, cistern_pool *pool, bool starts) {
    pthread_mutex_lock(&csl_runners_lock);
    /* A console that stays open must not keep a thread for each pool that was once in trouble. */
    if (!runner->is_watcher || starts || runner->lock_watch.found.waiting > 0)
        runner->lock_watch.wanted_until = cistern_now() + LOCKS_WANTED_FOR;
    bool needs_thread =
        starts && runner->is_watcher && !runner->is_watching && runner->started_in == getpid();
    runner->is_watching |= needs_thread;
    pthread_mutex_unlock(&csl_runners_lock);
    if (!needs_thread || csl_thread_start(runner, pool, NULL))
        return;
    pthread_mutex_lock(&csl_runners_lock);
    runner->is_watching = false;
    pthread_mutex_unlock(&csl_runners_lock);
}

bool csl_runner_locks(cistern_pool *pool, bool starts, csl_locks *locks) {
    csl_runner *runner = find(pool);
    if (!runner)
        runner = find_kind(pool, WATCHER_KIND);
    if (!runner && starts)
        runner = attach(pool, WATCHER_KIND, NULL);
    if (!runner)
        return false;
    want_locks(runner, pool, starts);
    bool is_known = csl_lock_watch_read(runner, locks);
    csl_runner_unref(runner);
    return is_known;
}

void csl_runner_windows(cistern_pool *pool, csl_windows *windows) {
    csl_runner *runner = find(pool);
    windows->count = 0;
    if (!runner)
        return;
    pthread_mutex_lock(&csl_runners_lock);
    *windows = runner->windows;
    pthread_mutex_unlock(&csl_runners_lock);
    csl_runner_unref(runner);
}
