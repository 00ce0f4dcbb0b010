/* Applies a script's decision to the pool and its workers, and records it if it differs from the last. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "sandbox/runner/state.h"

typedef struct {
    char *text;
    uint64_t fingerprint;
    const csl_thread *thread;
    bool is_private;
} summary;

typedef struct {
    const cistern_options *override;
    bool found;
} conflict;

/* The fingerprint is a sum, since the order of a Lua table's keys means nothing. */
static void add_setting(void *context, const char *client, const char *name, const char *value) {
    summary *sum = context;
    char entry[CISTERN_TEXT_SIZE];
    (void)snprintf(entry, sizeof entry, "%s%s%s%s%s = %s", sum->text[0] ? ", " : "", client ? "clients." : "",
                   client ? client : "", client && name ? "." : "", name ? name : "", name ? value : "{}");
    const char *bare = entry + (sum->text[0] ? 2 : 0);
    sum->fingerprint += cs_text_hash(bare, strlen(bare));
    sum->is_private = sum->is_private || (client && csl_rule_is_private(sum->thread, client));
    size_t used = strlen(sum->text);
    cs_text_copy(sum->text + used, CISTERN_TEXT_SIZE - used, entry);
}

static void add_size(summary *sum, const char *name, int size) {
    char text[16];
    (void)snprintf(text, sizeof text, "%d", size);
    if (size != CISTERN_KEEP)
        add_setting(sum, NULL, name, text);
}

static bool set_size(cistern_options *options, const char *name, int size, cistern_error **error) {
    char text[16];
    (void)snprintf(text, sizeof text, "%d", size);
    return size == CISTERN_KEEP || cistern_options_set(options, name, text, error);
}

/* A new script inherits its predecessor's sizes, so that an edit does not empty a busy pool, and nothing
 * else: it could not know what to undo. */
static bool apply_to_pool(csl_thread *thread, csl_decision *decision, cistern_error **error) {
    csl_runner *runner = thread->runner;
    int min = decision->min != CISTERN_KEEP ? decision->min : runner->decided_min;
    int max = decision->max != CISTERN_KEEP ? decision->max : runner->decided_max;
    if (max != CISTERN_KEEP && min > max)
        min = max = decision->max != CISTERN_KEEP ? max : min;
    if (thread->is_fresh && runner->has_decided) {
        if (!decision->options && !(decision->options = cistern_options_new()))
            return cs_fail_memory(error);
        cistern_options_withdraw_others(decision->options);
        if (!set_size(decision->options, "min", min, error) ||
            !set_size(decision->options, "max", max, error))
            return false;
    }
    const char *reason = decision->reason[0] ? decision->reason : "a new policy";
    if (decision->options && !cistern_pool_decide(thread->pool, decision->options, reason, error))
        return false;
    thread->is_fresh = false;
    runner->has_decided |= decision->options != NULL;
    runner->decided_min = min;
    runner->decided_max = max;
    return true;
}

static void find_conflict(void *context, const char *client, const char *name, const char *value) {
    conflict *search = context;
    const char *held = client ? NULL : cistern_options_get(search->override, name);
    search->found |= held && strcmp(held, value) != 0;
}

/* An override outranks only what it names, and the size that this pushes out of its way. */
static bool is_overridden(cistern_pool *pool, const csl_decision *decision) {
    cistern_options *override = decision->options ? cistern_pool_overriding(pool) : NULL;
    if (!override)
        return false;
    const char *min = cistern_options_get(override, "min"), *max = cistern_options_get(override, "max");
    conflict search = {override,
                       (min && decision->max != CISTERN_KEEP && strtol(min, NULL, 10) > decision->max) ||
                           (max && decision->min != CISTERN_KEEP && strtol(max, NULL, 10) < decision->min)};
    cistern_options_each(decision->options, find_conflict, &search);
    cistern_options_free(override);
    return search.found;
}

static void note_effect(const csl_thread *thread, const csl_decision *decision,
                        cistern_policy_decision *record) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(thread->pool, &stats);
    record->new_min = stats.min;
    record->new_max = stats.max;
    record->overridden = !thread->dry_run && is_overridden(thread->pool, decision);
    record->applied = !thread->dry_run && !record->overridden;
}

bool csl_apply_decision(csl_thread *thread, csl_decision *decision, double time, cistern_error **error) {
    const cistern_stats *now = &thread->after.pool;
    cistern_policy_decision record = {
        .time = time,
        .min = decision->min != CISTERN_KEEP ? decision->min : now->min,
        .max = decision->max != CISTERN_KEEP ? decision->max : now->max,
        .old_min = now->min,
        .old_max = now->max,
    };
    summary sum = {.text = record.settings, .fingerprint = decision->options != NULL, .thread = thread};
    if (decision->options)
        cistern_options_each(decision->options, add_setting, &sum);
    add_size(&sum, "workers.min", decision->workers_min);
    add_size(&sum, "workers.max", decision->workers_max);
    bool differs = sum.fingerprint != 0 && sum.fingerprint != thread->fingerprint;

    if (csl_decides_workers(decision) && !thread->workers)
        return cs_fail(error, CISTERN_INVALID, "it sets workers, and the pool has no `workers` option");
    if (!thread->dry_run && (differs || thread->is_fresh) && !apply_to_pool(thread, decision, error))
        return false;
    if (!differs)
        return true;
    if (!thread->dry_run && csl_decides_workers(decision) &&
        !cistern_workers_decide(thread->workers, decision->workers_min, decision->workers_max,
                                decision->reason, error))
        return false;
    if (thread->dry_run)
        cistern_pool_record_dry_run(thread->pool, decision->options, decision->reason);
    thread->fingerprint = sum.fingerprint;
    note_effect(thread, decision, &record);
    cs_text_copy(record.reason, sizeof record.reason, decision->reason);
    record.is_private = sum.is_private || csl_text_is_private(thread, record.reason);
    pthread_mutex_lock(&csl_runners_lock);
    thread->runner->history[thread->runner->decisions++ % CISTERN_POLICY_DECISIONS] = record;
    pthread_mutex_unlock(&csl_runners_lock);
    return true;
}
