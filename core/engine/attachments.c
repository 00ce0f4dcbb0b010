#include "engine/attachments.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/outbox.h"
#include "engine/witness.h"

static bool is_policy(const cistern_attachment *attachment) {
    return strcmp(attachment->kind, "policy") == 0;
}

cs_attached *cs_find_attachment(cistern_pool *pool, const char *kind) {
    for (cs_attached *at = pool->attached; at < pool->attached + CS_MAX_ATTACHMENTS; at++) {
        const char *found = at->attachment.kind;
        if (found && kind ? strcmp(found, kind) == 0 : found == kind)
            return at;
    }
    return NULL;
}

static void stop(cs_attached *attached) {
    if (attached->attachment.stop)
        attached->attachment.stop(attached->attachment.context, attached->started);
    *attached = (cs_attached){0};
}

/* A pool whose policy cannot start still serves, on its configured sizes. */
void cs_start_attachments(cistern_pool *pool) {
    for (cs_attached *at = pool->attached; at < pool->attached + CS_MAX_ATTACHMENTS; at++) {
        cistern_error *error = NULL;
        if (!at->attachment.kind ||
            (at->started = at->attachment.start(at->attachment.context, pool, &error)))
            continue;
        cistern_field message = {"message", error ? cistern_error_message(error) : at->attachment.kind, 0};
        cistern_pool_emit(
            pool, is_policy(&at->attachment) ? CISTERN_EVENT_POLICY_ERROR : CISTERN_EVENT_CONNECT_ERROR,
            &message, 1);
        cistern_error_free(error);
    }
}

void cs_stop_attachments(cistern_pool *pool) {
    for (size_t i = 0; i < CS_MAX_ATTACHMENTS; i++)
        stop(&pool->attached[i]);
}

void cs_set_fleet_params(cistern_pool *pool, char *params) {
    cs_lock(pool);
    char *old = pool->fleet_params;
    bool differs = old && params ? strcmp(old, params) != 0 : old != params;
    pool->fleet_params = params;
    if (differs && !pool->closing && pool->settings->budget_name)
        CS_WITNESS(pool, action_locked,
                   &(cs_action){.name = params && strcmp(params, "{}") != 0 ? "set_params" : "reset_params"});
    cs_unlock(pool);
    free(old);
    for (cs_attached *at = pool->attached; differs && at < pool->attached + CS_MAX_ATTACHMENTS; at++)
        if (at->attachment.params_changed)
            at->attachment.params_changed(at->attachment.context);
}

bool cs_accepts_fleet_params(cistern_pool *pool) {
    bool accepts = true;
    for (cs_attached *at = pool->attached; accepts && at < pool->attached + CS_MAX_ATTACHMENTS; at++)
        if (pool->fleet_params && at->attachment.accepts_params)
            accepts = at->attachment.accepts_params(at->attachment.context, pool->fleet_params);
    return accepts;
}

bool cs_attach(cistern_pool *pool, const cistern_attachment *attachment, cistern_error **error) {
    if (pool->closing)
        return cs_fail(error, CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    cs_attached *place = cs_find_attachment(pool, attachment->kind);
    if (!place && !(place = cs_find_attachment(pool, NULL)))
        return cs_fail(error, CISTERN_INVALID, "a pool takes at most %d attachments", CS_MAX_ATTACHMENTS);
    stop(place);
    bool starts = attachment->start && pool->started;
    bool ok = !starts || attachment->start(attachment->context, pool, error);
    if (ok && attachment->start)
        *place = (cs_attached){*attachment, starts};
    if (is_policy(attachment)) {
        cs_lock(pool);
        pool->has_policy = place->attachment.kind != NULL;
        cs_wake_manager_locked(pool, 0);
        cs_unlock(pool);
    }
    return ok;
}
