#include "engine/leaks.h"

#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/outbox.h"

#define UNUSED "it was left unused for longer than max_hold, or than reclaim_after in a full pool"
#define HOLDS_LOCK                                                                                           \
    "select from pg_catalog.pg_locks where locktype operator(pg_catalog.=) 'advisory' "                      \
    "and pid operator(pg_catalog.=) pg_catalog.pg_backend_pid() limit 1"

void cs_report_leak_locked(cs_lease *lease, const char *reason, bool reclaimed, cs_time now) {
    const cs_slot *slot = lease->connection ? &lease->connection->slot : NULL;
    lease->pool->counters->leaks += !lease->reported;
    lease->reported = true;
    CS_EMIT(lease->pool, CISTERN_EVENT_LEAK, CS_NUMBER("id", slot ? slot->id : lease->given_up.id),
            {"reason", reason, 0}, {"action", reclaimed ? "reclaimed" : "reported", 0},
            CS_TEXT("client", lease->client), CS_TEXT("where", lease->where),
            CS_TEXT("statement", *lease->statement ? lease->statement : NULL),
            CS_NUMBER("held_for", cs_to_seconds(slot ? now - slot->since : lease->given_up.held_for)),
            CS_NUMBER("idle_for", cs_to_seconds(slot ? now - lease->used_at : lease->given_up.idle_for)));
}

/* An operator who sets reclaim_after wants even these back. */
static bool may_lie_unused_locked(const cs_connection *connection) {
    return connection->lease->kept && !connection->recovering && !connection->lease->max_hold &&
           connection->pool->settings->reclaim_after == CS_NEVER &&
           cs_session_status(connection->session) == CISTERN_CONN_IDLE &&
           (connection->lease->kept_with_state || !cs_session_shows_state(connection->session));
}

cs_time cs_hold_limit_locked(const cs_lease *lease) {
    const cistern_pool *pool = lease->pool;
    if (lease->max_hold)
        return lease->max_hold;
    return cs_pool_hold_limit(pool->logic, &lease->connection->slot,
                              lease->locks == CS_LOCKS_HELD ? CS_NEVER : pool->settings->max_hold);
}

/* A transaction's locks end with it, and max_hold is there to end it. */
static bool may_hold_lock_locked(const cs_connection *connection) {
    return connection->lease->locks == CS_LOCKS_UNKNOWN && !connection->recovering &&
           cs_session_status(connection->session) == CISTERN_CONN_IDLE &&
           cs_session_may_have_state(connection->session) && !cs_session_is_pooled(connection->session);
}

static void take_back_locked(cs_lease *lease, cs_time now) {
    cs_connection *connection = lease->connection;
    if (may_hold_lock_locked(connection)) {
        connection->recovering = connection->inquiring = true;
        cs_assign_chore_locked(connection, CS_CHORE_INQUIRE);
        return;
    }
    bool held = lease->locks == CS_LOCKS_HELD;
    bool may_be_held = lease->locks == CS_LOCKS_UNKNOWN && !connection->recovering &&
                       cs_session_shows_state(connection->session);
    const char *reason = held          ? UNUSED ", and its advisory lock was released"
                         : may_be_held ? UNUSED ", and any advisory lock went with it"
                                       : UNUSED;
    cs_report_leak_locked(lease, reason, true, now);
    /* No cleaning would release the lock. */
    bool closes = (held || may_be_held) && connection->pool->settings->reset == CS_RESET_NEVER;
    cs_revoke_locked(connection, (cs_revocation){reason, CISTERN_CANCELLED, closes}, now);
}

void cs_inquire_locks(cs_connection *connection, cs_patience patience) {
    cistern_result *found = cs_session_ask(connection->session, HOLDS_LOCK, patience, NULL);
    cs_lock(connection->pool);
    cs_lease *lease = connection->lease;
    cs_time used_at = lease ? lease->used_at : 0;
    /* Where the server will not say, the statements' text must do. */
    if (lease && (found ? cistern_result_rows(found) > 0 : cs_session_shows_state(connection->session)))
        lease->locks = CS_LOCKS_HELD;
    else if (lease)
        lease->locks = CS_LOCKS_NONE;
    connection->inquiring = false;
    cs_recovered_locked(connection, cs_now());
    if (lease)
        lease->used_at = used_at;
    cs_wake_manager_locked(connection->pool, 0);
    cs_unlock_and_dispatch(connection->pool);
    cistern_result_free(found);
}

/* The limit on a lease loosens as use falls, so those unused longest go first, one at a time. */
cs_time cs_patrol_leases_locked(cistern_pool *pool, cs_time now) {
    for (;;) {
        cs_time due = CS_NEVER;
        cs_lease *oldest = NULL;
        CS_EACH(link, cs_pool_slots(pool->logic, CS_SLOT_BUSY)) {
            cs_connection *connection = cs_connection_at(link);
            cs_lease *lease = connection->lease;
            due = lease ? now + CS_LEASE_PATROL : due;
            if (!lease || lease->call || connection->revoked.reason || connection->inquiring ||
                lease->max_hold == CS_NEVER || may_lie_unused_locked(connection))
                continue;
            cs_time unused = now - lease->used_at;
            if (unused >= cs_hold_limit_locked(lease))
                oldest = oldest && oldest->used_at <= lease->used_at ? oldest : lease;
            else if (unused >= pool->settings->leak_after && !lease->reported)
                cs_report_leak_locked(lease, "it has been unused for longer than leak_after", false, now);
        }
        if (!oldest)
            return due;
        take_back_locked(oldest, now);
    }
}
