/* A pool's life: making, starting, forking, closing and freeing. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/process.h"
#include "engine/engine.h"
#include "pg/socket.h"

/* How long leases and calls may go on after the last reference was dropped. */
#define LAST_GRACE (5 * CS_SECOND)
#define CONTROL_PATIENCE (20 * CS_MILLISECOND)

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static cs_link registry = {&registry, &registry};

static uint64_t fresh_seed(const cistern_pool *pool) {
    return (uint64_t)cs_now() ^ ((uint64_t)getpid() << 32) ^ (uintptr_t)pool;
}

static void clear_process_state(cistern_pool *pool) {
    pthread_mutex_init(&pool->control, NULL);
    pthread_mutex_init(&pool->lock, NULL);
    pool->started = false;
    pool->helpers = pool->cancellers = NULL;
    pool->poller = pool->bell = pool->stop = -1;
    pool->orphan_count = pool->lingerers = 0;
    pool->member = NULL;
    cs_list_init(&pool->chores);
    cs_list_init(&pool->watchers);
    cs_list_init(&pool->listeners);
}

static void drop_controls_before(const cs_link *end) {
    for (cs_link *link = registry.next; link != end; link = link->next)
        pthread_mutex_unlock(&CS_CONTAINER(link, cistern_pool, registered)->control);
    pthread_mutex_unlock(&registry_lock);
}

/* An attachment runs under its pool's `control`, and may make, use or free another pool there. So a fork
 * that cannot get one soon lets go of the others. */
static bool take_controls(void) {
    pthread_mutex_lock(&registry_lock);
    CS_EACH(link, &registry) {
        cistern_pool *pool = CS_CONTAINER(link, cistern_pool, registered);
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until = cs_to_timespec(until.tv_sec * CS_SECOND + until.tv_nsec + CONTROL_PATIENCE);
        if (pthread_mutex_timedlock(&pool->control, &until) != 0) {
            drop_controls_before(link);
            return false;
        }
    }
    return true;
}

static void before_fork(void) {
    while (!take_controls())
        usleep(1000);
    CS_EACH(link, &registry) {
        cs_lock(CS_CONTAINER(link, cistern_pool, registered));
    }
}

static void in_parent(void) {
    CS_EACH(link, &registry) {
        pthread_mutex_unlock(&CS_CONTAINER(link, cistern_pool, registered)->lock);
    }
    drop_controls_before(&registry);
}

/* Finishing a session would end it for the parent too, so the child only closes its copy of the socket. It
 * leaves those that another thread was using, since libpq may have been closing them. */
static void close_inherited(cistern_pool *pool, cs_slot_state state) {
    CS_EACH(link, cs_pool_slots(pool->logic, state)) {
        cs_connection *connection = cs_connection_at(link);
        if (connection->call_count == 0 && !connection->recovering)
            close(cs_session_fd(connection->session));
    }
}

static void in_child(void) {
    CS_EACH(link, &registry) {
        cistern_pool *pool = CS_CONTAINER(link, cistern_pool, registered);
        close_inherited(pool, CS_SLOT_IDLE);
        close_inherited(pool, CS_SLOT_BUSY);
        cs_forget_listeners(pool);
        cs_forget_seeker(pool);
        if (pool->poller >= 0) {
            close(pool->poller);
            close(pool->bell);
            close(pool->stop);
        }
        if (pool->started)
            memset(pool->statements, 0, sizeof *pool->statements);
        clear_process_state(pool);
        cs_time now = cs_now();
        cs_pool_forget(pool->logic, fresh_seed(pool), now);
        cs_pool_set_transient(pool->logic, true, now);
        cs_forget_events_locked(pool);
        for (size_t i = 0; i < CS_MAX_ATTACHMENTS; i++)
            pool->attached[i].started = false;
    }
    pthread_mutex_init(&registry_lock, NULL);
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    static cs_fork_handler handler = {before_fork, in_parent, in_child, NULL};
    cs_on_fork(CS_FORK_POOLS, &handler);
}

void cs_destroy(cistern_pool *pool) {
    pthread_mutex_lock(&registry_lock);
    cs_list_remove(&pool->registered);
    pthread_mutex_unlock(&registry_lock);
    if (pool->logic)
        cs_pool_free(pool->logic);
    cs_target_unref(pool->target);
    cs_target_unref(pool->candidate);
    for (size_t i = 0; i < pool->warm_count; i++)
        free(pool->warm[i]);
    free(pool->warm);
    free(pool->statements);
    free(pool->name);
    pthread_mutex_destroy(&pool->lock);
    pthread_mutex_destroy(&pool->control);
    free(pool);
}

static bool fill(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    cs_event_sink sink = {&pool->event_mask, cs_emit_locked, pool};
    cs_time now = cs_now();
    pool->logic = cs_pool_new(options, sizeof(cs_connection), &sink, fresh_seed(pool), now, error);
    if (!pool->logic)
        return false;
    cs_pool_set_transient(pool->logic, true, now);
    pool->settings = cs_pool_settings(pool->logic);
    pool->counters = cs_pool_counters(pool->logic);
    pool->name = strdup(pool->settings->name ? pool->settings->name : "default");
    pool->statements = calloc(1, sizeof *pool->statements);
    if (!pool->name || !pool->statements)
        return cs_fail_memory(error);
    pool->target = cs_target_for_locked(pool, error);
    return pool->target != NULL;
}

cistern_pool *cistern_pool_new(const cistern_options *options, cistern_error **error) {
    cs_socket_set_up();
    cistern_pool *pool = calloc(1, sizeof *pool);
    if (!pool) {
        cs_fail_memory(error);
        return NULL;
    }
    pool->references = 1;
    pool->pins = 1;
    clear_process_state(pool);
    cs_list_init(&pool->registered);
    cs_list_init(&pool->subscribers);
    if (!fill(pool, options, error)) {
        cs_destroy(pool);
        return NULL;
    }
    pthread_mutex_lock(&registry_lock);
    cs_list_push_back(&registry, &pool->registered);
    pthread_mutex_unlock(&registry_lock);
    if (cistern_pool_start(pool, error))
        return pool;
    cistern_pool_unref(pool);
    return NULL;
}

bool cistern_pool_start(cistern_pool *pool, cistern_error **error) {
    if (pool->started || cs_threads_deferred())
        return true;
    pthread_mutex_lock(&pool->control);
    /* `closing` is written under `control` too. */
    bool needed = !pool->started && !pool->closing;
    bool ok = !needed || cs_start_manager(pool, error);
    if (needed && ok)
        cs_start_attachments(pool);
    pthread_mutex_unlock(&pool->control);
    return ok;
}

const char *cistern_pool_name(const cistern_pool *pool) {
    return pool->name;
}

bool cs_is_ready_locked(const cistern_pool *pool) {
    return cs_pool_ready(pool->logic);
}

void cs_begin_close(cistern_pool *pool, cs_time deadline) {
    pthread_mutex_lock(&pool->control);
    cs_lock(pool);
    pool->close_deadline = pool->closing ? cs_earlier(pool->close_deadline, deadline) : deadline;
    cs_follow_lingering_locked(pool);
    if (!pool->closing)
        cs_pool_close(pool->logic, false, cs_now());
    pool->closing = true;
    cs_stop_listeners_locked(pool);
    cs_wake_manager_locked(pool, deadline);
    cs_unlock(pool);
    cs_stop_attachments(pool);
    pthread_mutex_unlock(&pool->control);
}

void cs_force_close_locked(cistern_pool *pool, cs_time now) {
    if (pool->forced)
        return;
    pool->forced = true;
    cistern_stats stats;
    cs_pool_stats(pool->logic, &stats, now);
    pool->interrupted = (size_t)stats.waiting; /* which leaves housekeeping out */
    cs_pool_close(pool->logic, true, now);
    CS_EACH(link, cs_pool_slots(pool->logic, CS_SLOT_BUSY)) {
        cs_connection *connection = cs_connection_at(link);
        pool->interrupted += connection->lease ? !connection->lease->internal : connection->call_count;
        cs_revoke_locked(connection, (cs_revocation){"the pool was closed", CISTERN_CLOSED, true}, now);
    }
}

cistern_pool *cistern_pool_ref(cistern_pool *pool) {
    atomic_fetch_add(&pool->references, 1);
    return pool;
}

void cistern_pool_unref(cistern_pool *pool) {
    if (!pool || atomic_fetch_sub(&pool->references, 1) > 1)
        return;
    cs_begin_close(pool, cs_now() + LAST_GRACE);
    cistern_pool_unpin(pool);
}

void cistern_pool_pin(cistern_pool *pool) {
    cs_lock(pool);
    pool->pins++;
    cs_unlock(pool);
}

void cistern_pool_unpin(cistern_pool *pool) {
    cs_lock(pool);
    pool->pins--;
    cs_unlock_and_settle(pool);
}
