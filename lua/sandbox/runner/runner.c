/* Attaches a runner to a pool, changes its settings and reads its records. This runs on callers' threads. */
#include "sandbox/runner/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "base/thread.h"

#define KIND "policy"
#define SHORTEST_INTERVAL 0.001
#define LONGEST_INTERVAL 86400.0

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void csl_runners_lock(void) {
    pthread_mutex_lock(&lock);
}

void csl_runners_unlock(void) {
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    cistern_hold_over_forks(csl_runners_lock, csl_runners_unlock);
}

void csl_runner_wait_locked(csl_runner *runner, double until) {
    cs_cond_wait_until(&runner->changed, &lock, cs_from_seconds(until));
}

static void wake_locked(csl_runner *runner) {
    runner->version++;
    if (runner->started_in == getpid())
        pthread_cond_signal(&runner->changed);
}

void csl_runner_unref(csl_runner *runner) {
    csl_runners_lock();
    bool last = --runner->references == 0;
    csl_runners_unlock();
    if (!last)
        return;
    if (runner->started_in == getpid())
        pthread_cond_destroy(&runner->changed);
    if (runner->workers)
        cistern_workers_unref(runner->workers);
    csl_policy_free(runner->incoming);
    csl_script_clear(&runner->script);
    free(runner->params);
    free(runner);
}

/* ---- The attachment ---- */

static bool start(void *context, cistern_pool *pool, cistern_error **error) {
    csl_runner *runner = context;
    csl_runners_lock();
    cs_cond_init(&runner->changed);
    runner->started_in = getpid();
    runner->references++;
    runner->decisions = runner->status.runs = 0;
    /* One that was loaded before a fork has the same random numbers in every child. */
    csl_policy *inherited = runner->incoming;
    runner->incoming = NULL;
    csl_runners_unlock();
    csl_policy_free(inherited);
    if (csl_runner_start_thread(runner, pool, error))
        return true;
    csl_runner_unref(runner);
    return false;
}

static void stop(void *context, bool started) {
    (void)started;
    csl_runner *runner = context;
    csl_runners_lock();
    runner->stopping = true;
    wake_locked(runner);
    csl_runners_unlock();
    csl_runner_unref(runner);
}

static void take_reference(void *context, void *argument) {
    csl_runner *runner = context;
    csl_runners_lock();
    runner->references++;
    csl_runners_unlock();
    *(csl_runner **)argument = runner;
}

static csl_runner *find(cistern_pool *pool) {
    csl_runner *runner = NULL;
    cistern_pool_visit(pool, KIND, take_reference, (void *)&runner);
    return runner;
}

static csl_runner *attach(cistern_pool *pool, cistern_error **error) {
    csl_runner *runner = calloc(1, sizeof *runner);
    if (!runner) {
        cs_fail_memory(error);
        return NULL;
    }
    runner->references = 2;
    runner->decided_min = runner->decided_max = CISTERN_KEEP;
    cistern_attachment attachment =
        CISTERN_INIT(cistern_attachment, .kind = KIND, .context = runner, .start = start, .stop = stop);
    if (cistern_pool_attach(pool, &attachment, error))
        return runner;
    free(runner);
    return NULL;
}

/* ---- Scripts ---- */

double csl_unix_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

csl_policy *csl_runner_load(const csl_script *script, cistern_error **error) {
    uint64_t seed = (uint64_t)cs_now() ^ (uint64_t)getpid() << 32;
    return csl_policy_load(
        script, &(csl_policy_setup){.seed = seed, .time = csl_unix_time(), .supervise = true}, error);
}

csl_policy *csl_runner_load_file(const char *path, cistern_error **error) {
    csl_script script;
    if (!csl_script_read(&script, path, error))
        return NULL;
    csl_policy *policy = csl_runner_load(&script, error);
    csl_script_clear(&script);
    return policy;
}

bool csl_runner_publish(csl_runner *runner, csl_policy *policy, const uint64_t *version) {
    csl_script script;
    csl_windows windows;
    double now = csl_unix_time();
    csl_policy_windows(policy, now, &windows, NULL);
    bool copied = csl_script_copy(&script, csl_policy_script(policy), NULL);
    csl_policy *dropped = version ? NULL : policy;

    csl_runners_lock();
    bool published = copied && (!version || *version == runner->version);
    if (published) {
        csl_script old = runner->script;
        runner->script = script;
        script = old;
        runner->windows = windows;
        runner->status.loaded_at = now;
        runner->status.error[0] = '\0';
        memcpy(runner->status.hash, runner->script.hash, sizeof runner->status.hash);
    }
    if (published && !version) {
        dropped = runner->incoming;
        runner->incoming = policy;
        wake_locked(runner);
    }
    csl_runners_unlock();

    csl_script_clear(&script);
    csl_policy_free(dropped);
    return published;
}

void csl_report_policy_error(cistern_pool *pool, const char *message) {
    cistern_pool_emit(pool, CISTERN_EVENT_POLICY_ERROR, &(cistern_field){"message", message, 0}, 1);
}

/* ---- Changes ---- */

/* The process may change its directory later. Links are left alone, since they may be pointed elsewhere. */
static bool make_absolute(const char *path, char *to, size_t size, cistern_error **error) {
    char *directory = path[0] == '/' ? NULL : getcwd(NULL, 0);
    int length = snprintf(to, size, "%s%s%s", directory ? directory : "", directory ? "/" : "", path);
    free(directory);
    return (size_t)length < size || cs_fail(error, CISTERN_INVALID, "the policy's path is too long");
}

/* What a change replaced, to be released once the lock is. */
typedef struct {
    char *params;
    cistern_workers *workers;
    csl_script script;
    csl_policy *incoming;
} leftovers;

static void apply_locked(csl_runner *runner, const cistern_policy_settings *settings, unsigned named,
                         const char *path, leftovers *swap) {
    if (named & CSL_SET_INTERVAL)
        runner->interval = runner->status.interval = settings->interval;
    if (named & CSL_SET_DRY_RUN)
        runner->status.dry_run = settings->dry_run;
    if (named & CSL_SET_FALLBACK)
        runner->status.fallback = settings->fallback;
    if (named & CSL_SET_PARAMS) {
        char *old = runner->params;
        runner->params = swap->params;
        swap->params = old;
    }
    if (named & CSL_SET_WORKERS) {
        cistern_workers *old = runner->workers;
        runner->workers = swap->workers;
        swap->workers = old;
    }
    if (named & CSL_SET_PATH)
        cs_text_copy(runner->status.path, sizeof runner->status.path, path);
    if (!runner->status.path[0]) {
        swap->script = runner->script;
        swap->incoming = runner->incoming;
        runner->script = (csl_script){0};
        runner->incoming = NULL;
        runner->windows.count = 0;
        runner->status.hash[0] = runner->status.error[0] = '\0';
    }
    wake_locked(runner);
}

static bool change(csl_runner *runner, cistern_pool *pool, const cistern_policy_settings *settings,
                   unsigned named, csl_policy **policy, const char *problem, cistern_error **error) {
    char path[sizeof runner->status.path] = "";
    leftovers swap = {0};
    if (settings->path && !make_absolute(settings->path, path, sizeof path, error))
        return false;
    if (settings->params && !(swap.params = strdup(settings->params)))
        return cs_fail_memory(error);
    if (settings->workers)
        swap.workers = cistern_workers_ref(settings->workers);

    csl_runners_lock();
    bool is_new = *policy && (strcmp(path, runner->status.path) != 0 ||
                              strcmp(csl_policy_script(*policy)->hash, runner->status.hash) != 0);
    apply_locked(runner, settings, named, path, &swap);
    if (problem)
        cs_text_copy(runner->status.error, sizeof runner->status.error, problem);
    csl_runners_unlock();

    /* The thread withdraws them too, in case it is about to apply one. This is so the caller sees it done. */
    if (swap.script.text)
        cistern_pool_decide(pool, NULL, "the policy was removed", NULL);
    if (problem)
        csl_report_policy_error(pool, problem);
    if (swap.workers)
        cistern_workers_unref(swap.workers);
    free(swap.params);
    csl_script_clear(&swap.script);
    csl_policy_free(swap.incoming);
    if (!is_new)
        return true;
    csl_policy *taken = *policy;
    *policy = NULL;
    return csl_runner_publish(runner, taken, NULL) || cs_fail_memory(error);
}

bool csl_runner_change(cistern_pool *pool, const cistern_policy_settings *settings, unsigned named,
                       csl_policy *policy, const char *problem, cistern_error **error) {
    csl_runner *runner = find(pool);
    bool sets_nothing = !settings->path && !settings->params && !settings->workers &&
                        settings->interval == 0 && !settings->dry_run && !settings->fallback;
    if (!runner && sets_nothing)
        return true;
    if (!runner)
        runner = attach(pool, error);
    bool ok = runner && change(runner, pool, settings, named, &policy, problem, error);
    if (runner)
        csl_runner_unref(runner);
    csl_policy_free(policy);
    return ok;
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

bool cistern_pool_set_policy(cistern_pool *pool, const cistern_policy_settings *given,
                             cistern_error **error) {
    cistern_policy_settings settings = {0};
    if (given)
        memcpy(&settings, given, smaller(given->size, sizeof settings));
    if (settings.interval != 0 &&
        !(settings.interval >= SHORTEST_INTERVAL && settings.interval <= LONGEST_INTERVAL))
        return cs_fail(error, CISTERN_INVALID, "a policy's interval must be 0, or from 1 ms to a day");
    if (settings.params && !csl_policy_check_params(settings.params, error))
        return false;
    cistern_error *problem = NULL;
    csl_policy *policy = settings.path ? csl_runner_load_file(settings.path, &problem) : NULL;
    if (problem && !settings.fallback)
        return cs_fail_with(error, problem);
    bool ok = csl_runner_change(pool, &settings, CSL_SET_ALL, policy,
                                problem ? cistern_error_message(problem) : NULL, error);
    cistern_error_free(problem);
    return ok;
}

bool cistern_pool_reload_policy(cistern_pool *pool, cistern_error **error) {
    cistern_policy_status status = {.size = sizeof status};
    csl_runner *runner = cistern_pool_policy_status(pool, &status) && status.path[0] ? find(pool) : NULL;
    if (!runner)
        return cs_fail(error, CISTERN_INVALID, "the pool \"%s\" has no policy", cistern_pool_name(pool));
    csl_policy *policy = csl_runner_load_file(status.path, error);
    bool ok = policy && (csl_runner_publish(runner, policy, NULL) || cs_fail_memory(error));
    csl_runner_unref(runner);
    return ok;
}

/* ---- Records ---- */

bool cistern_pool_policy_status(cistern_pool *pool, cistern_policy_status *status) {
    csl_runner *runner = find(pool);
    if (!runner)
        return false;
    size_t size = smaller(status->size, sizeof *status);
    csl_runners_lock();
    memcpy(status, &runner->status, size);
    csl_runners_unlock();
    status->size = size;
    csl_runner_unref(runner);
    return true;
}

size_t cistern_pool_decisions(cistern_pool *pool, cistern_policy_decision *out, size_t capacity) {
    csl_runner *runner = capacity > 0 ? find(pool) : NULL;
    if (!runner)
        return 0;
    size_t stride = out->size;
    csl_runners_lock();
    size_t count = smaller(smaller(capacity, CISTERN_POLICY_DECISIONS), runner->decisions);
    for (size_t i = 0; i < count; i++) {
        cistern_policy_decision entry =
            runner->history[(runner->decisions - count + i) % CISTERN_POLICY_DECISIONS];
        entry.size = stride;
        memcpy((char *)out + i * stride, &entry, smaller(stride, sizeof entry));
    }
    csl_runners_unlock();
    csl_runner_unref(runner);
    return count;
}

void csl_runner_windows(cistern_pool *pool, csl_windows *windows) {
    csl_runner *runner = find(pool);
    windows->count = 0;
    if (!runner)
        return;
    csl_runners_lock();
    *windows = runner->windows;
    csl_runners_unlock();
    csl_runner_unref(runner);
}
