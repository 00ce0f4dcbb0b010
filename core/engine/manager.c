/* The manager thread keeps house: it gives the logic its ticks, notices connections that the server closed,
 * patrols leases, and enforces a close's deadline. It does no I/O on a session, so nothing can stall it. */
#include <errno.h>
#include <unistd.h>

#include "base/error.h"
#include "base/thread.h"
#include "engine/engine.h"
#include "loop/poller.h"

#define SAMPLE_INTERVAL CS_SECOND
#define PROBE_INTERVAL (2 * CS_SECOND)

enum {
    BELL_TAG = 0, /* a slot's id is never 0 */
    MAX_HELPERS = 1024,
    MAX_CANCELLERS = 64 /* each can be stuck for as long as the network is */
};

typedef struct {
    cistern_pool *pool;
    cistern_stats sampled;
    cs_time sample_due, probe_due;
} manager;

/* A pool with a policy gets its samples from the policy's runs. */
static cs_time sample_locked(manager *manager, cs_time now) {
    cistern_pool *pool = manager->pool;
    if (pool->has_policy || !cs_wants(pool, CISTERN_EVENT_SAMPLE))
        return manager->sample_due = CS_NEVER;
    if (manager->sample_due < CS_NEVER && now < manager->sample_due)
        return manager->sample_due;
    cistern_stats stats = {.size = sizeof stats};
    cs_pool_stats(pool->logic, &stats, now);
    if (manager->sample_due < CS_NEVER)
        cs_emit_sample_locked(pool, &manager->sampled, &stats);
    manager->sampled = stats;
    return manager->sample_due = now + SAMPLE_INTERVAL;
}

static cs_time probe_locked(manager *manager, cs_time now) {
    cistern_pool *pool = manager->pool;
    if (!pool->candidate || pool->closing)
        return CS_NEVER;
    if (now >= pool->candidate_due && (now >= manager->probe_due || pool->candidate_is_new)) {
        pool->candidate_is_new = false;
        manager->probe_due = now + PROBE_INTERVAL;
        cs_pool_probe(pool->logic, now);
    }
    return manager->probe_due > pool->candidate_due ? manager->probe_due : pool->candidate_due;
}

static cs_time keep_house_locked(manager *manager, cs_time now) {
    cistern_pool *pool = manager->pool;
    cs_time due = cs_earlier(cs_patrol_leases_locked(pool, now), sample_locked(manager, now));
    due = cs_earlier(due, probe_locked(manager, now));
    due = cs_earlier(due, cs_follow_budget_locked(pool));
    if (pool->closing && now >= pool->close_deadline)
        cs_force_close_locked(pool, now);
    else if (pool->closing)
        due = cs_earlier(due, pool->close_deadline);
    cs_pool_tick(pool->logic, now);
    return cs_earlier(due, cs_pool_next_tick(pool->logic));
}

/* One that is lent stays with its holder, whose next statement fails. */
static void hang_up_locked(cistern_pool *pool, uint64_t id, cs_time now) {
    static const cs_slot_state states[] = {CS_SLOT_IDLE, CS_SLOT_BUSY};
    for (size_t i = 0; i < CS_COUNT(states); i++) {
        CS_EACH(link, cs_pool_slots(pool->logic, states[i])) {
            cs_slot *slot = &cs_connection_at(link)->slot;
            if (slot->id == id) {
                cs_pool_condemn(pool->logic, slot, CISTERN_CLOSE_BROKEN, now);
                return;
            }
        }
    }
}

typedef struct {
    cistern_workers *helpers, *cancellers;
    int poller, bell, stop;
} equipment;

static void put_away(equipment *kit) {
    int fds[] = {kit->poller, kit->bell, kit->stop};
    for (size_t i = 0; i < CS_COUNT(fds); i++) {
        if (fds[i] >= 0)
            close(fds[i]);
    }
    if (kit->helpers)
        cistern_workers_unref(kit->helpers);
    if (kit->cancellers)
        cistern_workers_unref(kit->cancellers);
}

static void swap_locked(cistern_pool *pool, equipment *kit) {
    equipment old = {pool->helpers, pool->cancellers, pool->poller, pool->bell, pool->stop};
    pool->helpers = kit->helpers;
    pool->cancellers = kit->cancellers;
    pool->poller = kit->poller;
    pool->bell = kit->bell;
    pool->stop = kit->stop;
    *kit = old;
}

static void *run(void *argument) {
    manager manager = {.pool = argument, .sample_due = CS_NEVER};
    cistern_pool *pool = manager.pool;
    cs_lock(pool);
    while (!pool->ended) {
        cs_time now = cs_now();
        /* A time that was asked for stands, or every short lease would ring the bell again. */
        cs_time asked = pool->manager_due > now ? pool->manager_due : CS_NEVER;
        cs_time due = pool->manager_due = cs_earlier(keep_house_locked(&manager, now), asked);
        int poller = pool->poller;
        cs_unlock(pool);
        uint64_t tags[CS_POLL_BATCH];
        int count = cs_poller_wait(poller, tags, due < CS_NEVER ? due - now : CS_NEVER);
        cs_lock(pool);
        for (int i = 0; i < count; i++) {
            if (tags[i] != BELL_TAG)
                hang_up_locked(pool, tags[i], cs_now());
        }
    }
    equipment kit = {NULL, NULL, -1, -1, -1};
    swap_locked(pool, &kit);
    cs_unlock(pool);
    put_away(&kit);
    cistern_pool_unpin(pool);
    return NULL;
}

static cistern_workers *hire(const char *name, int min, int max, cistern_error **error) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_CACHED, &settings);
    settings.min = min;
    settings.max = settings.limit = max;
    settings.keep_alive = 5;
    return cistern_workers_new(name, &settings, NULL, error);
}

static bool equip(equipment *kit, cistern_error **error) {
    if ((kit->poller = cs_poller_new()) < 0 || (kit->bell = cs_bell_new()) < 0 ||
        (kit->stop = cs_bell_new()) < 0)
        return cs_fail_system(error, "make the pool's descriptors", errno);
    int failure = cs_poller_watch(kit->poller, kit->bell, CS_POLL_INPUT, BELL_TAG, false);
    if (failure)
        return cs_fail_system(error, "make the pool's descriptors", failure);
    /* A connection has one chore at a time and each gets a thread, so one that is stuck stops no other. */
    return (kit->helpers = hire("cistern-helper", 1, MAX_HELPERS, error)) &&
           (kit->cancellers = hire("cistern-cancel", 0, MAX_CANCELLERS, error));
}

bool cs_start_manager(cistern_pool *pool, cistern_error **error) {
    equipment kit = {NULL, NULL, -1, -1, -1};
    bool ok = equip(&kit, error);
    if (ok) {
        /* The thread's first step is to take the lock, so it finds the pool started. */
        pthread_t thread;
        cs_lock(pool);
        ok = cs_thread_start(&thread, "cistern-manager", run, pool, error);
        if (ok) {
            pthread_detach(thread);
            swap_locked(pool, &kit);
            pool->pins++;
            pool->manager_due = 0;
            pool->started = true;
            cs_follow_budget_locked(pool);
            cs_pool_set_transient(pool->logic, false, cs_now());
        }
        cs_unlock(pool);
    }
    put_away(&kit);
    return ok;
}
