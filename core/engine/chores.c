#include "engine/chores.h"

#include "base/error.h"
#include "engine/cancel.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/leaks.h"
#include "engine/outbox.h"
#include "engine/sessions.h"
#include "engine/standby.h"
#include "engine/targets.h"
#include "engine/upkeep.h"

/* A ping takes a round trip, so waiting as long as for a connect would only keep a dead slot occupied. */
#define CHECK_PATIENCE (2 * CS_SECOND)
#define CANDIDATE_PAUSE (2 * CS_SECOND)

/* ---- Opening ---- */

static void pass_notice(void *context, const cistern_error *notice) {
    cs_connection *connection = context;
    cs_lock(connection->pool);
    if (connection->lease)
        cs_keep_notice_locked(connection->lease, notice);
    CS_EMIT(connection->pool, CISTERN_EVENT_NOTICE, CS_NUMBER("id", connection->slot.id),
            {"message", cistern_error_message(notice), 0},
            CS_TEXT("severity", cistern_error_detail(notice, "severity")),
            CS_TEXT("code", cistern_error_detail(notice, "sqlstate")),
            CS_TEXT("detail", cistern_error_detail(notice, "detail")),
            CS_TEXT("hint", cistern_error_detail(notice, "hint")),
            CS_TEXT("context", cistern_error_detail(notice, "context")));
    cs_unlock(connection->pool);
}

/* The list only grows, and its strings stay for as long as the pool. */
static void warm_up(cistern_pool *pool, cs_session *session, cs_patience patience) {
    for (size_t i = 0; !cs_session_failure(session); i++) {
        cs_lock(pool);
        const char *sql = i < pool->warm_count ? pool->warm[i] : NULL;
        cs_session_limits limits = cs_session_limits_locked(pool);
        cs_unlock(pool);
        if (!sql)
            return;
        cs_session_warm(session, sql, &limits, patience);
    }
}

/* It closes a session that cannot be made ready. */
static bool make_ready(cs_connection *connection, cs_session *session, cs_patience patience,
                       cistern_error **error) {
    cistern_pool *pool = connection->pool;
    cs_session_set_handlers(session, &(cs_session_handlers){.notice = pass_notice, .context = connection});
    if (cs_start_session(pool, session, patience, error)) {
        warm_up(pool, session, patience);
        cs_end_orphans(pool, session, patience);
        if (!cs_session_failure(session))
            return true;
        cs_fail_with(error, cs_error_copy(cs_session_failure(session)));
    }
    cs_backend backend = {cs_session_backend_pid(session), connection->slot.born, cs_now()};
    cs_end_session(pool, session, &backend);
    return false;
}

/* A candidate's own connect_timeout is for a probe alone, which no caller waits for, and for one at a time.
 */
static cs_patience patience_for(cs_connection *connection, const cs_target *target) {
    cistern_pool *pool = connection->pool;
    cs_lock(pool);
    cs_patience patience = cs_connect_patience_locked(pool);
    if (target == pool->targets.candidate && connection->slot.probe && !pool->settings->has_connect_timeout &&
        target->connect_timeout > pool->settings->connect_timeout)
        pool->targets.candidate_due = patience.deadline = cs_now() + target->connect_timeout;
    cs_unlock(pool);
    return patience;
}

static cs_session *open_session(cs_connection *connection, cs_target *target, cs_login *login,
                                cistern_error **error) {
    cs_patience patience = patience_for(connection, target);
    cs_session *session = cs_session_connect(target, login, patience, error);
    if (!session)
        return NULL;
    bool on_standby = target->prefer_standby && !cs_session_fallback(session);
    cistern_error *failure = NULL;
    if (!make_ready(connection, session, patience, &failure)) {
        /* A standby may let us in and still be of no use, as when it lags behind what init_sql needs. */
        session = on_standby ? cs_session_connect_only(target, login, false, 0, patience, NULL) : NULL;
        if (!session || !make_ready(connection, session, patience, NULL)) {
            cs_fail_with(error, failure);
            return NULL;
        }
        cistern_error_free(failure);
    }
    return session;
}

static cs_session *try_candidate(cs_connection *connection, cs_target *candidate, cs_login *login,
                                 cistern_error **error) {
    cistern_pool *pool = connection->pool;
    cs_session *session = open_session(connection, candidate, login, error);
    cs_lock(pool);
    if (session && pool->targets.candidate == candidate) {
        cs_adopt_candidate_locked(pool);
        /* It may have run an init_sql that has been replaced since. */
        cs_pool_replace_all(pool->logic, connection->slot.outdated ? NULL : &connection->slot, cs_now());
    } else if (pool->targets.candidate == candidate) {
        cs_error_reword(*error, "the newly configured connection settings do not work: %s",
                        cistern_error_message(*error));
        if (cs_login_was_refused(*error))
            cs_doubt_login_locked(pool, login);
        pool->targets.candidate_due = cs_now() + CANDIDATE_PAUSE;
        cs_wake_manager_locked(pool, pool->targets.candidate_due);
    }
    cs_unlock_and_dispatch(pool);
    return session;
}

/* A login that a rotation has overtaken is no failure: the connect is made again with the next. */
static void fail_connect_locked(cs_connection *connection, cs_login *login, const cistern_error *failure,
                                const cistern_error *new_failure) {
    cistern_pool *pool = connection->pool;
    if (cs_login_was_refused(failure) && !cs_login_refused_locked(pool, login, failure))
        cs_pool_put_off(pool->logic, &connection->slot, cs_now());
    else
        cs_pool_connected(pool->logic, &connection->slot,
                          cistern_error_message(new_failure ? new_failure : failure), cs_now());
}

/* While new settings fail, the pool goes on with the last that worked, and says so. */
static void open_connection(cs_connection *connection) {
    cistern_pool *pool = connection->pool;
    cistern_error *bad_edit = cs_follow_files(pool);
    cs_lock(pool);
    cs_time start = cs_now();
    cs_login *login;
    if (!cs_take_login_locked(pool, &login)) {
        cs_pool_put_off(pool->logic, &connection->slot, start);
        cs_unlock_and_dispatch(pool);
        cistern_error_free(bad_edit);
        return;
    }
    cs_target *target = cs_target_ref(pool->targets.current),
              *candidate = cs_target_ref(pool->targets.candidate);
    bool candidate_first = candidate && start >= pool->targets.candidate_due;
    bool is_probe = connection->slot.probe;
    int poller = pool->threads.poller;
    cs_unlock(pool);

    cistern_error *new_failure = NULL, *failure = NULL;
    cs_session *session = candidate_first ? try_candidate(connection, candidate, login, &new_failure) : NULL;
    /* No caller needs a probe, and a spare connection would only push out one that works. */
    if (!session && !(is_probe && new_failure))
        session = open_session(connection, target, login, &failure);
    const cs_target *reached = session && (!candidate_first || new_failure) ? target : candidate;
    if (!session && candidate && !candidate_first)
        session = try_candidate(connection, candidate, login, &new_failure);
    /* Without this watch, a hang-up is still found at the next checkout. */
    if (session && poller >= 0)
        cs_upkeep_watch(pool, poller, cs_session_fd(session), connection->slot.id);

    cs_lock(pool);
    cs_time now = cs_now();
    if (session) {
        connection->session = session;
        connection->user = cs_login_worked_locked(pool, reached, login);
        connection->heard_at = now;
        connection->backend = (cs_backend){cs_session_backend_pid(session), start, now};
        CS_EMIT(pool, CISTERN_EVENT_CONNECT, CS_NUMBER("id", connection->slot.id),
                CS_NUMBER("backend_pid", connection->backend.pid),
                CS_NUMBER("duration", cs_to_seconds(now - start)));
    }
    /* The settings may have changed again while it connected, or changed back. */
    if (session && (reached != pool->targets.current || cs_user_is_replaced_locked(pool, connection->user)))
        cs_pool_condemn(pool->logic, &connection->slot, CISTERN_CLOSE_RECONFIGURED, now);
    if (session && cs_session_fallback(session))
        cs_seek_standby_locked(pool);
    if (session)
        cs_pool_connected(pool->logic, &connection->slot, NULL, now);
    else
        fail_connect_locked(connection, login, failure, new_failure);
    if (session && (new_failure || bad_edit))
        cs_report_setback_locked(pool, cistern_error_message(new_failure ? new_failure : bad_edit));
    cs_unlock_and_dispatch(pool);
    cs_login_unref(login);
    cs_target_unref(target);
    cs_target_unref(candidate);
    cistern_error_free(failure);
    cistern_error_free(new_failure);
    cistern_error_free(bad_edit);
}

/* ---- Once it is open ---- */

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
    cs_polled_clear(&connection->polled);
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
        open_connection(connection);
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
