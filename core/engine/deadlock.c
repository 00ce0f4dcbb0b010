/* Whether a call waits for what only its own caller can give up. The host says who waits for what. */
#include "engine/leaks.h"

typedef struct {
    const cs_caller *caller;
    const cistern_wait *waits;
    size_t count;
} question;

/* A lease that is taken back in time ends the wait by itself. */
static const cs_waiter *awaited_locked(const cs_slot *slot, void *context) {
    const question *asked = context;
    const cs_lease *lease = ((const cs_connection *)slot)->lease;
    if (!lease || cs_after(lease->used_at, cs_hold_limit_locked(lease)) < asked->caller->waiter.deadline)
        return NULL;
    for (size_t i = 0; i < asked->count; i++) {
        if (asked->waits[i].conn != lease)
            continue;
        const cs_caller *caller = cs_caller_of(asked->waits[i].call);
        if (caller && caller->call.pool == lease->pool && caller->state == CS_CALLER_QUEUED)
            return &caller->waiter;
    }
    return NULL;
}

bool cistern_call_is_deadlocked(const cistern_call *call, const cistern_wait *waits, size_t count) {
    const cs_caller *caller = cs_caller_of(call);
    if (!caller || cistern_call_done(call))
        return false;
    cs_lock(call->pool);
    bool deadlocked = caller->state == CS_CALLER_QUEUED &&
                      cs_pool_is_deadlocked(call->pool->logic, &caller->waiter, awaited_locked,
                                            &(question){caller, waits, count});
    cs_unlock(call->pool);
    return deadlocked;
}

/* What it reads of a session never changes once that has been lent. */
static cistern_backend backend_of(cistern_pool *pool, cs_connection *const *connection) {
    cs_lock(pool);
    cistern_backend backend = *connection ? cs_session_backend((*connection)->session) : (cistern_backend){0};
    backend.id = *connection ? (*connection)->slot.id : 0;
    cs_unlock(pool);
    return backend;
}

cistern_backend cistern_conn_backend(const cistern_conn *conn) {
    return cs_lease_is_inherited(conn) ? (cistern_backend){0} : backend_of(conn->pool, &conn->connection);
}

cistern_backend cistern_call_backend(const cistern_call *call) {
    const cs_statement *statement = cs_statement_of(call);
    bool is_running = statement && statement->sent && !cistern_call_done(call);
    return is_running ? backend_of(call->pool, &statement->caller.connection) : (cistern_backend){0};
}
