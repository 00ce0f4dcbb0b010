#include "engine/connection.h"

#include "engine/outbox.h"

/* A connection heard from this recently is not worth the system call of a look. */
#define FRESH (200 * CS_MICROSECOND)

cs_connection *cs_find_connection_locked(cistern_pool *pool, uint64_t id) {
    for (cs_slot_state state = 0; state < CS_SLOT_STATES; state++)
        CS_EACH(link, cs_pool_slots(pool->logic, state))
            if (cs_connection_at(link)->slot.id == id)
                return cs_connection_at(link);
    return NULL;
}

void cs_assign_chore_locked(cs_connection *connection, cs_chore_kind kind) {
    connection->chore_kind = kind;
    cs_add_chore_locked(connection->pool, &connection->chore, connection->pool->run_connection_chore);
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
        cs_pool_condemn(pool->logic, slot,
                        pool->close.forced ? CISTERN_CLOSE_POOL_CLOSED : CISTERN_CLOSE_KILLED, now);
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
        cs_assign_chore_locked(connection, CS_CHORE_CLEAN);
}

bool cs_looks_alive(cs_connection *connection, cs_time now) {
    if (now - connection->heard_at < FRESH || cs_session_status(connection->session) == CISTERN_CONN_BUSY)
        return true;
    connection->heard_at = now;
    return cs_session_look(connection->session);
}

cs_session_limits cs_session_limits_locked(const cistern_pool *pool) {
    static const cs_cleaning cleanings[] = {[CS_RESET_AUTO] = CS_CLEAN_AS_NEEDED,
                                            [CS_RESET_ALWAYS] = CS_CLEAN_BY_HELPER,
                                            [CS_RESET_NEVER] = CS_CLEAN_NEVER};
    const cs_settings *settings = pool->settings;
    return (cs_session_limits){settings->statement_cache, settings->statement_cache_size,
                               settings->statement_idle,  pool->cache_generation,
                               settings->max_result_size, cleanings[settings->reset]};
}
