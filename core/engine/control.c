/* Changing a running pool: its configuration, decisions and pauses. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/engine.h"
#include "pool/options.h"

enum {
    MAX_WARM_STATEMENTS = 1024
};

cs_target *cs_target_for_locked(const cistern_pool *pool, const cistern_options *options,
                                cistern_error **error) {
    const cs_settings *changes = options ? cs_options_values(options) : pool->settings;
    const cs_settings *tls = cs_options_has(options, "tls_optional") ? changes : pool->settings;
#define LAID_OVER(field) .field = changes->field ? changes->field : pool->settings->field
    cs_target_parts parts = {
        LAID_OVER(url),  LAID_OVER(host),     LAID_OVER(port),           LAID_OVER(database),
        LAID_OVER(user), LAID_OVER(password), .application = pool->name, .tls_optional = tls->tls_optional};
#undef LAID_OVER
    return cs_target_new(&parts, error);
}

/* New credentials are only a candidate until a connect proves them, so wrong ones cost no connection. */
static void propose_locked(cistern_pool *pool, cs_target *target, cs_time now) {
    cs_target_unref(pool->candidate);
    pool->candidate = NULL;
    if (cs_target_equal(target, pool->target)) {
        cs_target_unref(target);
    } else if (!pool->started) {
        cs_target_unref(pool->target);
        pool->target = target;
    } else {
        pool->candidate = target;
        pool->candidate_due = now;
        pool->candidate_is_new = true;
        cs_wake_manager_locked(pool, now);
    }
}

static bool configure_locked(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    if (pool->closing)
        return cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    const cs_settings *changes = cs_options_values(options);
    bool moves = changes->url || changes->host || changes->port || changes->database || changes->user ||
                 changes->password || cs_options_has(options, "tls_optional");
    const char *init_sql = pool->settings->init_sql;
    bool reinitialises = changes->init_sql && strcmp(changes->init_sql, init_sql ? init_sql : "") != 0;
    cs_target *target = moves ? cs_target_for_locked(pool, options, error) : NULL;
    cs_time now = cs_now();
    if ((moves && !target) || !cs_pool_configure(pool->logic, options, now, error)) {
        cs_target_unref(target);
        return false;
    }
    if (target)
        propose_locked(pool, target, now);
    if (reinitialises)
        cs_pool_renew(pool->logic, NULL, now);
    return true;
}

bool cistern_pool_configure(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    if (!cs_ensure_started(pool, error))
        return false;
    cs_lock(pool);
    bool ok = configure_locked(pool, options, error);
    cs_unlock_and_settle(pool);
    return ok;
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
