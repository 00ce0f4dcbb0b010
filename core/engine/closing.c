#include "engine/closing.h"

#include "engine/addon.h"
#include "engine/lease.h"
#include "engine/outbox.h"
#include "loop/poller.h"

static bool lingers_locked(cistern_pool *pool) {
    bool needed = pool->closing && pool->close.lookups > 0;
    CS_EACH(link, &pool->addons)
        needed |= cs_addon_at(link)->hooks->needs_connection;
    return needed && !pool->close.forced;
}

void cs_update_linger_locked(cistern_pool *pool) {
    cs_pool_linger(pool->logic, lingers_locked(pool), cs_now());
}

void cs_count_lookups_locked(cistern_pool *pool, int change) {
    pool->close.lookups += change;
    if (pool->closing)
        cs_update_linger_locked(pool);
}

void cs_begin_close_locked(cistern_pool *pool, cs_time deadline) {
    cs_wake_manager_locked(pool, deadline);
    if (pool->closing) {
        pool->close.deadline = cs_earlier(pool->close.deadline, deadline);
        return;
    }
    pool->closing = true;
    pool->close.deadline = deadline;
    cs_update_linger_locked(pool);
    cs_pool_close(pool->logic, false, cs_now());
    CS_EACH(link, &pool->addons)
        cs_addon_at(link)->hooks->close_locked(cs_addon_at(link));
}

void cs_force_close_locked(cistern_pool *pool, cs_time now) {
    if (pool->close.forced)
        return;
    pool->close.forced = true;
    cistern_stats stats;
    cs_pool_stats(pool->logic, &stats, now);
    pool->close.interrupted = (size_t)stats.waiting; /* which leaves housekeeping out */
    cs_pool_close(pool->logic, true, now);
    CS_EACH(link, cs_pool_slots(pool->logic, CS_SLOT_BUSY)) {
        cs_connection *connection = cs_connection_at(link);
        pool->close.interrupted +=
            connection->lease ? !connection->lease->internal : connection->caller_count;
        cs_revoke_locked(connection, (cs_revocation){"the pool was closed", CISTERN_CLOSED, true}, now);
    }
}

void cs_follow_close_locked(cistern_pool *pool) {
    bool serves = cs_pool_waiting(pool->logic) > 0 ||
                  (cs_pool_count(pool->logic, CS_SLOT_BUSY) > 0 && !pool->close.forced);
    if (pool->close.ended || serves || lingers_locked(pool))
        return;
    if (pool->threads.stop >= 0)
        cs_bell_ring(pool->threads.stop);
    pool->close.ended = cs_pool_total(pool->logic) == 0 && cs_list_empty(&pool->addons);
    if (pool->close.ended)
        cs_wake_manager_locked(pool, 0);
}
