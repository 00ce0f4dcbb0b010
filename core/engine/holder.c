#include "engine/holder.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "engine/lease.h"

/* SplitMix64's finalizer: facts that differ a little must not cancel each other out. */
static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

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
    uint64_t hash = 0;
    for (size_t i = 0; i < CS_COUNT(facts); i++)
        hash = mix(hash ^ facts[i]);
    /* Short enough that all the connections which a status lists fit in one request. */
    snprintf(name, CISTERN_HOLDER_SIZE, "%013" PRIx64, hash >> 12);
}

cs_holder cs_holder_locked(const cs_connection *connection, cs_time now) {
    cs_holder holder = {0};
    const cs_lease *lease = connection->lease;
    if (lease)
        holder = (cs_holder){lease->client, lease->where, lease->statement, .idle_for = now - lease->used_at};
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
