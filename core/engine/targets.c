#include "engine/targets.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/outbox.h"
#include "engine/witness.h"
#include "options/options.h"

#define PROBE_INTERVAL (2 * CS_SECOND)

static cs_target *target_of(const cistern_pool *pool, const cs_settings *settings, const cs_target *earlier,
                            const cs_target *primary, cistern_error **error) {
    cs_target_parts parts = {settings->url,      settings->host,         settings->port,
                             settings->database, settings->user,         settings->password,
                             pool->name,         settings->tls_optional, primary};
    return cs_target_new(&parts, earlier, error);
}

/* Changes the options, and the connect_timeout that `target` implies. Either may be NULL. */
static bool apply_locked(const cistern_pool *pool, const cistern_options *options, const cs_target *target,
                         cistern_error **error) {
    cistern_options *changes = cs_options_merge(NULL, options);
    if (!changes)
        return cs_fail_memory(error);
    if (target)
        cs_options_imply_timeout(changes, target->connect_timeout);
    bool ok = cs_pool_configure(pool->logic, changes, cs_now(), error);
    cistern_options_free(changes);
    return ok;
}

bool cs_set_first_target(cistern_pool *pool, cistern_error **error) {
    cs_target *target = pool->targets.current =
        target_of(pool, pool->settings, NULL, pool->targets.primary, error);
    return target && (!target->connect_timeout || apply_locked(pool, NULL, target, error));
}

/* ---- The candidate ---- */

void cs_adopt_candidate_locked(cistern_pool *pool) {
    cs_targets *targets = &pool->targets;
    if (targets->candidate->connect_timeout != targets->current->connect_timeout)
        apply_locked(pool, NULL, targets->candidate, NULL);
    cs_target_unref(targets->current);
    targets->current = targets->candidate;
    targets->candidate = NULL;
}

cs_time cs_probe_candidate_locked(cistern_pool *pool, cs_time now) {
    cs_targets *targets = &pool->targets;
    if (!targets->candidate || pool->closing)
        return CS_NEVER;
    cs_time awaited_until = cs_login_awaited_until_locked(pool, now);
    if (now < awaited_until)
        return awaited_until;
    if (now >= targets->candidate_due && now >= targets->probe_due) {
        targets->probe_due = now + PROBE_INTERVAL;
        cs_pool_probe(pool->logic, now);
    }
    return targets->probe_due > targets->candidate_due ? targets->probe_due : targets->candidate_due;
}

static void propose_locked(cistern_pool *pool, cs_target *target, cs_time now) {
    cs_targets *targets = &pool->targets;
    targets->proposals++;
    /* Its trial goes on, or a program that repeats itself faster than a connect takes would never move. */
    if (targets->candidate && cs_target_equal(target, targets->candidate))
        return;
    cs_target_unref(targets->candidate);
    targets->candidate = cs_target_equal(target, targets->current) ? NULL : cs_target_ref(target);
    targets->candidate_due = targets->probe_due = now;
    if (targets->candidate && pool->started) {
        cs_renew_login_locked(pool, now); /* another server may want another password */
        cs_wake_manager_locked(pool, now);
    } else if (targets->candidate) {
        cs_adopt_candidate_locked(pool);
    }
}

/* ---- Changes ---- */

/* Either of `options` and `target` may be NULL. */
static bool configure_locked(cistern_pool *pool, const cistern_options *options, cs_target *target,
                             cistern_error **error) {
    if (pool->closing)
        return cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    char *old_sql = strdup(pool->settings->init_sql ? pool->settings->init_sql : "");
    if (!old_sql)
        return cs_fail_memory(error);
    bool ok = apply_locked(pool, options, NULL, error);
    if (ok && options && pool->witness)
        pool->witness->hooks->settings_locked(pool->witness);
    if (ok && options && pool->started)
        pool->hooks->follow_settings_locked(pool);
    if (ok && target)
        propose_locked(pool, target, cs_now());
    if (ok && strcmp(old_sql, pool->settings->init_sql ? pool->settings->init_sql : "") != 0)
        cs_pool_replace_all(pool->logic, NULL, cs_now());
    free(old_sql);
    return ok;
}

/* Where the pool would connect with `options`, as of that many proposals. It may read files. */
static cs_target *next_target(cistern_pool *pool, const cistern_options *options, uint64_t *proposals,
                              cistern_error **error) {
    cs_lock(pool);
    *proposals = pool->targets.proposals;
    cistern_options *configured = cs_pool_configured(pool->logic);
    cs_target *earlier = cs_target_ref(pool->targets.current), *target = NULL;
    cs_target *primary = cs_target_ref(pool->targets.primary);
    cs_unlock(pool);
    cistern_options *merged = configured ? cs_options_merge(configured, options) : NULL;
    if (merged)
        target = target_of(pool, cs_options_values(merged), earlier, primary, error);
    else
        cs_fail_memory(error);
    cistern_options_free(merged);
    cistern_options_free(configured);
    cs_target_unref(earlier);
    cs_target_unref(primary);
    return target;
}

bool cs_configure(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    bool ok = false;
    cs_login_source *source;
    if (!cs_source_from_options(options, &source, error))
        return false;
    /* It starts again if another target was proposed while it read files. */
    for (bool overtaken = true; overtaken;) {
        uint64_t proposals = 0;
        bool moves = cs_options_names_target(options) && !pool->closing;
        cs_target *target = moves ? next_target(pool, options, &proposals, error) : NULL;
        if (moves && !target)
            break;
        cs_lock(pool);
        overtaken = moves && proposals != pool->targets.proposals;
        ok = !overtaken && configure_locked(pool, options, target, error);
        if (ok && cs_options_credentials(options))
            cs_swap_source_locked(pool, &source);
        cs_unlock_and_dispatch(pool);
        cs_target_unref(target);
    }
    cs_login_source_unref(source);
    return ok;
}

cistern_error *cs_follow_files(cistern_pool *pool) {
    cs_lock(pool);
    uint64_t proposals = pool->targets.proposals;
    cs_target *latest =
        cs_target_ref(pool->targets.candidate ? pool->targets.candidate : pool->targets.current);
    cs_unlock(pool);
    cistern_error *problem = NULL;
    cs_target *fresh = cs_target_reread(latest, &problem);
    if (problem)
        cs_error_reword(problem, "the service keeps its last values: %s", cistern_error_message(problem));
    cs_target_unref(latest);
    if (!fresh)
        return problem;
    cs_lock(pool);
    if (proposals == pool->targets.proposals)
        configure_locked(pool, NULL, fresh, NULL);
    cs_unlock_and_dispatch(pool);
    cs_target_unref(fresh);
    return problem;
}
