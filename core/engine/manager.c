#include "engine/manager.h"

#include <unistd.h>

#include "engine/closing.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/leaks.h"
#include "engine/outbox.h"
#include "engine/targets.h"
#include "engine/upkeep.h"
#include "loop/poller.h"

#define SAMPLE_INTERVAL CS_SECOND

enum {
    MAX_CANCELLERS = 64 /* each can be stuck for as long as the network is */
};

/* A pool with a policy gets its samples from the policy's runs. */
static cs_time sample_locked(cistern_pool *pool, cs_time now) {
    cs_sampling *sampling = &pool->sampling;
    if (pool->has_policy || !cs_wants(pool, CISTERN_EVENT_SAMPLE))
        return sampling->due = CS_NEVER;
    if (sampling->due < CS_NEVER && now < sampling->due)
        return sampling->due;
    cistern_stats stats = {.size = sizeof stats};
    cs_pool_stats(pool->logic, &stats, now);
    if (sampling->due < CS_NEVER)
        cs_emit_sample_locked(pool, &sampling->last, &stats);
    sampling->last = stats;
    return sampling->due = now + SAMPLE_INTERVAL;
}

static cs_time tick_locked(cistern_pool *pool, cs_time now) {
    cs_time due = cs_earlier(cs_patrol_leases_locked(pool, now), sample_locked(pool, now));
    due = cs_earlier(due, cs_follow_credentials_locked(pool, now));
    due = cs_earlier(due, cs_probe_candidate_locked(pool, now));
    due = cs_earlier(due, pool->hooks->follow_settings_locked(pool));
    if (pool->closing && now >= pool->close.deadline)
        cs_force_close_locked(pool, now);
    else if (pool->closing)
        due = cs_earlier(due, pool->close.deadline);
    cs_pool_tick(pool->logic, now);
    due = cs_earlier(due, cs_close_unused_stop_locked(pool, now));
    return cs_earlier(due, cs_pool_next_tick(pool->logic));
}

/* False if the pool has ended. */
static bool tick(cistern_pool *pool) {
    cs_lock(pool);
    if (pool->close.ended) {
        cs_unlock(pool);
        return false;
    }
    pool->manager_due = tick_locked(pool, cs_now());
    cs_upkeep_schedule_locked(pool, pool->manager_due);
    cs_unlock_and_dispatch(pool);
    return true;
}

/* One that is lent stays with its holder, whose next statement fails. */
static void condemn_locked(cistern_pool *pool, uint32_t slot_id) {
    static const cs_slot_state states[] = {CS_SLOT_IDLE, CS_SLOT_BUSY};
    for (size_t i = 0; i < CS_COUNT(states); i++) {
        CS_EACH(link, cs_pool_slots(pool->logic, states[i])) {
            cs_slot *slot = &cs_connection_at(link)->slot;
            if ((uint32_t)slot->id == slot_id) {
                cs_pool_condemn(pool->logic, slot, CISTERN_CLOSE_BROKEN, cs_now());
                return;
            }
        }
    }
}

static void hang_up(cistern_pool *pool, uint32_t slot_id) {
    cs_lock(pool);
    condemn_locked(pool, slot_id);
    cs_wake_manager_locked(pool, 0);
    cs_unlock_and_dispatch(pool);
}

/* Freeing a pool runs its user's code, which may block, so a helper drops the manager's pin. */
static void drop_pin(cs_chore *chore) {
    cistern_pool_unpin(chore->pool);
}

/* True if it was the last. */
static bool retire(cistern_pool *pool) {
    cs_lock(pool);
    cs_add_chore_locked(pool, &pool->last_chore, drop_pin);
    cs_outbox outbox;
    cistern_workers *helpers = cs_outbox_take_locked(pool, &outbox), *cancellers = pool->threads.cancellers;
    if (pool->threads.stop >= 0)
        close(pool->threads.stop);
    pool->threads = CS_NO_THREADS;
    cs_unlock(pool);
    cistern_workers_unref(cancellers);
    bool was_last = cs_upkeep_leave(pool);
    cs_outbox_send(&outbox, helpers);
    return was_last;
}

static void *run(void *unused) {
    (void)unused;
    for (;;) {
        cs_hang_up hang_ups[CS_POLL_BATCH];
        size_t count = cs_upkeep_wait(hang_ups);
        for (size_t i = 0; i < count; i++)
            hang_up(hang_ups[i].pool, hang_ups[i].slot_id);
        cs_time now = cs_now();
        for (cistern_pool *pool; (pool = cs_upkeep_take_due(now));) {
            if (!tick(pool) && retire(pool))
                return NULL;
        }
    }
}

bool cs_start_manager(cistern_pool *pool, cistern_error **error) {
    cs_threads threads = CS_NO_THREADS;
    threads.cancellers = cs_upkeep_new_workers("cistern-cancel", 0, MAX_CANCELLERS, error);
    if (!threads.cancellers || !cs_upkeep_join(pool, run, &threads, error)) {
        cistern_workers_unref(threads.cancellers);
        return false;
    }
    cistern_pool_pin(pool);
    cs_lock(pool);
    pool->threads = threads;
    pool->manager_due = pool->sampling.due = CS_NEVER;
    pool->started = true;
    cs_wake_manager_locked(pool, 0);
    pool->hooks->follow_settings_locked(pool);
    cs_pool_set_transient(pool->logic, false, cs_now());
    cs_unlock_and_dispatch(pool);
    return true;
}
