/* Which server a read_only caller goes to. core/replicas keeps the facts, under the lock of the primary's
 * pool. That lock comes before those of its replicas' pools. */
#ifndef CS_ENGINE_ROUTING_H
#define CS_ENGINE_ROUTING_H

#include "engine/caller.h"

typedef struct {
    cistern_pool *pool;
    bool answers;      /* it was a standby of the primary when it was last asked */
    cs_time failed_at; /* when it last lost a call; only a later question can set `answers` again */
    /* By the first it had all that the primary had flushed, and by the second all that it had written. */
    cs_time fresh_at, complete_at;
    uint64_t resent;
} cs_route_entry;

typedef struct cs_routes {
    size_t count, turn;
    cs_route_entry *entries[CISTERN_MAX_REPLICAS];
    bool are_known; /* each has been asked once */
    cs_time used_at;
    uint32_t origin; /* see cistern_result_origin */
} cs_routes;

static inline bool cs_replicas_are_known_locked(const cistern_pool *pool) {
    return !pool->routes || pool->routes->count == 0 || pool->routes->are_known;
}

static inline bool cs_is_fresh_locked(const cistern_pool *primary, const cs_route_entry *entry, cs_time now) {
    return now - entry->fresh_at <= primary->settings->max_replica_lag;
}

/* A statement of this process may have written by now. */
void cs_note_write(cs_time now);
/* Moves a new caller to the pool of the least busy replica that may answer it, if there is one. */
void cs_route(cs_caller *caller);
/* If a replica has lost the caller, or cannot do what the primary can: frees `error`, and has it start again
 * elsewhere. It holds no connection. */
bool cs_reroute(cs_caller *caller, cistern_error *error);

#endif
