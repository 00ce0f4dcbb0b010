/* A type of call: one statement, or one step of a stream or a COPY, on a lease's connection. */
#include "base/error.h"
#include "base/sized.h"
#include "engine/completion.h"
#include "engine/history.h"
#include "engine/lease.h"
#include "engine/sending.h"
#include "engine/statement.h"

/* Ends a statement that does not hold the connection. */
static void refuse(cs_statement *statement, cistern_error *error) {
    cistern_call *call = &statement->caller.call;
    cs_lease *lease = statement->lease;
    cs_lock(call->pool);
    if (lease->call == call)
        lease->call = NULL;
    lease->has_more &= lease->connection || !cs_pg_continues(statement->job.verb);
    statement->lease = NULL;
    cs_unlock(call->pool);
    cs_call_finish(call, cs_error_set(error, "outcome", "not_sent"));
}

/* It is woken when the helper is done. */
static void await_recovery_locked(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    cs_time timeout =
        statement->query_timeout ? statement->query_timeout : caller->call.pool->settings->query_timeout;
    caller->deadline = cs_earlier(cs_after(now, timeout), caller->deadline);
    cs_source_expire_at(&caller->call.source, caller->deadline);
}

static void send_once_free(cs_statement *statement) {
    cs_caller *caller = &statement->caller;
    cs_lease *lease = statement->lease;
    cs_time now = cs_now();
    cistern_error *refusal = NULL;
    cs_lock(lease->pool);
    lease->call = &caller->call;
    if (!lease->connection) {
        refusal = cs_error_copy(lease->gone);
    } else if (lease->connection->recovering) {
        await_recovery_locked(statement, now);
    } else {
        cs_hold_locked(caller, lease->connection);
        cs_statement_prepare_locked(statement, now);
    }
    cs_unlock(lease->pool);

    if (refusal) {
        refuse(statement, refusal);
    } else if (caller->connection) {
        /* A death that is found now is certain to have kept the statement from being sent. */
        cs_looks_alive(caller->connection, now);
        cs_statement_send(statement, false, now);
    }
}

/* It has kept the connection through its pause. */
static void retry(cs_statement *statement) {
    cs_statement_wake(statement, CS_SOURCE_POSTED);
    if (!statement->caller.call.done)
        cs_statement_send(statement, false, cs_now());
}

static void run(cistern_call *call, unsigned causes) {
    cs_statement *statement = (cs_statement *)call;
    if (statement->sent)
        cs_statement_wake(statement, causes);
    else if (statement->retries > 0)
        retry(statement);
    else if (causes & CS_SOURCE_EXPIRED)
        refuse(statement, cistern_error_new(CISTERN_QUERY_TIMEOUT,
                                            "timed out while the statement before it was being cancelled"));
    else
        send_once_free(statement);
}

static void abandon(cistern_call *call) {
    cs_statement *statement = (cs_statement *)call;
    cistern_error *error =
        cistern_error_new(CISTERN_CANCELLED, "the connection was released during the call");
    if (statement->caller.connection)
        cs_statement_stop(statement, error);
    else
        refuse(statement, error);
}

static const cs_call_type lease_query_type = {CS_EXTENDS_STATEMENT, run, abandon, NULL};

cistern_call *cistern_call_conn(cistern_conn *conn, const cistern_view *view, const cistern_request *request,
                                cistern_error **error) {
    if (cs_lease_is_inherited(conn)) {
        cistern_error *failure =
            cistern_error_new(CISTERN_CLOSED, "the connection belongs to the parent process");
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    request = cs_sized_read(request, &(cistern_request){0}, sizeof *request);
    cs_statement *statement = cs_statement_new(&lease_query_type, conn->pool, conn, view, request, error);
    if (!statement)
        return NULL;
    statement->caller.waiter.internal |= conn->internal;
    if (conn->call)
        refuse(statement,
               cistern_error_new(CISTERN_INVALID, "the connection is busy with another statement: a "
                                                  "lease serves one coroutine at a time"));
    else
        send_once_free(statement);
    cs_loop_run_ready();
    return &statement->caller.call;
}

bool cistern_conn_defer_begin(cistern_conn *conn, const char *sql) {
    if (cs_lease_is_inherited(conn))
        return false;
    cs_lock(conn->pool);
    const cs_connection *connection = conn->connection;
    bool deferred = connection && !conn->call && !conn->has_more && !connection->recovering &&
                    cs_session_defer_begin(connection->session, sql, conn->overrides, conn->read_only);
    if (deferred)
        conn->used_at = cs_now();
    cs_unlock(conn->pool);
    return deferred;
}

cistern_result *cistern_conn_query(cistern_conn *conn, const cistern_view *view, const char *sql,
                                   const cistern_param *params, size_t count, cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .sql = sql, .params = params, .count = count);
    cistern_result *result = NULL;
    cs_await(cistern_call_conn(conn, view, &request, error), &result, error);
    return result;
}

cistern_result *cistern_conn_atomic(cistern_conn *conn, const cistern_view *view, const cistern_step *steps,
                                    size_t count, const cistern_transaction *transaction,
                                    cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC, .steps = steps,
                                           .step_count = count, .transaction = transaction);
    cistern_result *result = NULL;
    cs_await(cistern_call_conn(conn, view, &request, error), &result, error);
    return result;
}
