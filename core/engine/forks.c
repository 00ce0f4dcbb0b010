#include "engine/forks.h"

#include <string.h>
#include <unistd.h>

#include "base/process.h"
#include "engine/addon.h"
#include "engine/connection.h"
#include "engine/credentials.h"
#include "engine/events.h"
#include "engine/registry.h"

#define CONTROL_PATIENCE (20 * CS_MILLISECOND)

uint64_t cs_fresh_seed(const cistern_pool *pool) {
    return (uint64_t)cs_now() ^ ((uint64_t)getpid() << 32) ^ (uintptr_t)pool;
}

void cs_reset_process_state(cistern_pool *pool) {
    pthread_mutex_init(&pool->control, NULL);
    pthread_mutex_init(&pool->lock, NULL);
    pool->started = false;
    pool->search_stop = -1;
    pool->threads = CS_NO_THREADS;
    pool->chores = 0;
    pool->orphan_count = 0;
    pool->close.lookups = 0;
    cs_forget_fetches(pool);
    cs_list_init(&pool->outbox.chores);
    cs_list_init(&pool->conditions);
    cs_list_init(&pool->addons);
}

static cistern_pool *pool_at(cs_link *link) {
    return CS_CONTAINER(link, cistern_pool, registered);
}

static void drop_controls_before(const cs_link *end) {
    for (cs_link *link = cs_all_pools.pools.next; link != end; link = link->next)
        pthread_mutex_unlock(&pool_at(link)->control);
    pthread_mutex_unlock(&cs_all_pools.lock);
}

/* An attachment runs under its pool's `control`, and may make, use or free another pool there. So a fork
 * that cannot get one soon lets go of the others. */
static bool take_controls(void) {
    pthread_mutex_lock(&cs_all_pools.lock);
    CS_EACH(link, &cs_all_pools.pools) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until = cs_to_timespec(until.tv_sec * CS_SECOND + until.tv_nsec + CONTROL_PATIENCE);
        if (pthread_mutex_timedlock(&pool_at(link)->control, &until) != 0) {
            drop_controls_before(link);
            return false;
        }
    }
    return true;
}

static void before_fork(void) {
    while (!take_controls())
        usleep(1000);
    CS_EACH(link, &cs_all_pools.pools)
        cs_lock(pool_at(link));
}

static void in_parent(void) {
    CS_EACH(link, &cs_all_pools.pools)
        cs_unlock(pool_at(link));
    drop_controls_before(&cs_all_pools.pools);
}

/* Finishing a session would end it for the parent too, so the child only closes its copy of the socket. It
 * leaves those that another thread was using, since libpq may have been closing them. */
static void close_inherited(cistern_pool *pool, cs_slot_state state) {
    CS_EACH(link, cs_pool_slots(pool->logic, state)) {
        cs_connection *connection = cs_connection_at(link);
        if (connection->caller_count == 0 && !connection->recovering)
            close(cs_session_fd(connection->session));
    }
}

static void start_afresh(cistern_pool *pool) {
    close_inherited(pool, CS_SLOT_IDLE);
    close_inherited(pool, CS_SLOT_BUSY);
    CS_EACH(link, &pool->addons) {
        cs_addon *addon = cs_addon_at(link);
        if (addon->hooks->in_child)
            addon->hooks->in_child(addon);
    }
    if (pool->threads.stop >= 0)
        close(pool->threads.stop);
    if (pool->search_stop >= 0)
        close(pool->search_stop);
    if (pool->started)
        memset(pool->statements, 0, sizeof *pool->statements);
    cs_reset_process_state(pool);
    cs_time now = cs_now();
    cs_pool_forget(pool->logic, cs_fresh_seed(pool), now);
    cs_pool_set_transient(pool->logic, true, now);
    cs_forget_events_locked(pool);
    cs_set_witness_locked(pool, NULL);
    for (size_t i = 0; i < CS_MAX_ATTACHMENTS; i++)
        pool->attached[i].started = false;
}

static void in_child(void) {
    CS_EACH(link, &cs_all_pools.pools)
        start_afresh(pool_at(link));
    pthread_mutex_init(&cs_all_pools.lock, NULL);
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    static cs_fork_handler handler = {.before = before_fork, .in_parent = in_parent, .in_child = in_child};
    cs_on_fork(CS_FORK_POOLS, &handler);
}
