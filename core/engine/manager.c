#include "engine/manager.h"

#include <errno.h>
#include <unistd.h>

#include "base/error.h"
#include "base/thread.h"
#include "engine/closing.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/leaks.h"
#include "engine/targets.h"
#include "loop/poller.h"

#define SAMPLE_INTERVAL CS_SECOND

enum {
    BELL_TAG = 0, /* a slot's id is never 0 */
    MAX_HELPERS = 1024,
    MAX_CANCELLERS = 64 /* each can be stuck for as long as the network is */
};

typedef struct {
    cistern_pool *pool;
    cistern_stats sampled;
    cs_time sample_due;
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

static cs_time tick_locked(manager *manager, cs_time now) {
    cistern_pool *pool = manager->pool;
    cs_time due = cs_earlier(cs_patrol_leases_locked(pool, now), sample_locked(manager, now));
    due = cs_earlier(due, cs_follow_credentials_locked(pool, now));
    due = cs_earlier(due, cs_probe_candidate_locked(pool, now));
    due = cs_earlier(due, pool->follow_settings_locked(pool));
    if (pool->closing && now >= pool->close.deadline)
        cs_force_close_locked(pool, now);
    else if (pool->closing)
        due = cs_earlier(due, pool->close.deadline);
    cs_pool_tick(pool->logic, now);
    return cs_earlier(due, cs_pool_next_tick(pool->logic));
}

/* One that is lent stays with its holder, whose next statement fails. */
static void hang_up_locked(cistern_pool *pool, uint64_t id, cs_time now) {
    cs_connection *connection = cs_find_connection_locked(pool, id);
    if (connection && (connection->slot.state == CS_SLOT_IDLE || connection->slot.state == CS_SLOT_BUSY))
        cs_pool_condemn(pool->logic, &connection->slot, CISTERN_CLOSE_BROKEN, now);
}

static void free_threads(const cs_threads *threads) {
    int fds[] = {threads->poller, threads->bell, threads->stop};
    for (size_t i = 0; i < CS_COUNT(fds); i++) {
        if (fds[i] >= 0)
            close(fds[i]);
    }
    cistern_workers_unref(threads->helpers);
    cistern_workers_unref(threads->cancellers);
}

static void *run(void *argument) {
    manager manager = {.pool = argument, .sample_due = CS_NEVER};
    cistern_pool *pool = manager.pool;
    cs_lock(pool);
    while (!pool->close.ended) {
        cs_time now = cs_now();
        /* A time that was asked for stands, or every short lease would ring the bell again. */
        cs_time asked = pool->manager_due > now ? pool->manager_due : CS_NEVER;
        cs_time due = pool->manager_due = cs_earlier(tick_locked(&manager, now), asked);
        int poller = pool->threads.poller;
        cs_unlock_and_dispatch(pool);
        uint64_t tags[CS_POLL_BATCH];
        int count = cs_poller_wait(poller, tags, due < CS_NEVER ? due - now : CS_NEVER);
        cs_lock(pool);
        for (int i = 0; i < count; i++) {
            if (tags[i] != BELL_TAG)
                hang_up_locked(pool, tags[i], cs_now());
        }
    }
    cs_threads threads = pool->threads;
    pool->threads = CS_NO_THREADS;
    cs_unlock(pool);
    free_threads(&threads);
    cistern_pool_unpin(pool);
    return NULL;
}

static cistern_workers *new_workers(const char *name, int min, int max, cistern_error **error) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_CACHED, &settings);
    settings.min = min;
    settings.max = settings.limit = max;
    settings.queue = MAX_HELPERS; /* each waits for one cancel at a time */
    settings.keep_alive = 5;
    cistern_workers *workers = cistern_workers_new(name, &settings, NULL, error);
    if (workers)
        cs_workers_never_defer(workers);
    return workers;
}

static bool make_threads(cs_threads *threads, cistern_error **error) {
    if ((threads->poller = cs_poller_new()) < 0 || (threads->bell = cs_bell_new()) < 0 ||
        (threads->stop = cs_bell_new()) < 0)
        return cs_fail_system(error, "make the pool's descriptors", errno);
    int failure = cs_poller_watch(threads->poller, threads->bell, CS_POLL_INPUT, BELL_TAG, false);
    if (failure)
        return cs_fail_system(error, "make the pool's descriptors", failure);
    /* A connection has one chore at a time and each gets a thread, so one that is stuck stops no other. */
    return (threads->helpers = new_workers("cistern-helper", 1, MAX_HELPERS, error)) &&
           (threads->cancellers = new_workers("cistern-cancel", 0, MAX_CANCELLERS, error));
}

/* The thread's first step is to take the lock, so it finds the pool started. */
static bool start_locked(cistern_pool *pool, const cs_threads *threads, cistern_error **error) {
    if (!cs_thread_start("cistern-manager", run, pool, error))
        return false;
    cistern_pool_pin(pool);
    pool->threads = *threads;
    pool->manager_due = 0;
    pool->started = true;
    pool->follow_settings_locked(pool);
    cs_pool_set_transient(pool->logic, false, cs_now());
    return true;
}

bool cs_start_manager(cistern_pool *pool, cistern_error **error) {
    cs_threads threads = CS_NO_THREADS;
    bool ok = make_threads(&threads, error);
    cs_lock(pool);
    ok = ok && start_locked(pool, &threads, error);
    cs_unlock_and_dispatch(pool);
    if (!ok)
        free_threads(&threads);
    return ok;
}
