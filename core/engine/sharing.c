#include "engine/sharing.h"

#include "engine/outbox.h"

/* A statement that keeps a connection longer than this, beyond the round trip, does not share one. */
#define QUICK (10 * CS_MILLISECOND)

const void *cs_share_key_locked(const cs_statement *statement) {
    const cs_caller *caller = &statement->caller;
    const cistern_pool *pool = caller->call.pool;
    if (pool->settings->pipeline <= 1 || statement->job.verb != CISTERN_QUERY || caller->waiter.internal ||
        caller->waiter.key || pool->settings->reset == CS_RESET_ALWAYS)
        return NULL;
    const cs_statement_record *record = cs_statements_find(pool->statements, statement->job.hash);
    return record && !record->exclusive && record->cost < QUICK ? caller->call.source.loop : NULL;
}

static bool has_room_locked(const cs_connection *connection) {
    const cs_settings *settings = connection->pool->settings;
    return (int64_t)connection->caller_count < settings->pipeline && !connection->exclusive &&
           !connection->revoked.reason && !cs_session_failure(connection->session) &&
           settings->reset != CS_RESET_ALWAYS && cs_session_can_be_shared(connection->session);
}

void cs_gather_sharers_locked(cs_connection *connection, cs_time now) {
    cs_pool *logic = connection->pool->logic;
    for (cs_waiter *waiter;
         has_room_locked(connection) && (waiter = cs_pool_next_sharer(logic, &connection->slot, now));) {
        cs_caller *caller = CS_CONTAINER(waiter, cs_caller, waiter);
        caller->joined = true;
        cs_take_answer_locked(caller);
        cs_wake_call_locked(&caller->call);
    }
}

void cs_offer_sharing_locked(const cs_caller *caller, cs_time now) {
    cs_connection *emptiest = NULL;
    CS_EACH(link, cs_loop_shareable(caller->call.source.loop)) {
        cs_connection *connection = CS_CONTAINER(link, cs_connection, shareable);
        if (connection->pool == caller->call.pool && has_room_locked(connection) &&
            (!emptiest || connection->caller_count < emptiest->caller_count))
            emptiest = connection;
    }
    if (emptiest)
        cs_gather_sharers_locked(emptiest, now);
}
