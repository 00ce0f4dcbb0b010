/* Changing a running pool: its configuration, decisions, pauses and attachments. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sized.h"
#include "engine/attachments.h"
#include "engine/dispatch.h"
#include "engine/targets.h"
#include "engine/witness.h"

enum {
    MAX_WARM_STATEMENTS = 1024
};

bool cistern_pool_configure(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    bool ok = cistern_pool_start(pool, error) && pool->hooks->check(pool, options, false, error) &&
              cs_configure(pool, options, error) && pool->hooks->follow(pool, error);
    cs_loop_run_ready();
    return ok;
}

bool cistern_pool_decide(cistern_pool *pool, const cistern_options *decision, const char *reason,
                         cistern_error **error) {
    if (decision && !pool->hooks->check(pool, decision, true, error))
        return false;
    cs_lock(pool);
    bool ok = cs_pool_decide(pool->logic, decision, reason, cs_now(), error);
    if (ok) {
        CS_WITNESS(pool, decision_locked, reason);
        pool->hooks->follow_decision_locked(pool);
    }
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return ok;
}

bool cistern_pool_override(cistern_pool *pool, const cistern_options *sizes, double duration,
                           const char *reason, cistern_error **error) {
    if (!cistern_pool_start(pool, error))
        return false;
    cs_lock(pool);
    bool ok = cs_pool_override(pool->logic, sizes, cs_from_seconds(duration), reason, cs_now(), error);
    if (ok)
        CS_WITNESS(pool, action_locked,
                   &(cs_action){sizes ? "override" : "end_override", reason, sizes, .duration = duration});
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return ok;
}

void cistern_pool_pause(cistern_pool *pool, bool paused) {
    cs_lock(pool);
    cs_pool_pause(pool->logic, paused, cs_now());
    CS_WITNESS(pool, action_locked, &(cs_action){.name = paused ? "pause" : "resume"});
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
}

bool cistern_pool_fleet_params(cistern_pool *pool, char **params) {
    cs_lock(pool);
    *params = pool->fleet_params ? strdup(pool->fleet_params) : NULL;
    bool ok = *params || !pool->fleet_params;
    cs_unlock(pool);
    return ok;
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

bool cistern_pool_attach(cistern_pool *pool, const cistern_attachment *attachment, cistern_error **error) {
    attachment = cs_sized_read(attachment, &(cistern_attachment){0}, sizeof *attachment);
    if (!attachment->kind)
        return cs_fail(error, CISTERN_INVALID, "an attachment needs a kind");
    if (!cistern_pool_start(pool, error))
        return false;
    pthread_mutex_lock(&pool->control);
    bool ok = cs_attach(pool, attachment, error);
    pthread_mutex_unlock(&pool->control);
    return ok;
}

bool cistern_pool_visit(cistern_pool *pool, const char *kind, void (*visit)(void *context, void *argument),
                        void *argument) {
    cistern_pool_start(pool, NULL);
    pthread_mutex_lock(&pool->control);
    cs_attached *attached = cs_find_attachment(pool, kind);
    if (attached)
        visit(attached->attachment.context, argument);
    pthread_mutex_unlock(&pool->control);
    return attached != NULL;
}
