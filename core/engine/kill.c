/* An operator's kill. */
#include <string.h>
#include <strings.h>

#include "base/sized.h"
#include "base/text.h"
#include "engine/dispatch.h"
#include "engine/holder.h"
#include "engine/lease.h"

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
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return count;
}
