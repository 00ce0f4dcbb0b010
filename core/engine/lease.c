#include "engine/lease.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/events.h"
#include "engine/outbox.h"

enum {
    MAX_NOTICES = 64
};

cs_lease *cs_lease_new(cistern_pool *pool, const cistern_view *view, cistern_error **error) {
    size_t client_size = view->client ? strlen(view->client) + 1 : 0;
    size_t where_size = view->where ? strlen(view->where) + 1 : 0;
    size_t settings_size;
    if (!cs_overrides_measure(view, &settings_size, error))
        return NULL;
    cs_lease *lease = malloc(sizeof *lease + settings_size + client_size + where_size);
    if (!lease) {
        cs_fail_memory(error);
        return NULL;
    }
    memset(lease, 0, offsetof(cs_lease, statement) + 1);
    cistern_pool_pin(pool);
    lease->pool = pool;
    lease->epoch = cs_fork_epoch();
    lease->internal = view->internal;
    lease->read_only = view->read_only;
    lease->max_hold = cs_from_seconds(view->max_hold);
    lease->overrides = cs_overrides_init(view, lease->text);
    char *names = lease->text + settings_size;
    lease->client = view->client ? memcpy(names, view->client, client_size) : NULL;
    lease->where = view->where ? memcpy(names + client_size, view->where, where_size) : NULL;
    return lease;
}

void cs_lease_free(cs_lease *lease) {
    for (size_t i = lease->notices_taken; i < lease->notice_count; i++)
        cistern_error_free(lease->notices[i]);
    free(lease->notices);
    cistern_error_free(lease->gone);
    cistern_pool_unpin(lease->pool);
    free(lease);
}

/* ---- States ---- */

void cs_detach_locked(cs_lease *lease, cs_time now) {
    cs_connection *connection = lease->connection;
    if (!lease->internal)
        CS_EMIT(lease->pool, CISTERN_EVENT_RELEASE, CS_NUMBER("id", connection->slot.id),
                CS_TEXT("client", lease->client),
                CS_NUMBER("hold", cs_to_seconds(now - connection->slot.since)));
    lease->connection = NULL;
    connection->lease = NULL;
}

void cs_note_taken_back_locked(cs_lease *lease, cistern_code code, const char *reason) {
    lease->gone =
        cistern_error_new(code, "the connection%s%s was taken back, and any open transaction rolled back: %s",
                          lease->where ? " acquired at " : "", lease->where ? lease->where : "", reason);
    cs_error_set(lease->gone, "outcome", "not_sent");
}

static void lose_locked(cs_connection *connection, cs_time now) {
    cs_lease *lease = connection->lease;
    const cistern_error *failure = cs_session_failure(connection->session);
    if (connection->revoked.reason) {
        cs_note_taken_back_locked(lease, connection->revoked.code, connection->revoked.reason);
    } else {
        lease->gone = cistern_error_new(CISTERN_CONNECTION_LOST, "%s",
                                        failure ? cistern_error_message(failure) : "the connection was lost");
        cs_error_set(lease->gone, "sqlstate", failure ? cistern_error_detail(failure, "sqlstate") : NULL);
        cs_error_set(lease->gone, "outcome", "not_sent");
    }
    cs_detach_locked(lease, now);
    cs_return_locked(connection, now);
}

void cs_park_locked(cs_connection *connection, cs_time now) {
    connection->lease->used_at = now;
    if (connection->revoked.reason || cs_session_failure(connection->session))
        lose_locked(connection, now);
    else
        cs_wake_manager_locked(connection->pool, now + 2 * CS_LEASE_PATROL);
}

void cs_leave_lease_locked(cs_statement *statement, cs_connection *connection, cs_time now) {
    cs_lease *lease = statement->lease;
    const cs_pg_job *job = &statement->job;
    statement->lease = NULL;
    lease->call = NULL;
    lease->reported = false;
    lease->locks = CS_LOCKS_UNKNOWN;
    lease->endings.commits += statement->sent && job->may_commit;
    lease->endings.rollbacks += statement->sent && (job->may_roll_back || (job->may_commit && job->error));
    if (cs_pg_streams(job->verb) && (statement->sent || cs_pg_continues(job->verb)))
        lease->has_more = job->more && !job->error;
    cs_park_locked(connection, now);
    if (lease->connection && statement->left_running) {
        connection->recovering = true;
        cs_assign_chore_locked(connection, CS_CHORE_RECOVER);
    }
}

void cs_recovered_locked(cs_connection *connection, cs_time now) {
    connection->recovering = false;
    cs_lease *lease = connection->lease;
    if (!lease) {
        cs_return_locked(connection, now);
        return;
    }
    cs_park_locked(connection, now);
    if (lease->call)
        cs_wake_call_locked(lease->call);
}

void cs_revoke_locked(cs_connection *connection, cs_revocation revocation, cs_time now) {
    if (!connection->revoked.close)
        connection->revoked = revocation;
    cs_wake_calls_locked(&connection->callers);
    if (connection->lease && connection->caller_count == 0 && !connection->recovering)
        lose_locked(connection, now);
}

/* ---- What its holder can ask ---- */

cistern_conn_status cistern_conn_state(const cistern_conn *conn) {
    if (cs_lease_is_inherited(conn))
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
    if (cs_lease_is_inherited(conn))
        return false;
    cs_lock(conn->pool);
    const cs_connection *connection = conn->connection;
    bool answer =
        connection && (connection->recovering || connection->upload || question(connection->session));
    cs_unlock(conn->pool);
    return answer;
}

bool cistern_conn_has_session_state(const cistern_conn *conn) {
    return ask_session(conn, cs_session_may_have_state);
}

bool cistern_conn_shows_session_state(const cistern_conn *conn) {
    return ask_session(conn, cs_session_shows_state);
}

void cistern_conn_keep(cistern_conn *conn, bool with_state) {
    if (cs_lease_is_inherited(conn))
        return;
    cs_lock(conn->pool);
    conn->kept = true;
    conn->kept_with_state = with_state;
    cs_unlock(conn->pool);
}

void cs_keep_notice_locked(cs_lease *lease, const cistern_error *notice) {
    if (!lease->all_notices && lease->notice_count - lease->notices_taken >= MAX_NOTICES)
        return;
    if (lease->notice_count == lease->notice_room) {
        size_t room = 2 * lease->notice_room + MAX_NOTICES;
        cistern_error **notices = reallocarray(lease->notices, room, sizeof(cistern_error *));
        if (!notices)
            return;
        lease->notices = notices;
        lease->notice_room = room;
    }
    lease->notices[lease->notice_count++] = cs_error_copy(notice);
}

cistern_error *cistern_conn_take_notice(cistern_conn *conn) {
    cistern_error *notice = NULL;
    cs_lock(conn->pool);
    if (conn->notices_taken < conn->notice_count)
        notice = conn->notices[conn->notices_taken++];
    if (notice && 2 * conn->notices_taken >= conn->notice_count) {
        conn->notice_count -= conn->notices_taken;
        memmove(conn->notices, conn->notices + conn->notices_taken,
                conn->notice_count * sizeof(cistern_error *));
        conn->notices_taken = 0;
    }
    cs_unlock(conn->pool);
    return notice;
}
