/* An operator's kill. */
#include "engine/kill.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/sized.h"
#include "base/text.h"

/* SplitMix64's finalizer: facts that differ a little must not cancel each other out. */
static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
}

/* The first three facts tell the connection from all others. `uses` rises with each caller that it serves,
 * sharers too, and `began` changes when the first of them leaves. */
void cs_name_holder_locked(const cs_connection *connection, char name[CISTERN_HOLDER_SIZE]) {
    const cs_slot *slot = &connection->slot;
    cs_time began = 0;
    if (connection->lease)
        began = slot->since;
    else if (connection->call_count > 0)
        began = CS_CONTAINER(connection->calls.next, cistern_call, link)->waiter.arrived;
    uint64_t facts[] = {(uint64_t)getpid(), (uint64_t)slot->born, slot->id, slot->uses, (uint64_t)began};
    uint64_t hash = 0;
    for (size_t i = 0; i < CS_COUNT(facts); i++)
        hash = mix(hash ^ facts[i]);
    /* Short enough that all the connections which a status lists fit in one request. */
    snprintf(name, CISTERN_HOLDER_SIZE, "%013" PRIx64, hash >> 12);
}

static bool is_held_by_locked(const cs_connection *connection, const char *holder) {
    char name[CISTERN_HOLDER_SIZE];
    cs_name_holder_locked(connection, name);
    return strcasecmp(name, holder) == 0;
}

/* A long name is known to the operator as it was listed, cut to fit. */
static bool is_named(const char *client, const char *name) {
    char listed[CISTERN_NAME_SIZE];
    cs_text_copy(listed, sizeof listed, client);
    return client && (strcmp(client, name) == 0 || strcmp(listed, name) == 0);
}

static bool matches_locked(const cs_connection *connection, const cistern_kill *which, cs_time now) {
    cs_holder holder = cs_holder_locked(connection, now);
    return (!which->id || which->id == connection->slot.id) &&
           (!which->client || is_named(holder.client, which->client)) &&
           (!(which->idle_for > 0) || holder.idle_for >= cs_from_seconds(which->idle_for)) &&
           (!which->holder || is_held_by_locked(connection, which->holder));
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
        if (picked->lease || picked->call_count > 0)
            cs_revoke_locked(picked, (cs_revocation){"it was killed", CISTERN_CANCELLED, true}, now);
        else
            cs_pool_condemn(pool->logic, &picked->slot, CISTERN_CLOSE_KILLED, now);
    }
    cs_unlock_and_settle(pool);
    return count;
}
