#ifndef CS_REPLICAS_WATCHER_H
#define CS_REPLICAS_WATCHER_H

#include "engine/state.h"

/* Starts the thread that asks the servers, if the pool has replicas. Returns when to call it again. */
cs_time cs_follow_replicas_locked(cistern_pool *pool);

#endif
