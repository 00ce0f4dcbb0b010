#include "engine/lifecycle.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/process.h"
#include "engine/attachments.h"
#include "engine/chores.h"
#include "engine/closing.h"
#include "engine/connection.h"
#include "engine/credentials.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/forks.h"
#include "engine/manager.h"
#include "engine/registry.h"
#include "engine/targets.h"
#include "pg/socket.h"

/* How long leases and calls may go on after the last reference was dropped. */
#define LAST_GRACE (5 * CS_SECOND)

static bool fill(cistern_pool *pool, const cistern_options *options, cistern_error **error) {
    cs_event_sink sink = {&pool->event_mask, cs_emit_locked, pool};
    cs_time now = cs_now();
    pool->logic = cs_pool_new(options, sizeof(cs_connection), &sink, cs_fresh_seed(pool), now, error);
    if (!pool->logic)
        return false;
    cs_pool_set_transient(pool->logic, true, now);
    pool->settings = cs_pool_settings(pool->logic);
    pool->counters = cs_pool_counters(pool->logic);
    pool->name = strdup(pool->settings->name ? pool->settings->name : "default");
    pool->statements = calloc(1, sizeof *pool->statements);
    if (!pool->name || !pool->statements)
        return cs_fail_memory(error);
    return cs_set_first_target(pool, error) &&
           cs_source_from_options(options, &pool->credentials.source, error);
}

cistern_pool *cs_engine_new(const cistern_options *options, const cs_engine_hooks *hooks, cs_target *primary,
                            cistern_error **error) {
    cs_socket_set_up();
    cistern_pool *pool = cs_allocate(sizeof *pool, error);
    if (!pool)
        return NULL;
    pool->run_connection_chore = cs_run_connection_chore;
    pool->free_credentials = cs_free_credentials;
    pool->hooks = hooks;
    pool->targets.primary = cs_target_ref(primary);
    pool->references = 1;
    pool->pins = 1;
    cs_reset_process_state(pool);
    cs_list_init(&pool->registered);
    cs_list_init(&pool->subscribers);
    if (!fill(pool, options, error)) {
        cistern_pool_unpin(pool);
        return NULL;
    }
    cs_register(pool);
    cs_login_source *source = pool->credentials.source;
    if (hooks->check(pool, options, false, error) && cistern_pool_start(pool, error) &&
        hooks->follow(pool, error)) {
        if (source)
            source->taken = true;
        return pool;
    }
    cistern_pool_unref(pool);
    return NULL;
}

bool cistern_pool_start(cistern_pool *pool, cistern_error **error) {
    if (pool->started || cs_threads_deferred())
        return true;
    pthread_mutex_lock(&pool->control);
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

void cs_begin_close(cistern_pool *pool, cs_time deadline) {
    pthread_mutex_lock(&pool->control);
    cs_lock(pool);
    cs_begin_close_locked(pool, deadline);
    cs_unlock_and_dispatch(pool);
    cs_stop_attachments(pool);
    pthread_mutex_unlock(&pool->control);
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
    cs_loop_run_ready();
}
