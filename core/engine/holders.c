/* Who has each connection: listing them, and an operator's kill of those that match. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/sized.h"
#include "base/text.h"
#include "engine/dispatch.h"
#include "engine/lease.h"
#include "engine/witness.h"

typedef struct {
    const char *client, *where, *statement; /* each may be NULL */
    bool running;
    cs_time idle_for;
    char name[CISTERN_HOLDER_SIZE]; /* see cistern_connection_info */
} holder_info;

/* The first three facts tell the connection from all others. `uses` rises with each caller that it serves,
 * sharers too, and `began` changes when the first of them leaves. */
static void name_holder(const cs_connection *connection, const cs_caller *first,
                        char name[CISTERN_HOLDER_SIZE]) {
    const cs_slot *slot = &connection->slot;
    cs_time began = 0;
    if (connection->lease)
        began = slot->since;
    else if (first)
        began = first->waiter.arrived;
    uint64_t facts[] = {(uint64_t)getpid(), (uint64_t)slot->born, slot->id, slot->uses, (uint64_t)began};
    uint64_t hash = cs_text_hash((const char *)facts, sizeof facts);
    /* Short enough that all the connections which a status lists fit in one request. */
    snprintf(name, CISTERN_HOLDER_SIZE, "%013" PRIx64, hash >> 12);
}

static holder_info holder_locked(const cs_connection *connection, cs_time now) {
    holder_info holder = {0};
    const cs_lease *lease = connection->lease;
    if (lease)
        holder =
            (holder_info){lease->client, lease->where, lease->statement, .idle_for = now - lease->used_at};
    else if (connection->slot.state == CS_SLOT_IDLE || connection->slot.state == CS_SLOT_CHECKING)
        holder.idle_for = now - connection->slot.since;
    const cs_caller *first =
        connection->caller_count > 0 ? cs_caller_of(cs_call_at(connection->callers.next)) : NULL;
    if (first) {
        const cs_statement *statement = cs_statement_of(&first->call);
        holder.client = lease ? lease->client : first->waiter.client;
        holder.statement = statement && statement->job.sql ? statement->job.sql : holder.statement;
        holder.running = statement != NULL;
        holder.idle_for = 0;
    }
    name_holder(connection, first, holder.name);
    return holder;
}

/* ---- Listing ---- */

static cistern_connection_info describe_locked(const cs_connection *connection, cs_time now) {
    static const char *const states[] = {
        [CS_SLOT_CONNECTING] = "connecting", [CS_SLOT_IDLE] = "idle",         [CS_SLOT_BUSY] = "busy",
        [CS_SLOT_CHECKING] = "checking",     [CS_SLOT_CLEANING] = "cleaning", [CS_SLOT_CLOSING] = "closing",
    };
    const cs_slot *slot = &connection->slot;
    holder_info holder = holder_locked(connection, now);
    cistern_connection_info info = {
        .id = slot->id,
        .state = states[slot->state],
        .backend_pid = connection->backend.pid,
        .uses = slot->uses,
        .age = cs_to_seconds(now - slot->born),
        .held_for = slot->state == CS_SLOT_BUSY ? cs_to_seconds(now - slot->since) : 0,
        .idle_for = cs_to_seconds(holder.idle_for),
        .running = holder.running,
        .sharers = connection->caller_count > 1 ? (int64_t)connection->caller_count - 1 : 0,
        .leaked = cs_is_leaked_locked(connection),
    };
    cs_text_copy(info.holder, sizeof info.holder, holder.name);
    cs_text_copy(info.client, sizeof info.client, holder.client);
    cs_text_copy(info.where, sizeof info.where, holder.where);
    cs_text_copy_sql(info.statement, sizeof info.statement, holder.statement);
    return info;
}

size_t cistern_pool_connections(cistern_pool *pool, cistern_connection_info *out, size_t capacity) {
    size_t count = 0;
    cistern_pool_start(pool, NULL);
    cs_lock(pool);
    cs_time now = cs_now();
    for (cs_slot_state state = 0; state < CS_SLOT_STATES; state++) {
        CS_EACH(link, cs_pool_slots(pool->logic, state)) {
            cistern_connection_info info = describe_locked(cs_connection_at(link), now);
            cs_sized_store(out, capacity, count++, &info, sizeof info);
        }
    }
    cs_unlock(pool);
    return count;
}

/* ---- Killing ---- */

/* A long name is known to the operator as it was listed, cut to fit. */
static bool is_named(const char *client, const char *name) {
    char listed[CISTERN_NAME_SIZE];
    cs_text_copy(listed, sizeof listed, client);
    return client && (strcmp(client, name) == 0 || strcmp(listed, name) == 0);
}

static bool matches_locked(const cs_connection *connection, const cistern_kill *which, cs_time now) {
    holder_info holder = holder_locked(connection, now);
    return (!which->id || which->id == connection->slot.id) &&
           (!which->client || is_named(holder.client, which->client)) &&
           (!(which->idle_for > 0) || holder.idle_for >= cs_from_seconds(which->idle_for)) &&
           (!which->holder || strcasecmp(holder.name, which->holder) == 0);
}

size_t cistern_pool_kill(cistern_pool *pool, const cistern_kill *which) {
    which = cs_sized_read(which, &(cistern_kill){0}, sizeof *which);
    size_t count = 0;
    cs_lock(pool);
    cs_time now = cs_now();
    /* They are picked first, because stopping one can move others between the lists. */
    cs_connection *picked = NULL;
    for (cs_slot_state state = 0; state < CS_SLOT_CLOSING; state++) {
        CS_EACH(link, cs_pool_slots(pool->logic, state)) {
            cs_connection *connection = cs_connection_at(link);
            if (matches_locked(connection, which, now)) {
                connection->next_picked = picked;
                picked = connection;
            }
        }
    }
    for (; picked; picked = picked->next_picked, count++) {
        if (picked->lease || picked->caller_count > 0)
            cs_revoke_locked(picked, (cs_revocation){"it was killed", CISTERN_CANCELLED, true}, now);
        else
            cs_pool_condemn(pool->logic, &picked->slot, CISTERN_CLOSE_KILLED, now);
    }
    CS_WITNESS(pool, action_locked,
               &(cs_action){"kill", .count = count, .is_part = which->id && which->holder});
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return count;
}
