/* The process's pools. Each is freed when its last pin goes. */
#ifndef CS_ENGINE_REGISTRY_H
#define CS_ENGINE_REGISTRY_H

#include "engine/state.h"

typedef struct {
    pthread_mutex_t lock;
    cs_link pools;
} cs_registry;

extern cs_registry cs_all_pools;

void cs_register(cistern_pool *pool);

#endif
