/* The runners' lock, and the steps that callers and the parts of the thread have in common. */
#include "sandbox/runner/state.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/time.h"

pthread_mutex_t csl_runners_lock = PTHREAD_MUTEX_INITIALIZER;

static void before_fork(void) {
    pthread_mutex_lock(&csl_runners_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&csl_runners_lock);
}

__attribute__((constructor)) static void hold_over_forks(void) {
    cistern_hold_over_forks(before_fork, after_fork);
}

void csl_runner_unref(csl_runner *runner) {
    if (!runner || atomic_fetch_sub(&runner->references, 1) > 1)
        return;
    if (runner->started_in == getpid())
        pthread_cond_destroy(&runner->changed);
    cistern_workers_unref(runner->workers);
    csl_script_unref(runner->script);
    csl_policy_free(runner->incoming);
    free(runner->params);
    free(runner->server_params);
    free(runner);
}

void csl_runner_use_locked(csl_runner *runner, csl_script *script, const csl_windows *windows) {
    csl_script_unref(runner->script);
    runner->script = csl_script_ref(script);
    runner->windows = *windows;
    runner->status.error[0] = runner->status.window[0] = '\0';
    runner->status.error_is_private = runner->status.edit_failed = false;
    cs_text_copy(runner->status.hash, sizeof runner->status.hash, script ? script->hash : NULL);
    if (script)
        runner->status.loaded_at = cs_unix_time();
}

csl_policy *csl_keep_if_suited(csl_policy *policy, cistern_pool *pool, bool has_workers,
                               cistern_error **error) {
    cistern_options *configured = policy ? cistern_pool_configured(pool) : NULL;
    csl_pool_traits traits = {.configured = configured, .has_workers = has_workers};
    if (configured && !csl_policy_suits(policy, cs_unix_time(), &traits, error)) {
        csl_policy_free(policy);
        policy = NULL;
    }
    cistern_options_free(configured);
    return policy;
}

static bool copy_text(char **to, const char *from) {
    return !from || (*to = strdup(from));
}

bool csl_params_copy(csl_params *params, csl_runner *runner, cistern_pool *pool) {
    *params = (csl_params){0};
    bool ok = cistern_pool_fleet_params(pool, &params->fleet);
    pthread_mutex_lock(&csl_runners_lock);
    ok = ok && (!runner || (copy_text(&params->configured, runner->params) &&
                            copy_text(&params->server, runner->server_params)));
    pthread_mutex_unlock(&csl_runners_lock);
    if (!ok)
        csl_params_clear(params);
    return ok;
}

/* The pool's lock cannot be taken under the runners', so it is told again if that changed meanwhile. */
void csl_record_script(csl_runner *runner, cistern_pool *pool) {
    const cistern_policy_status *status = &runner->status;
    char path[sizeof status->path], hash[sizeof status->hash];
    pthread_mutex_lock(&csl_runners_lock);
    do {
        memcpy(path, status->path, sizeof path);
        memcpy(hash, status->hash, sizeof hash);
        pthread_mutex_unlock(&csl_runners_lock);
        cistern_pool_record_policy(pool, *hash ? path : NULL, hash);
        pthread_mutex_lock(&csl_runners_lock);
    } while (strcmp(path, status->path) != 0 || strcmp(hash, status->hash) != 0);
    pthread_mutex_unlock(&csl_runners_lock);
}

void csl_emit_message(cistern_pool *pool, cistern_event_type type, const char *message) {
    cistern_pool_emit(pool, type, &(cistern_field){"message", message, 0}, 1);
}

void csl_thread_show_problem(const csl_thread *thread, const char *problem) {
    csl_runner *runner = thread->runner;
    bool is_private = csl_problem_is_private(thread, problem);
    bool window_is_private = thread->policy && csl_text_is_private(thread, thread->window);
    pthread_mutex_lock(&csl_runners_lock);
    if (thread->version == runner->version) {
        cs_text_copy(runner->status.error, sizeof runner->status.error, problem);
        runner->status.error_is_private = is_private;
        runner->status.edit_failed = thread->policy && thread->file.problem[0];
        cs_text_copy(runner->status.window, sizeof runner->status.window, thread->window);
        runner->status.window_is_private = window_is_private;
    }
    pthread_mutex_unlock(&csl_runners_lock);
}

void csl_thread_report(const csl_thread *thread, const char *problem) {
    csl_thread_show_problem(thread, problem);
    csl_record_run(thread, problem);
    csl_emit_message(thread->pool, CISTERN_EVENT_POLICY_ERROR, problem);
}
