/* A handle is listed by whichever thread runs its Lua state. */
#include "binding/pools/exit.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* How long an exit waits for the server to take the cancels. */
#define CANCEL_PATIENCE 1.0

static pthread_mutex_t handles_lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static cs_link handles = {&handles, &handles};

static void lock(void) {
    pthread_mutex_lock(&handles_lock);
}

static void unlock(void) {
    pthread_mutex_unlock(&handles_lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    cistern_hold_over_forks(lock, unlock);
}

void csl_list_handle(csl_pool_handle *handle) {
    lock();
    cs_list_push_back(&handles, &handle->link);
    unlock();
}

void csl_unlist_handle(csl_pool_handle *handle) {
    lock();
    cs_list_remove(&handle->link);
    unlock();
}

static bool has_connections(cistern_pool *pool) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(pool, &stats);
    return stats.total > 0;
}

/* It does not wait in this thread's loop, whose host has gone by now. */
static void close_pools(void) {
    static cistern_pool **pools; /* kept until the end, as their tasks are */
    size_t count = 0;
    lock();
    CS_EACH(link, &handles) {
        cistern_pool **more = (cistern_pool **)reallocarray((void *)pools, count + 1, sizeof(void *));
        if (!more)
            break;
        pools = more;
        pools[count++] = cistern_pool_ref(CS_CONTAINER(link, csl_pool_handle, link)->pool);
    }
    unlock();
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

/* True for the first caller in the process. See lua/cistern/loops/nginx.lua. */
static int claim_drain(lua_State *L) {
    static atomic_bool claimed;
    lua_pushboolean(L, !atomic_exchange(&claimed, true));
    return 1;
}

void csl_open_exit(lua_State *L) {
    static const luaL_Reg functions[] = {{"claim_drain", claim_drain}, {NULL, NULL}};
    luaL_setfuncs(L, functions, 0);
}
