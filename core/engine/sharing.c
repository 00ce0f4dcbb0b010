#include "engine/sharing.h"

#include <string.h>

#include "engine/history.h"

/* What a group's reads may be expected to take in all, beyond the round trip. */
#define GROUP_COST (4 * CS_MILLISECOND)

static cs_statement *statement_of(cs_waiter *waiter) {
    return CS_CONTAINER(waiter, cs_statement, caller.waiter);
}

static cs_connection *connection_at(cs_link *link) {
    return CS_CONTAINER(link, cs_connection, shareable);
}

static bool is_sound_locked(const cs_connection *connection) {
    return !connection->exclusive && !connection->revoked.reason &&
           !cs_session_failure(connection->session) && connection->pool->settings->reset != CS_RESET_ALWAYS &&
           cs_session_can_be_shared(connection->session);
}

/* ---- Groups ---- */

/* It must have time to be sent again. */
bool cs_may_group(cs_connection *connection, cs_statement *statement, cs_time now) {
    cs_time allowed = cs_earlier(statement->query_timeout, statement->caller.deadline - now);
    return statement->groups && allowed >= 2 * cs_group_patience(connection) &&
           cs_session_may_group(connection->session, &statement->job, &statement->limits, now);
}

void cs_open_group(cs_connection *connection, cs_statement *statement, cs_time now) {
    connection->group.is_open = true;
    connection->group.opened_at = now;
    connection->group.cost = 0;
    cs_board(statement);
}

bool cs_group_has_room(const cs_connection *connection) {
    cs_time cost = connection->group.cost;
    return connection->group.is_open && connection->caller_count < CS_LARGEST_GROUP &&
           cost + cost / (cs_time)connection->caller_count <= GROUP_COST;
}

static bool fits_group_locked(cs_connection *connection, cs_statement *statement) {
    if (!cs_group_has_room(connection) || !statement->groups ||
        connection->group.cost + statement->read_cost > GROUP_COST || !is_sound_locked(connection))
        return false;
    const cs_statement *first = cs_statement_of(cs_call_at(connection->callers.next));
    return cs_overrides_equal(first->job.overrides, statement->job.overrides) &&
           cs_may_group(connection, statement, connection->group.opened_at);
}

static bool is_same_client(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static cs_slot *find_group_locked(cs_statement *statement) {
    const cs_caller *caller = &statement->caller;
    CS_EACH(link, cs_loop_shareable(caller->call.source.loop)) {
        cs_connection *connection = connection_at(link);
        if (connection->pool == caller->call.pool && connection->group.is_open &&
            is_same_client(cs_caller_of(cs_call_at(connection->callers.next))->waiter.client,
                           caller->waiter.client) &&
            fits_group_locked(connection, statement))
            return &connection->slot;
    }
    return NULL;
}

/* ---- Joining ---- */

void cs_plan_sharing_locked(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    const cs_settings *settings = caller->call.pool->settings;
    cistern_verb verb = statement->job.verb;
    cs_statement_prepare_locked(statement, now);
    if (caller->waiter.internal || caller->waiter.key || statement->is_bulky ||
        settings->reset == CS_RESET_ALWAYS)
        return;
    statement->groups = settings->group_reads && (verb == CISTERN_QUERY || verb == CISTERN_SCRIPT) &&
                        2 * cs_earlier(statement->read_cost, GROUP_COST) <= GROUP_COST;
    statement->queues = settings->pipeline > 1 && verb == CISTERN_QUERY && statement->is_quick;
    caller->waiter.share_key = statement->groups || statement->queues ? caller->call.source.loop : NULL;
    caller->waiter.group = statement->groups ? find_group_locked(statement) : NULL;
}

void cs_board(cs_statement *statement) {
    cs_caller *caller = &statement->caller;
    statement->boarded = true;
    caller->connection->group.cost += statement->groups ? cs_earlier(statement->read_cost, GROUP_COST) : 0;
    cs_source_expire_at(&caller->call.source, caller->deadline);
}

static bool has_queue_room_locked(const cs_connection *connection) {
    return (int64_t)connection->caller_count < connection->pool->settings->pipeline &&
           is_sound_locked(connection);
}

static cs_waiter *next_sharer_locked(cs_connection *connection, cs_time now) {
    cs_pool *logic = connection->pool->logic;
    cs_waiter *waiter =
        cs_group_has_room(connection) ? cs_pool_next_sharer(logic, &connection->slot, true, now) : NULL;
    if (waiter && fits_group_locked(connection, statement_of(waiter)))
        return waiter;
    waiter =
        has_queue_room_locked(connection) ? cs_pool_next_sharer(logic, &connection->slot, false, now) : NULL;
    if (!waiter || !statement_of(waiter)->queues)
        return NULL;
    connection->group.is_open = false;
    return waiter;
}

bool cs_gather_sharers_locked(cs_connection *connection, cs_time now) {
    size_t before = connection->caller_count;
    for (cs_waiter *waiter; (waiter = next_sharer_locked(connection, now));) {
        cs_statement *statement = statement_of(waiter);
        cs_pool_share(connection->pool->logic, &connection->slot, waiter);
        cs_take_answer_locked(&statement->caller);
        cs_board(statement);
    }
    return connection->caller_count > before;
}

/* One that has yet to leave takes it at no cost. */
static bool is_better(const cs_connection *connection, const cs_connection *other) {
    bool waits = connection->caller_count > connection->sent, other_waits = other->caller_count > other->sent;
    return waits != other_waits ? waits : connection->caller_count < other->caller_count;
}

cs_connection *cs_offer_sharing_locked(const cs_caller *caller, cs_time now) {
    cs_connection *best = NULL;
    CS_EACH(link, cs_loop_shareable(caller->call.source.loop)) {
        cs_connection *connection = connection_at(link);
        if (connection->pool == caller->call.pool &&
            (cs_group_has_room(connection) || has_queue_room_locked(connection)) &&
            (!best || is_better(connection, best)))
            best = connection;
    }
    return best && cs_gather_sharers_locked(best, now) ? best : NULL;
}
