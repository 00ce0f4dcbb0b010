/* Getting a connection for a call, and giving it back. This runs on the caller's thread, except that any
 * thread which frees a connection hands it to the next waiter. */
#include <stdlib.h>

#include "base/error.h"
#include "base/sized.h"
#include "engine/engine.h"

/* A statement that keeps a connection longer than this, beyond the round trip, does not share one. */
#define QUICK (10 * CS_MILLISECOND)
/* A pool with no manager has its ticks from the caller. */
#define INLINE_TICK (50 * CS_MILLISECOND)

void cs_hold_locked(cistern_call *call, cs_connection *connection) {
    cistern_pool *pool = call->pool;
    call->state = CS_CALL_HOLDING;
    call->connection = connection;
    cs_list_push_back(&connection->calls, &call->link);
    connection->call_count++;
    if (!call->has_job)
        return;
    call->limits = cs_limits_locked(pool);
    if (!call->query_timeout)
        call->query_timeout = pool->settings->query_timeout;
    /* What is learnt of a statement lasts a second, so one that comes less often would only pay for it. */
    const cs_statement_record *record = cs_statements_find(pool->statements, call->job.hash);
    if (record) {
        call->job.repeated = cs_now() - record->ran_at < CS_TRUST;
        call->job.uncached |= record->replans > 0;
    }
}

void cs_unhold_locked(cistern_call *call) {
    cs_list_remove(&call->link);
    call->connection->call_count--;
    call->connection = NULL;
}

void cs_take_answer_locked(cistern_call *call) {
    call->state = CS_CALL_HOLDING;
    cs_slot *slot = call->waiter.slot;
    if (!slot)
        return;
    cs_hold_locked(call, cs_connection_of(slot));
    if (!call->waiter.internal)
        CS_EMIT(call->pool, CISTERN_EVENT_ACQUIRE, CS_NUMBER("id", slot->id),
                CS_TEXT("client", call->waiter.client),
                CS_NUMBER("wait", cs_to_seconds(cs_now() - call->waiter.arrived)));
}

static bool needs_reset_locked(const cs_connection *connection) {
    return cs_session_is_dirty(connection->session) ||
           (connection->used && connection->pool->settings->reset == CS_RESET_ALWAYS);
}

void cs_return_locked(cs_connection *connection, cs_time now) {
    cistern_pool *pool = connection->pool;
    cs_slot *slot = &connection->slot;
    cistern_conn_status status = cs_session_status(connection->session);
    bool clean = status == CISTERN_CONN_IDLE && !needs_reset_locked(connection);
    bool doomed = true;
    if (connection->revoked.close)
        cs_pool_condemn(pool->logic, slot, pool->forced ? CISTERN_CLOSE_POOL_CLOSED : CISTERN_CLOSE_KILLED,
                        now);
    else if (status == CISTERN_CONN_GONE)
        cs_pool_condemn(pool->logic, slot, CISTERN_CLOSE_BROKEN, now);
    else if (clean && connection->used && !cs_session_has_role(connection->session))
        cs_pool_condemn(pool->logic, slot, CISTERN_CLOSE_WRONG_ROLE, now);
    else
        doomed = false;
    pool->counters->resets += cs_session_turn_over(connection->session);
    connection->revoked = (cs_revocation){0};
    connection->exclusive = false;
    connection->used = connection->used && !clean;
    cs_pool_release(pool->logic, slot, clean || doomed, now);
    if (!clean && !doomed && slot->state == CS_SLOT_CLEANING)
        cs_assign_locked(connection, CS_CHORE_CLEAN);
}

static bool has_room_locked(const cs_connection *connection) {
    return (int64_t)connection->call_count < connection->pool->settings->pipeline && !connection->exclusive &&
           !connection->revoked.reason && !cs_session_failure(connection->session) &&
           connection->pool->settings->reset != CS_RESET_ALWAYS &&
           cs_session_can_be_shared(connection->session);
}

void cs_gather_sharers_locked(cs_connection *connection, cs_time now) {
    cistern_pool *pool = connection->pool;
    for (cs_waiter *waiter; has_room_locked(connection) &&
                            (waiter = cs_pool_next_sharer(pool->logic, &connection->slot, now));) {
        cistern_call *call = CS_CONTAINER(waiter, cistern_call, waiter);
        waiter->slot = &connection->slot;
        call->joined = true;
        cs_take_answer_locked(call);
        cs_post_locked(pool, call);
    }
}

static void offer_sharing_locked(cistern_call *call, cs_time now) {
    cs_connection *emptiest = NULL;
    CS_EACH(link, cs_loop_shareable(call->task.loop)) {
        cs_connection *connection = CS_CONTAINER(link, cs_connection, shelf);
        if (connection->pool == call->pool && has_room_locked(connection) &&
            (!emptiest || connection->call_count < emptiest->call_count))
            emptiest = connection;
    }
    if (emptiest)
        cs_gather_sharers_locked(emptiest, now);
}

static bool may_share_locked(const cistern_call *call) {
    const cistern_pool *pool = call->pool;
    if (pool->settings->pipeline <= 1 || !call->has_job || call->job.verb != CISTERN_QUERY ||
        call->waiter.internal || pool->settings->reset == CS_RESET_ALWAYS)
        return false;
    const cs_statement_record *record = cs_statements_find(pool->statements, call->job.hash);
    return record && !record->exclusive && record->cost < QUICK;
}

bool cs_looks_alive(cs_connection *connection, cs_time now) {
    if (now - connection->heard_at < CS_FRESH || cs_session_status(connection->session) == CISTERN_CONN_BUSY)
        return true;
    connection->heard_at = now;
    return cs_session_look(connection->session);
}

/* Ends a call that has no connection, and whose waiter is out of the queue. Unlocks. */
static void refuse_and_unlock(cistern_call *call) {
    cistern_pool *pool = call->pool;
    pool->pins--;
    cs_unlock(pool);
    free(call->lease);
    call->lease = NULL;
    cs_call_finish(call, call->waiter.error);
}

/* The call's pin passes to the lease. */
static void lend_and_unlock(cistern_call *call, cs_time now) {
    cs_connection *connection = call->connection;
    cs_unhold_locked(call);
    connection->lease = call->lease;
    call->lease->connection = connection;
    cs_park_locked(connection, now);
    cs_unlock(call->pool);
    cs_call_finish(call, NULL);
}

static void wait_in_queue(cistern_call *call, cs_time now) {
    cs_time deadline = call->waiter.deadline;
    cs_task_expire_at(&call->task, call->pool->started ? deadline : cs_earlier(deadline, now + INLINE_TICK));
}

/* Acts on the pool's answer, if there is one. Unlocks. */
static void proceed_and_unlock(cistern_call *call, cs_time now) {
    cistern_pool *pool = call->pool;
    while (call->state == CS_CALL_HOLDING && call->connection) {
        cs_connection *connection = call->connection;
        bool alone = !call->joined, revoked = connection->revoked.reason != NULL;
        if (call->acquiring && now - connection->heard_at < CS_FRESH) {
            lend_and_unlock(call, now);
            return;
        }
        cs_unlock(pool);
        if (revoked && call->has_job) {
            cs_statement_wake(call, CS_TASK_POSTED);
            return;
        }
        bool alive = !alone || cs_looks_alive(connection, now);
        if (alive && call->has_job) {
            cs_statement_send(call, now);
            return;
        }
        if (alive) {
            cs_lock(pool);
            lend_and_unlock(call, now);
            return;
        }
        cs_lock(pool);
        /* Nothing was sent, so the caller can have another connection and be none the wiser. */
        cs_unhold_locked(call);
        call->state = CS_CALL_QUEUED;
        if (cs_pool_retry(pool->logic, &call->waiter, now))
            cs_take_answer_locked(call);
    }
    if (call->state == CS_CALL_HOLDING) {
        refuse_and_unlock(call);
        return;
    }
    wait_in_queue(call, now);
    cs_unlock(pool);
}

static void run(cs_task *task, unsigned causes) {
    cistern_call *call = CS_CONTAINER(task, cistern_call, task);
    if (call->sent) {
        cs_statement_wake(call, causes);
        return;
    }
    cistern_pool *pool = call->pool;
    cs_time now = cs_now();
    cs_lock(pool);
    if (call->state == CS_CALL_QUEUED && now >= call->waiter.deadline) {
        cs_pool_withdraw(pool->logic, &call->waiter, true, now);
        refuse_and_unlock(call);
        return;
    }
    if (!pool->started)
        cs_pool_tick(pool->logic, now);
    proceed_and_unlock(call, now);
}

static void abandon(cistern_call *call) {
    cistern_pool *pool = call->pool;
    cs_lock(pool);
    if (call->state == CS_CALL_QUEUED)
        cs_pool_withdraw(pool->logic, &call->waiter, false, cs_now());
    if (!call->connection) {
        refuse_and_unlock(call);
    } else if (call->acquiring) {
        lend_and_unlock(call, cs_now());
    } else {
        cs_unlock(pool);
        cs_statement_stop(call, cistern_error_new(CISTERN_CANCELLED, "the caller left"));
    }
}

static void enter(cistern_call *call, cistern_pool *pool, const cistern_view *view) {
    cs_time now = cs_now();
    call->pool = pool;
    call->waiter.internal = view->internal;
    cs_lock(pool);
    pool->pins++;
    cs_time patience =
        view->acquire_timeout > 0 ? cs_from_seconds(view->acquire_timeout) : pool->settings->acquire_timeout;
    call->waiter.deadline = cs_earlier(cs_after(now, patience), call->deadline);
    call->waiter.share_key = may_share_locked(call) ? call->task.loop : NULL;
    if (cs_pool_acquire(pool->logic, &call->waiter, now))
        cs_take_answer_locked(call);
    else if (view->internal && view->past_max && cs_pool_count(pool->logic, CS_SLOT_CONNECTING) == 0)
        cs_pool_probe(pool->logic, now);
    else if (call->waiter.share_key)
        offer_sharing_locked(call, now);
    proceed_and_unlock(call, now);
    cs_loop_run_ready();
}

cistern_call *cistern_call_pool(cistern_pool *pool, const cistern_view *view, const cistern_request *request,
                                cistern_error **error) {
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    request = cs_sized_read(request, &(cistern_request){0}, sizeof *request);
    if (request->verb > CISTERN_DESCRIBE) {
        cs_fail(error, CISTERN_INVALID, "batches, streams and COPY need a lease");
        return NULL;
    }
    cistern_call *call =
        cs_ensure_started(pool, error) ? cs_statement_new(NULL, view, request, run, abandon, error) : NULL;
    if (call)
        enter(call, pool, view);
    return call;
}

static bool begin_acquire(cistern_call *call, cistern_pool *pool, const cistern_view *view,
                          cistern_error **error) {
    if (!cs_ensure_started(pool, error) || !(call->lease = cs_lease_new(pool, view, error))) {
        cs_call_finish(call, NULL);
        return false;
    }
    call->acquiring = true;
    call->waiter.client = call->lease->client;
    call->deadline = view->deadline > 0 ? cs_from_seconds(view->deadline) : CS_NEVER;
    enter(call, pool, view);
    return true;
}

cistern_call *cistern_call_acquire(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    cistern_call *call = cs_call_new(0, run, abandon, error);
    if (!call || begin_acquire(call, pool, view, error))
        return call;
    free(call);
    return NULL;
}

cistern_conn *cistern_acquire(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    cistern_call call = {0};
    if (!cs_call_init(&call, run, abandon, error) || !begin_acquire(&call, pool, view, error))
        return NULL;
    cistern_call_wait(&call);
    if (call.error)
        cs_fail_with(error, call.error);
    return call.lease;
}
