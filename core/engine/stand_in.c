/* For a pool that stands in for connections which a program believes to be its own. */
#include "engine/connection.h"
#include "engine/dispatch.h"

/* Long enough that a program which connects again at once costs the server nothing. */
#define LINGER (20 * CS_MILLISECOND)

bool cistern_pool_is_connected(cistern_pool *pool) {
    cs_lock(pool);
    bool connected = cs_pool_is_connected(pool->logic);
    cs_unlock(pool);
    return connected;
}

void cistern_pool_try_once(cistern_pool *pool) {
    cs_lock(pool);
    cs_pool_try_once(pool->logic, cs_now());
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
}

void cistern_pool_dismiss(cistern_pool *pool, size_t keep) {
    cs_lock(pool);
    cs_time now = cs_now();
    size_t min = (size_t)cs_pool_floor(pool->logic);
    keep = keep > min ? keep : min;
    for (cs_slot_state state = 0; state < CS_SLOT_CLOSING; state++) {
        CS_EACH(link, cs_pool_slots(pool->logic, state)) {
            cs_connection *connection = cs_connection_at(link);
            if (connection->lease || connection->caller_count > 0 || connection->slot.leaves_at)
                continue;
            if (keep > 0)
                keep--;
            else
                cs_pool_dismiss(pool->logic, &connection->slot, now + LINGER);
        }
    }
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
}

bool cistern_pool_close_dismissed(cistern_pool *pool, double age) {
    cs_lock(pool);
    cs_time now = cs_now();
    bool found = cs_pool_close_dismissed(pool->logic, now - cs_from_seconds(age), now);
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return found;
}

void cistern_pool_give_up(cistern_pool *pool, double seconds) {
    cs_lock(pool);
    cs_pool_give_up(pool->logic, cs_after(cs_now(), cs_from_seconds(seconds)));
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
}
