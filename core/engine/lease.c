/* Leases: a connection that one holder keeps between statements.
 *
 * Under the pool's lock a lease is parked, in a call, recovering on a helper after a timeout, or gone.
 * Another thread takes only a parked one; for the others it leaves a mark that their present user acts on.
 * Each checkout gets a new lease, so a stale handle can never reach the next borrower's connection.
 */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/process.h"
#include "base/sized.h"
#include "engine/engine.h"

cistern_conn *cs_lease_new(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    size_t client_size = view->client ? strlen(view->client) + 1 : 0;
    size_t where_size = view->where ? strlen(view->where) + 1 : 0;
    size_t settings_size;
    if (!cs_overrides_measure(view, &settings_size, error))
        return NULL;
    cistern_conn *lease = malloc(sizeof *lease + settings_size + client_size + where_size);
    if (!lease) {
        cs_fail_memory(error);
        return NULL;
    }
    memset(lease, 0, offsetof(cistern_conn, statement) + 1);
    lease->pool = pool;
    lease->epoch = cs_fork_epoch();
    lease->internal = view->internal;
    lease->max_hold = cs_from_seconds(view->max_hold);
    lease->overrides = cs_overrides_init(view, lease->text);
    char *names = lease->text + settings_size;
    lease->client = view->client ? memcpy(names, view->client, client_size) : NULL;
    lease->where = view->where ? memcpy(names + client_size, view->where, where_size) : NULL;
    return lease;
}

static void detach_locked(cistern_conn *lease, cs_time now) {
    cs_connection *connection = lease->connection;
    if (!lease->internal)
        CS_EMIT(lease->pool, CISTERN_EVENT_RELEASE, CS_NUMBER("id", connection->slot.id),
                CS_TEXT("client", lease->client),
                CS_NUMBER("hold", cs_to_seconds(now - connection->slot.since)));
    lease->connection = NULL;
    connection->lease = NULL;
}

static void note_taken_back(cistern_conn *lease, cistern_code code, const char *reason) {
    lease->gone =
        cistern_error_new(code, "the connection%s%s was taken back, and any open transaction rolled back: %s",
                          lease->where ? " acquired at " : "", lease->where ? lease->where : "", reason);
    cs_error_set(lease->gone, "outcome", "not_sent");
}

static void lose_locked(cs_connection *connection, cs_time now) {
    cistern_conn *lease = connection->lease;
    const cistern_error *failure = cs_session_failure(connection->session);
    if (connection->revoked.reason) {
        note_taken_back(lease, connection->revoked.code, connection->revoked.reason);
    } else {
        lease->gone = cistern_error_new(CISTERN_CONNECTION_LOST, "%s",
                                        failure ? cistern_error_message(failure) : "the connection was lost");
        cs_error_set(lease->gone, "sqlstate", failure ? cistern_error_detail(failure, "sqlstate") : NULL);
        cs_error_set(lease->gone, "outcome", "not_sent");
    }
    detach_locked(lease, now);
    cs_return_locked(connection, now);
}

void cs_park_locked(cs_connection *connection, cs_time now) {
    connection->lease->used_at = now;
    if (connection->revoked.reason || cs_session_failure(connection->session))
        lose_locked(connection, now);
    else
        cs_wake_manager_locked(connection->pool, now + 2 * CS_LEASE_PATROL);
}

void cs_leave_lease_locked(cistern_call *call, cs_connection *connection, cs_time now) {
    cistern_conn *lease = call->lease;
    lease->call = NULL;
    lease->reported = false;
    lease->locks = CS_LOCKS_UNKNOWN;
    lease->endings.commits += call->sent && call->job.may_commit;
    lease->endings.rollbacks +=
        call->sent && (call->job.may_roll_back || (call->job.may_commit && call->job.error));
    if (call->job.verb >= CISTERN_STREAM && (call->sent || cs_pg_continues(call->job.verb)))
        lease->has_more = call->job.more && !call->job.error;
    call->lease = NULL;
    cs_park_locked(connection, now);
    if (lease->connection && call->left_running) {
        connection->recovering = true;
        cs_assign_locked(connection, CS_CHORE_RECOVER);
    }
}

void cs_recovered_locked(cs_connection *connection, cs_time now) {
    connection->recovering = false;
    cistern_conn *lease = connection->lease;
    if (!lease) {
        cs_return_locked(connection, now);
        return;
    }
    cs_park_locked(connection, now);
    if (lease->call)
        cs_post_locked(lease->pool, lease->call);
}

void cs_revoke_locked(cs_connection *connection, cs_revocation revocation, cs_time now) {
    if (!connection->revoked.close)
        connection->revoked = revocation;
    CS_EACH(link, &connection->calls) {
        cs_post_locked(connection->pool, CS_CONTAINER(link, cistern_call, link));
    }
    if (connection->lease && connection->call_count == 0 && !connection->recovering)
        lose_locked(connection, now);
}

/* Ends a call that does not hold the connection. Unlocks. */
static void refuse_and_unlock(cistern_call *call, cistern_error *error) {
    if (call->lease->call == call)
        call->lease->call = NULL;
    call->lease->has_more &= call->lease->connection || !cs_pg_continues(call->job.verb);
    call->lease = NULL;
    call->pool->pins--;
    cs_unlock(call->pool);
    cs_call_finish(call, cs_error_set(error, "outcome", "not_sent"));
}

static void proceed_and_unlock(cistern_call *call, cs_time now) {
    cs_connection *connection = call->lease->connection;
    if (!connection) {
        refuse_and_unlock(call, cs_error_copy(call->lease->gone));
    } else if (connection->recovering) {
        cs_time timeout = call->query_timeout ? call->query_timeout : call->pool->settings->query_timeout;
        call->state = CS_CALL_RECOVERING;
        call->deadline = cs_earlier(cs_after(now, timeout), call->deadline);
        cs_task_expire_at(&call->task, call->deadline);
        cs_unlock(call->pool);
    } else {
        cs_hold_locked(call, connection);
        cs_unlock(call->pool);
        /* A death that is found now is certain to have kept the statement from being sent. */
        cs_looks_alive(connection, now);
        cs_statement_send(call, now);
    }
}

static void run(cs_task *task, unsigned causes) {
    cistern_call *call = CS_CONTAINER(task, cistern_call, task);
    if (call->sent) {
        cs_statement_wake(call, causes);
        return;
    }
    cs_lock(call->pool);
    if (causes & CS_TASK_EXPIRED)
        refuse_and_unlock(call,
                          cistern_error_new(CISTERN_QUERY_TIMEOUT,
                                            "timed out while the statement before it was being cancelled"));
    else
        proceed_and_unlock(call, cs_now());
}

static void abandon(cistern_call *call) {
    cistern_error *error =
        cistern_error_new(CISTERN_CANCELLED, "the connection was released during the call");
    if (call->sent) {
        cs_statement_stop(call, error);
    } else {
        cs_lock(call->pool);
        refuse_and_unlock(call, error);
    }
}

static bool is_inherited(const cistern_conn *lease) {
    return lease->epoch != cs_fork_epoch();
}

cistern_call *cistern_call_conn(cistern_conn *conn, const cistern_view *view, const cistern_request *request,
                                cistern_error **error) {
    if (is_inherited(conn)) {
        cistern_error *failure =
            cistern_error_new(CISTERN_CLOSED, "the connection belongs to the parent process");
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    view = cs_sized_read(view, &(cistern_view){0}, sizeof *view);
    request = cs_sized_read(request, &(cistern_request){0}, sizeof *request);
    cistern_call *call = cs_statement_new(conn, view, request, run, abandon, error);
    if (!call)
        return NULL;
    call->pool = conn->pool;
    call->lease = conn;
    call->waiter.internal = conn->internal || view->internal;
    cs_time now = cs_now();
    cs_lock(call->pool);
    call->pool->pins++;
    if (conn->call) {
        refuse_and_unlock(call, cistern_error_new(CISTERN_INVALID,
                                                  "the connection is busy with another statement: a lease "
                                                  "serves one coroutine at a time"));
    } else {
        conn->call = call;
        proceed_and_unlock(call, now);
    }
    cs_loop_run_ready();
    return call;
}

static void return_connection_locked(cistern_conn *lease, cs_time now) {
    cs_connection *connection = lease->connection;
    if (connection) {
        detach_locked(lease, now);
        if (!connection->recovering)
            cs_return_locked(connection, now);
    }
}

void cs_end_lease_locked(cistern_conn *lease, cs_time now) {
    return_connection_locked(lease, now);
    lease->pool->pins--;
}

/* Sends the cleaning from this thread, so that the next borrower need not wait for a helper and a reply. */
static void clean_and_relock(cistern_conn *lease, cs_time now) {
    cistern_pool *pool = lease->pool;
    cs_connection *connection = lease->connection;
    if (!connection || connection->recovering || pool->settings->reset == CS_RESET_ALWAYS ||
        !cs_session_cleaning_is_due(connection->session) ||
        cs_session_status(connection->session) != CISTERN_CONN_IDLE)
        return;
    detach_locked(lease, now);
    connection->recovering = true;
    cs_unlock(pool);
    cs_session_clean(connection->session);
    cs_lock(pool);
    cs_recovered_locked(connection, cs_now());
}

/* Only the holder's thread writes `call`. */
static void stop_and_lock(cistern_conn *conn) {
    if (conn->call)
        abandon(conn->call);
    cs_lock(conn->pool);
}

uint64_t cistern_conn_give_up(cistern_conn *conn, const char *reason) {
    if (is_inherited(conn))
        return 0;
    stop_and_lock(conn);
    cs_time now = cs_now();
    if (conn->connection) {
        const cs_slot *slot = &conn->connection->slot;
        conn->given_up.id = slot->id;
        conn->given_up.held_for = now - slot->since;
        conn->given_up.idle_for = now - conn->used_at;
        note_taken_back(conn, CISTERN_CANCELLED, reason);
        clean_and_relock(conn, now);
        return_connection_locked(conn, now);
    }
    cs_unlock_and_settle(conn->pool);
    return conn->given_up.id;
}

void cistern_release_leaked(cistern_conn *conn, const char *reason) {
    if (!conn)
        return;
    if (!is_inherited(conn)) {
        cistern_pool *pool = conn->pool;
        stop_and_lock(conn);
        cs_time now = cs_now();
        if (reason && (conn->connection || conn->given_up.id))
            cs_report_leak_locked(conn, reason, true, now);
        clean_and_relock(conn, now);
        cs_end_lease_locked(conn, now);
        cs_unlock_and_settle(pool);
    }
    for (size_t i = 0; i < conn->notice_count; i++)
        cistern_error_free(conn->notices[i]);
    free(conn->notices);
    cistern_error_free(conn->gone);
    free(conn);
}

void cistern_release(cistern_conn *conn) {
    cistern_release_leaked(conn, NULL);
}

cistern_conn_status cistern_conn_state(const cistern_conn *conn) {
    if (is_inherited(conn))
        return CISTERN_CONN_GONE;
    cs_lock(conn->pool);
    const cs_connection *connection = conn->connection;
    /* A stream whose connection is gone must not look as if it had ended. */
    cistern_conn_status status = conn->has_more           ? CISTERN_CONN_BUSY
                                 : !connection            ? CISTERN_CONN_GONE
                                 : conn->call             ? CISTERN_CONN_BUSY
                                 : connection->inquiring  ? CISTERN_CONN_IDLE
                                 : connection->recovering ? CISTERN_CONN_BUSY
                                                          : cs_session_status(connection->session);
    cs_unlock(conn->pool);
    return status;
}

cistern_endings cistern_conn_endings(const cistern_conn *conn) {
    return conn->endings;
}

const char *cistern_conn_where(const cistern_conn *conn) {
    return conn->where;
}

/* A session that a helper has cannot be asked, and may have any state. */
static bool ask_session(const cistern_conn *conn, bool (*question)(const cs_session *)) {
    if (is_inherited(conn))
        return false;
    cs_lock(conn->pool);
    const cs_connection *connection = conn->connection;
    bool answer = connection && (connection->recovering || question(connection->session));
    cs_unlock(conn->pool);
    return answer;
}

bool cistern_conn_has_session_state(const cistern_conn *conn) {
    return ask_session(conn, cs_session_may_have_state);
}

bool cistern_conn_shows_session_state(const cistern_conn *conn) {
    return ask_session(conn, cs_session_shows_state);
}

void cistern_conn_keep(cistern_conn *conn) {
    if (is_inherited(conn))
        return;
    cs_lock(conn->pool);
    conn->kept = true;
    cs_unlock(conn->pool);
}

void cs_keep_notice_locked(cistern_conn *lease, const cistern_error *notice) {
    if (!lease->notices)
        lease->notices = calloc(CS_MAX_NOTICES, sizeof(cistern_error *));
    if (lease->notices && lease->notice_count < CS_MAX_NOTICES)
        lease->notices[lease->notice_count++] = cs_error_copy(notice);
}

cistern_error *cistern_conn_take_notice(cistern_conn *conn) {
    cistern_error *notice = NULL;
    cs_lock(conn->pool);
    if (conn->notice_count > 0) {
        notice = conn->notices[0];
        memmove(conn->notices, conn->notices + 1, --conn->notice_count * sizeof(cistern_error *));
    }
    cs_unlock(conn->pool);
    return notice;
}
