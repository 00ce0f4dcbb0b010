#include "engine/chores.h"

#include "base/error.h"
#include "engine/cancel.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/leaks.h"
#include "engine/opening.h"
#include "engine/sessions.h"

/* A ping takes a round trip, so waiting as long as for a connect would only keep a dead slot occupied. */
#define CHECK_PATIENCE (2 * CS_SECOND)

static void restore(cs_connection *connection, bool ok) {
    cistern_pool *pool = connection->pool;
    bool wrong_role = ok && !cs_session_has_role(connection->session);
    cs_lock(pool);
    cs_time now = cs_now();
    connection->used = false;
    connection->heard_at = now;
    pool->counters->resets += cs_session_turn_over(connection->session);
    if (wrong_role)
        cs_pool_condemn(pool->logic, &connection->slot, CISTERN_CLOSE_WRONG_ROLE, now);
    cs_pool_restored(pool->logic, &connection->slot, ok, now);
    cs_unlock_and_dispatch(pool);
}

static void check(cs_connection *connection, cs_patience patience) {
    patience.deadline = cs_earlier(patience.deadline, cs_now() + CHECK_PATIENCE);
    if (cs_session_ping(connection->session, patience))
        cs_end_orphans(connection->pool, connection->session, patience);
    restore(connection, !cs_session_failure(connection->session));
}

static void clean(cs_connection *connection, cs_patience patience, cs_reset policy) {
    cs_session *session = connection->session;
    bool ok = cs_interrupt(connection->pool, session, patience.deadline) &&
              cs_session_reset(session, connection->used && policy == CS_RESET_ALWAYS, patience);
    restore(connection, ok && cs_session_status(session) == CISTERN_CONN_IDLE);
}

static void recover(cs_connection *connection, cs_patience patience) {
    if (!cs_interrupt(connection->pool, connection->session, patience.deadline))
        cs_session_break(
            connection->session,
            cistern_error_new(CISTERN_CONNECTION_LOST,
                              "the connection was closed: a statement on it could not be cancelled"));
    cs_lock(connection->pool);
    cs_recovered_locked(connection, cs_now());
    cs_unlock_and_dispatch(connection->pool);
}

static void close_connection(cs_connection *connection) {
    cistern_pool *pool = connection->pool;
    const cistern_error *failure = cs_session_failure(connection->session);
    cistern_error *cause = failure ? cs_error_copy(failure) : NULL;
    cs_end_session(pool, connection->session, &connection->backend);
    cs_lock(pool);
    cs_time now = cs_now();
    cs_slot *slot = &connection->slot;
    CS_EMIT(pool, CISTERN_EVENT_DISCONNECT, CS_NUMBER("id", slot->id),
            CS_NUMBER("backend_pid", connection->backend.pid), CS_NUMBER("uses", slot->uses),
            CS_NUMBER("age", cs_to_seconds(now - slot->born)),
            {"reason", cistern_close_reason_name((int)slot->close_reason), 0},
            CS_TEXT("message", cause ? cistern_error_message(cause) : NULL));
    cs_pool_closed(pool->logic, slot, now);
    cs_unlock_and_dispatch(pool);
    cistern_error_free(cause);
}

void cs_run_connection_chore(cs_chore *chore) {
    cs_connection *connection = CS_CONTAINER(chore, cs_connection, chore);
    cistern_pool *pool = connection->pool;
    cs_lock(pool);
    cs_chore_kind kind = connection->chore_kind;
    cs_patience patience = cs_connect_patience_locked(pool);
    cs_reset policy = (cs_reset)pool->settings->reset;
    cs_unlock(pool);
    switch (kind) {
    case CS_CHORE_CONNECT:
        cs_open_connection(connection);
        break;
    case CS_CHORE_CHECK:
        check(connection, patience);
        break;
    case CS_CHORE_CLEAN:
        clean(connection, patience, policy);
        break;
    case CS_CHORE_RECOVER:
        recover(connection, patience);
        break;
    case CS_CHORE_INQUIRE:
        cs_inquire_locks(connection, patience);
        break;
    case CS_CHORE_CLOSE:
        close_connection(connection);
        break;
    }
}
