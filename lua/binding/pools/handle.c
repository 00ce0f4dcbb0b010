/* Pool handles. Those of all the process's Lua states are listed, so that it can close their pools at exit.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/list.h"
#include "binding/pools/pools.h"

/* How long an exit waits for the server to take the cancels. */
#define CANCEL_PATIENCE 1.0

typedef struct {
    cistern_pool *pool;
    cs_link link; /* in `handles` */
} handle;

static cs_link handles = {&handles, &handles}; /* under csl_lock */

static int collect(lua_State *L) {
    handle *self = lua_touserdata(L, 1);
    csl_lock();
    cs_list_remove(&self->link);
    csl_unlock();
    cistern_pool_unref(self->pool);
    self->pool = NULL;
    return 0;
}

static handle *new_handle(lua_State *L) {
    /* A worker's state can be handed a pool before it has loaded the module. */
    csl_define_type(L, CSL_POOL, NULL, collect);
    handle *self = csl_new_object(L, sizeof *self, CSL_POOL);
    cs_list_init(&self->link);
    return self;
}

static void fill_handle(handle *self, cistern_pool *pool) {
    self->pool = pool;
    csl_lock();
    cs_list_push_back(&handles, &self->link);
    csl_unlock();
}

void csl_push_pool(lua_State *L, cistern_pool *pool) {
    handle *self = new_handle(L);
    fill_handle(self, cistern_pool_ref(pool));
}

static int new_pool(lua_State *L) {
    const cistern_options *options = csl_check_options(L, 1);
    handle *self = new_handle(L);
    cistern_error *error = NULL;
    cistern_pool *pool = cistern_pool_new(options, &error);
    if (!pool)
        return csl_push_failure(L, error);
    fill_handle(self, pool);
    return 1;
}

/* (pool, name). Nothing if it has no such replica. */
static int replica(lua_State *L) {
    cistern_pool *primary = csl_check_pool(L, 1);
    const char *name = luaL_checkstring(L, 2);
    handle *self = new_handle(L);
    cistern_pool *pool = cistern_pool_replica(primary, name);
    if (pool)
        fill_handle(self, pool);
    return pool != NULL;
}

static int64_t count_connections(cistern_pool *pool) {
    cistern_stats stats = {.size = sizeof stats};
    if (pool)
        cistern_pool_stats(pool, &stats);
    return stats.total;
}

static bool has_connections(cistern_pool *pool) {
    cistern_replica_info replicas[CISTERN_MAX_REPLICAS] = {{.size = sizeof *replicas}};
    int64_t count = count_connections(pool);
    for (size_t i = cistern_pool_replicas(pool, replicas, CISTERN_MAX_REPLICAS); i-- > 0;) {
        cistern_pool *own = cistern_pool_replica(pool, replicas[i].name);
        count += count_connections(own);
        cistern_pool_unref(own);
    }
    return count > 0;
}

/* It does not wait in this thread's loop, whose host has gone by now. */
static void close_pools(void) {
    static cistern_pool **pools; /* kept until the end, as their tasks are */
    size_t count = 0;
    csl_lock();
    CS_EACH(link, &handles) {
        cistern_pool **more = (cistern_pool **)reallocarray((void *)pools, count + 1, sizeof(void *));
        if (!more)
            break;
        pools = more;
        pools[count++] = cistern_pool_ref(CS_CONTAINER(link, handle, link)->pool);
    }
    csl_unlock();
    for (size_t i = 0; i < count; i++)
        cistern_call_free(cistern_call_close(pools[i], 0, NULL));
    double deadline = cistern_now() + CANCEL_PATIENCE;
    for (size_t i = 0; i < count; i++) {
        while (has_connections(pools[i]) && cistern_now() < deadline)
            usleep(1000);
    }
}

void csl_close_pools_at_exit(void) {
    static atomic_bool arranged;
    if (!atomic_exchange(&arranged, true))
        (void)atexit(close_pools);
}

void csl_open_handle(lua_State *L) {
    static const luaL_Reg functions[] = {{"pool", new_pool}, {"replica", replica}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
