/* Follows edits to a policy's file. A broken or missing file is reported once, and the old script goes on. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/time.h"
#include "sandbox/runner/state.h"

/* A changed file must read the same twice, this far apart, so that one being written is left alone. */
#define STABLE_FOR 0.25
#define REMIND_EVERY 30.0 /* that there is no script at all */

static void note_problem(csl_thread *thread, const char *problem, double now) {
    thread->file.next_reminder = now + REMIND_EVERY;
    /* A server's worker may lack the rights of the process that loaded the script. That is no fault. */
    if (thread->policy && !thread->file.was_readable && access(thread->path, R_OK) != 0 && errno == EACCES) {
        char line[CISTERN_TEXT_SIZE + sizeof thread->file.problem];
        (void)snprintf(line, sizeof line, "%s; this process will not see edits to it", problem);
        csl_emit_message(thread->pool, CISTERN_EVENT_POLICY_LOG, line);
        thread->file.problem[0] = '\0';
        return;
    }
    cs_text_copy(thread->file.problem, sizeof thread->file.problem, problem);
    csl_thread_report(thread, problem);
}

/* Frees the policy if a caller has changed the settings meanwhile, since that outranks the edit. */
static csl_policy *publish(const csl_thread *thread, csl_policy *policy) {
    csl_windows windows;
    csl_policy_windows(policy, cs_unix_time(), &windows, NULL);
    pthread_mutex_lock(&csl_runners_lock);
    bool is_current = thread->version == thread->runner->version;
    if (is_current)
        csl_runner_use_locked(thread->runner, csl_policy_script(policy), &windows);
    pthread_mutex_unlock(&csl_runners_lock);
    csl_record_script(thread->runner, thread->pool);
    if (is_current)
        return policy;
    csl_policy_free(policy);
    return NULL;
}

csl_policy *csl_reload_if_edited(csl_thread *thread, double now) {
    cistern_error *error = NULL;
    csl_script *script = csl_script_read(thread->path, &error);
    const char *identity = script ? script->hash : cistern_error_message(error);
    uint64_t seen = cs_text_hash(identity, strlen(identity));
    if (seen != thread->file.seen)
        thread->file.stable_at = now + STABLE_FOR;
    thread->file.seen = seen;
    thread->file.was_readable |= script != NULL;

    csl_policy *policy = NULL;
    if (script && thread->policy && strcmp(script->hash, csl_policy_script(thread->policy)->hash) == 0) {
        thread->file.problem[0] = '\0';
        thread->file.acted_on = seen;
    } else if (now < thread->file.stable_at) {
        thread->next_poll = thread->file.stable_at;
    } else if (seen != thread->file.acted_on) {
        policy = script ? csl_policy_load(script, csl_live_setup(), &error) : NULL;
        policy = csl_keep_if_suited(policy, thread->pool, thread->workers != NULL, &error);
        if (!policy) {
            thread->file.acted_on = seen;
            note_problem(thread, cistern_error_message(error), now);
        }
    } else if (!thread->policy && now >= thread->file.next_reminder) {
        thread->file.next_reminder = now + REMIND_EVERY;
        csl_emit_message(thread->pool, CISTERN_EVENT_POLICY_ERROR, thread->file.problem);
    }
    cistern_error_free(error);
    csl_script_unref(script);
    return policy ? publish(thread, policy) : NULL;
}
