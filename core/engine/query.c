/* A type of call: one statement on any of the pool's connections, which it gives back as it ends. */
#include "base/error.h"
#include "base/process.h"
#include "base/sized.h"
#include "engine/checkout.h"
#include "engine/closing.h"
#include "engine/completion.h"
#include "engine/dispatch.h"
#include "engine/history.h"
#include "engine/routing.h"
#include "engine/sending.h"
#include "engine/sharing.h"
#include "engine/statement.h"

/* Gives the connection that it, or another waiter, has boarded; or NULL. */
static cs_connection *arrive_locked(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    if (statement->only_plain && !caller->call.home && !cs_is_known_plain_locked(statement, now)) {
        caller->state = CS_CALLER_REFUSED;
        caller->waiter.error = cistern_error_new(CISTERN_PENDING, "it is not known to be a plain read");
        return NULL;
    }
    cs_plan_sharing_locked(statement, now);
    cs_caller_state state = cs_check_out_locked(caller, now);
    if (state == CS_CALLER_QUEUED && caller->waiter.share_key)
        return cs_offer_sharing_locked(caller, now);
    if (state != CS_CALLER_SERVED || !caller->joined)
        return NULL;
    cs_board(statement);
    return caller->connection;
}

/* The first to arrive in a turn of the host's loop may be the only one, so it waits for no other. */
static void send_once_served(cs_statement *statement) {
    cs_caller *caller = &statement->caller;
    cistern_pool *pool = caller->call.pool;
    cs_time now = cs_now();
    cs_caller_state state;
    cs_connection *boarded = NULL;
    bool may_send, arrives = caller->state == CS_CALLER_NEW;
    statement->asked_at = statement->asked_at ? statement->asked_at : now;
    if (statement->retries == 0)
        statement->waited = now - statement->asked_at;
    do {
        cs_lock(pool);
        if (caller->state == CS_CALLER_NEW)
            boarded = arrive_locked(statement, now);
        else if (cs_check_out_locked(caller, now) == CS_CALLER_SERVED)
            cs_statement_prepare_locked(statement, now);
        state = caller->state;
        may_send = state == CS_CALLER_SERVED && !statement->boarded && !caller->connection->revoked.reason;
        statement->has_followers = cs_pool_waiting(pool->logic) > 0;
        cs_unlock_and_dispatch(pool);
    } while (may_send && cs_replace_if_dead(caller, now));

    bool may_wait = arrives && caller->waiter.share_key && cs_loop_mark(caller->call.source.loop, pool);
    if (boarded)
        cs_schedule_departure(boarded, may_wait);
    if (may_send)
        cs_statement_send(statement, may_wait, now);
    else if (state == CS_CALLER_SERVED && !statement->boarded)
        cs_statement_wake(statement, CS_SOURCE_POSTED);
    else if (state == CS_CALLER_REFUSED && !cs_reroute(caller, caller->waiter.error))
        cs_call_finish(&caller->call, caller->waiter.error);
}

static void run(cistern_call *call, unsigned causes) {
    cs_statement *statement = (cs_statement *)call;
    if (statement->sent || statement->boarded)
        cs_statement_wake(statement, causes);
    else
        send_once_served(statement);
}

static void abandon(cistern_call *call) {
    cs_statement *statement = (cs_statement *)call;
    if (cs_withdraw(&statement->caller))
        cs_call_finish(call, statement->caller.waiter.error);
    else
        cs_statement_stop(statement, cistern_error_new(CISTERN_CANCELLED, "the caller left"));
}

static void end_lookup(cistern_call *call) {
    if (!((cs_statement *)call)->lingers || call->epoch != cs_fork_epoch())
        return;
    cs_lock(call->pool);
    cs_count_lookups_locked(call->pool, -1);
    cs_unlock_and_dispatch(call->pool);
    cs_loop_run_ready();
}

/* Its caller's leases may all be the primary's, and then only that pool knows what is plain. */
static bool may_leave(const cs_statement *statement) {
    if (!statement->only_plain)
        return true;
    cs_lock(statement->caller.call.pool);
    bool is_plain = cs_is_known_plain_locked(statement, cs_now());
    cs_unlock(statement->caller.call.pool);
    return is_plain;
}

static const cs_call_type query_type = {CS_EXTENDS_STATEMENT, run, abandon, end_lookup};

cistern_call *cistern_call_pool(cistern_pool *pool, const cistern_view *view, const cistern_request *request,
                                cistern_error **error) {
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    request = cs_sized_read(request, &(cistern_request){0}, sizeof *request);
    if (request->verb == CISTERN_BATCH || cs_pg_streams(request->verb)) {
        cs_fail(error, CISTERN_INVALID, "batches, streams and COPY need a lease");
        return NULL;
    }
    if (!cistern_pool_start(pool, error))
        return NULL;
    cs_statement *statement = cs_statement_new(&query_type, pool, NULL, view, request, error);
    if (!statement)
        return NULL;
    statement->looks_up_types = request->flags & CISTERN_LOOKS_UP_TYPES;
    if (view->read_only && may_leave(statement))
        cs_route(&statement->caller);
    send_once_served(statement);
    cs_loop_run_ready();
    return &statement->caller.call;
}

cistern_result *cistern_query(cistern_pool *pool, const cistern_view *view, const char *sql,
                              const cistern_param *params, size_t count, cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .sql = sql, .params = params, .count = count);
    cistern_result *result = NULL;
    cs_await(cistern_call_pool(pool, view, &request, error), &result, error);
    return result;
}

cistern_result *cistern_atomic(cistern_pool *pool, const cistern_view *view, const cistern_step *steps,
                               size_t count, const cistern_transaction *transaction, cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC, .steps = steps,
                                           .step_count = count, .transaction = transaction);
    cistern_result *result = NULL;
    cs_await(cistern_call_pool(pool, view, &request, error), &result, error);
    return result;
}
