#include "engine/registry.h"

#include <stdlib.h>

cs_registry cs_all_pools = {PTHREAD_MUTEX_INITIALIZER, {&cs_all_pools.pools, &cs_all_pools.pools}};

void cs_register(cistern_pool *pool) {
    pthread_mutex_lock(&cs_all_pools.lock);
    cs_list_push_back(&cs_all_pools.pools, &pool->registered);
    pthread_mutex_unlock(&cs_all_pools.lock);
}

static void destroy(cistern_pool *pool) {
    pthread_mutex_lock(&cs_all_pools.lock);
    cs_list_remove(&pool->registered);
    pthread_mutex_unlock(&cs_all_pools.lock);
    pool->hooks->free(pool);
    cs_pool_free(pool->logic);
    cs_target_unref(pool->targets.primary);
    cs_target_unref(pool->targets.current);
    cs_target_unref(pool->targets.candidate);
    pool->free_credentials(pool);
    for (size_t i = 0; i < pool->warm_count; i++)
        free(pool->warm[i]);
    free(pool->warm);
    free(pool->statements);
    free(pool->fleet_params);
    free(pool->name);
    pthread_mutex_destroy(&pool->lock);
    pthread_mutex_destroy(&pool->control);
    free(pool);
}

void cistern_pool_pin(cistern_pool *pool) {
    atomic_fetch_add(&pool->pins, 1);
}

void cistern_pool_unpin(cistern_pool *pool) {
    if (atomic_fetch_sub(&pool->pins, 1) == 1)
        destroy(pool);
}
