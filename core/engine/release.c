/* A holder's ways to end its lease. None of them waits. */
#include "engine/dispatch.h"
#include "engine/leaks.h"

static void stop_call(cs_lease *lease) {
    if (lease->call)
        lease->call->type->abandon(lease->call);
}

/* Gives up the lease's connection, if it has one. It is returned if this thread is to clean it first. */
static cs_connection *end_lease_locked(cs_lease *lease, cs_time now) {
    cs_connection *connection = lease->connection;
    if (!connection)
        return NULL;
    cs_detach_locked(lease, now);
    if (connection->recovering)
        return NULL;
    connection->recovering = lease->pool->settings->reset != CS_RESET_ALWAYS &&
                             cs_session_cleaning_is_due(connection->session) &&
                             cs_session_status(connection->session) == CISTERN_CONN_IDLE;
    if (connection->recovering)
        return connection;
    cs_return_locked(connection, now);
    return NULL;
}

/* Sends the cleaning from this thread, so that the next borrower need not wait for a helper and a reply. */
static void clean(cs_connection *connection) {
    cistern_pool *pool = connection->pool;
    cs_session_clean(connection->session);
    cs_lock(pool);
    cs_recovered_locked(connection, cs_now());
    cs_unlock_and_dispatch(pool);
}

uint64_t cistern_conn_give_up(cistern_conn *conn, const char *reason) {
    if (cs_lease_is_inherited(conn))
        return 0;
    stop_call(conn);
    cs_lock(conn->pool);
    cs_time now = cs_now();
    if (conn->connection) {
        const cs_slot *slot = &conn->connection->slot;
        conn->given_up.id = slot->id;
        conn->given_up.held_for = now - slot->since;
        conn->given_up.idle_for = now - conn->used_at;
        cs_note_taken_back_locked(conn, CISTERN_CANCELLED, reason);
    }
    cs_connection *dirty = end_lease_locked(conn, now);
    cs_unlock_and_dispatch(conn->pool);
    if (dirty)
        clean(dirty);
    cs_loop_run_ready();
    return conn->given_up.id;
}

void cistern_release_leaked(cistern_conn *conn, const char *reason) {
    if (!conn)
        return;
    if (!cs_lease_is_inherited(conn)) {
        stop_call(conn);
        cs_lock(conn->pool);
        cs_time now = cs_now();
        if (reason && (conn->connection || conn->given_up.id))
            cs_report_leak_locked(conn, reason, true, now);
        cs_connection *dirty = end_lease_locked(conn, now);
        cs_unlock_and_dispatch(conn->pool);
        if (dirty)
            clean(dirty);
        cs_loop_run_ready();
    }
    cs_lease_free(conn);
}

void cistern_release(cistern_conn *conn) {
    cistern_release_leaked(conn, NULL);
}
