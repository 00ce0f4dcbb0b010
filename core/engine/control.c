/* Changing a running pool: its configuration, decisions and pauses. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/engine.h"
#include "options/options.h"

enum {
    MAX_WARM_STATEMENTS = 1024
};

static cs_target *target_of(const cistern_pool *pool, const cs_settings *settings, const cs_target *earlier,
                            cistern_error **error) {
    cs_target_parts parts = {settings->url,  settings->host,     settings->port, settings->database,
                             settings->user, settings->password, pool->name,     settings->tls_optional};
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

cs_target *cs_target_for_locked(const cistern_pool *pool, cistern_error **error) {
    cs_target *target = target_of(pool, pool->settings, NULL, error);
    if (target && (!target->connect_timeout || apply_locked(pool, NULL, target, error)))
        return target;
    cs_target_unref(target);
    return NULL;
}

void cs_adopt_target_locked(cistern_pool *pool, cs_target *target) {
    if (target->connect_timeout != pool->target->connect_timeout)
        apply_locked(pool, NULL, target, NULL);
    cs_target_unref(pool->target);
    pool->target = target;
}

/* New credentials are only a candidate until a connect proves them, so wrong ones cost no connection. */
static void propose_locked(cistern_pool *pool, cs_target *target, cs_time now) {
    cs_target_unref(pool->candidate);
    pool->candidate = NULL;
    if (cs_target_equal(target, pool->target)) {
        cs_target_unref(target);
    } else if (!pool->started) {
        cs_adopt_target_locked(pool, target);
    } else {
        pool->candidate = target;
        pool->candidate_due = now;
        pool->candidate_is_new = true;
        cs_wake_manager_locked(pool, now);
    }
}

/* It takes over `target`, which may be NULL. */
static bool configure_locked(cistern_pool *pool, const cistern_options *options, cs_target *target,
                             cistern_error **error) {
    char *old_sql = strdup(pool->settings->init_sql ? pool->settings->init_sql : "");
    bool ok = pool->closing ? cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name)
              : old_sql     ? apply_locked(pool, options, NULL, error)
                            : cs_fail_memory(error);
    if (ok && target) {
        pool->moves++;
        propose_locked(pool, target, cs_now());
    } else {
        cs_target_unref(target);
    }
    if (ok && old_sql && strcmp(old_sql, pool->settings->init_sql ? pool->settings->init_sql : "") != 0)
        cs_pool_replace_all(pool->logic, NULL, cs_now());
    free(old_sql);
    return ok;
}

/* It leaves the lock while files are read, and starts again if another change came meanwhile. */
static cs_target *next_target_locked(cistern_pool *pool, const cistern_options *options,
                                     cistern_error **error) {
    for (;;) {
        uint64_t moves = pool->moves;
        cistern_options *configured = cs_pool_configured(pool->logic);
        cs_target *earlier = cs_target_ref(pool->target), *target = NULL;
        cs_unlock(pool);
        cistern_options *merged = configured ? cs_options_merge(configured, options) : NULL;
        if (merged)
            target = target_of(pool, cs_options_values(merged), earlier, error);
        else
            cs_fail_memory(error);
        cistern_options_free(merged);
        cistern_options_free(configured);
        cs_target_unref(earlier);
        cs_lock(pool);
        if (!target || moves == pool->moves)
            return target;
        cs_target_unref(target);
    }
}

bool cistern_pool_configure(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    if (!cs_ensure_started(pool, error))
        return false;
    cs_lock(pool);
    bool moves = cs_options_names_target(options) && !pool->closing;
    cs_target *target = moves ? next_target_locked(pool, options, error) : NULL;
    bool ok = (target || !moves) && configure_locked(pool, options, target, error);
    cs_unlock_and_settle(pool);
    return ok;
}

cistern_error *cs_follow_files(cistern_pool *pool) {
    cs_lock(pool);
    uint64_t moves = pool->moves;
    cs_target *latest = cs_target_ref(pool->candidate ? pool->candidate : pool->target);
    cs_unlock(pool);
    cistern_error *cause = NULL, *problem = NULL;
    cs_target *fresh = cs_target_reread(latest, &cause);
    if (cause)
        cs_fail(&problem, CISTERN_UNAVAILABLE, "the service keeps its last values: %s",
                cistern_error_message(cause));
    cistern_error_free(cause);
    cs_target_unref(latest);
    if (!fresh)
        return problem;
    cs_lock(pool);
    if (moves == pool->moves)
        configure_locked(pool, NULL, fresh, NULL);
    else
        cs_target_unref(fresh);
    cs_unlock(pool);
    return problem;
}

bool cistern_pool_decide(cistern_pool *pool, const cistern_options *decision, const char *reason,
                         cistern_error **error) {
    cs_lock(pool);
    bool ok = cs_pool_decide(pool->logic, decision, reason, cs_now(), error);
    cs_unlock_and_settle(pool);
    return ok;
}

bool cistern_pool_override(cistern_pool *pool, const cistern_options *sizes, double duration,
                           const char *reason, cistern_error **error) {
    if (!cs_ensure_started(pool, error))
        return false;
    cs_lock(pool);
    bool ok = cs_pool_override(pool->logic, sizes, cs_from_seconds(duration), reason, cs_now(), error);
    cs_unlock_and_settle(pool);
    return ok;
}

void cistern_pool_pause(cistern_pool *pool, bool paused) {
    cs_lock(pool);
    cs_pool_pause(pool->logic, paused, cs_now());
    cs_unlock_and_settle(pool);
}

static bool warm_locked(cistern_pool *pool, const char *sql, cistern_error **error) {
    for (size_t i = 0; i < pool->warm_count; i++) {
        if (strcmp(pool->warm[i], sql) == 0)
            return true;
    }
    if (pool->warm_count == MAX_WARM_STATEMENTS)
        return cs_fail(error, CISTERN_INVALID, "a pool warms at most %d statements", MAX_WARM_STATEMENTS);
    char **warm = reallocarray(pool->warm, pool->warm_count + 1, sizeof *warm);
    if (!warm)
        return cs_fail_memory(error);
    pool->warm = warm;
    warm[pool->warm_count] = strdup(sql);
    return warm[pool->warm_count] ? ++pool->warm_count : cs_fail_memory(error);
}

bool cistern_pool_warm(cistern_pool *pool, const char *sql, cistern_error **error) {
    cs_lock(pool);
    bool ok = warm_locked(pool, sql, error);
    cs_unlock(pool);
    return ok;
}
