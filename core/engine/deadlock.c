/* Whether a call waits for what only its own caller can give up. The host says who waits for what. */
#include "pool/deadlock.h"
#include "base/process.h"
#include "engine/engine.h"

typedef struct {
    const cistern_call *call;
    const cistern_wait *waits;
    size_t count;
} question;

/* A lease that is taken back in time ends the wait by itself. */
static const cs_waiter *awaited_locked(const cs_slot *slot, void *context) {
    const question *asked = context;
    const cistern_conn *lease = ((const cs_connection *)slot)->lease;
    if (!lease || cs_after(lease->used_at, cs_hold_limit_locked(lease)) < asked->call->waiter.deadline)
        return NULL;
    for (size_t i = 0; i < asked->count; i++) {
        const cistern_call *call = asked->waits[i].call;
        if (asked->waits[i].conn == lease && !call->done && call->pool == lease->pool &&
            call->state == CS_CALL_QUEUED)
            return &call->waiter;
    }
    return NULL;
}

bool cistern_call_is_deadlocked(const cistern_call *call, const cistern_wait *waits, size_t count) {
    if (cistern_call_done(call) || !(call->has_job || call->acquiring))
        return false;
    cs_lock(call->pool);
    bool deadlocked = call->state == CS_CALL_QUEUED &&
                      cs_pool_is_deadlocked(call->pool->logic, &call->waiter, awaited_locked,
                                            &(question){call, waits, count});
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
    return conn->epoch == cs_fork_epoch() ? backend_of(conn->pool, &conn->connection) : (cistern_backend){0};
}

cistern_backend cistern_call_backend(const cistern_call *call) {
    return call->sent && !cistern_call_done(call) ? backend_of(call->pool, &call->connection)
                                                  : (cistern_backend){0};
}
