/* A pool's replicas. Each is a pool of its own, which follows the primary's options and decisions. A thread
 * asks every server how far it has got, and engine/routing.c sends callers by what it finds.
 *
 *   set.c      which there are, and their options
 *   watcher.c  that thread
 *   verdict.c  what the answers add up to
 *   relay.c    what else passes between the pools: decisions, credentials and events
 */
#ifndef CS_REPLICAS_REPLICAS_H
#define CS_REPLICAS_REPLICAS_H

#include "engine/addon.h"
#include "engine/routing.h"

typedef struct {
    cs_route_entry route;
    atomic_int references; /* the set's, and the watcher's */
    /* Constant. */
    uint64_t id;
    char name[CISTERN_NAME_SIZE];
    cistern_pool *probe; /* for the watcher alone, so that callers cannot make it seem silent */

    /* the primary's lock */
    bool borrows_login;
    const char *state;
    char reason[CISTERN_TEXT_SIZE];
    double lag;
} cs_replica;

typedef struct {
    cs_routes routes;
    cistern_signal *wake; /* the watcher's */
    cs_addon addon;
    uint64_t last_id; /* the primary's `control` */
    bool is_watched;
    bool has_news; /* of a decision or of options */
} cs_replicas;

static inline cs_replicas *cs_replicas_of(const cistern_pool *pool) {
    return (cs_replicas *)pool->routes;
}

static inline cs_replica *cs_replica_at(const cs_routes *routes, size_t index) {
    return (cs_replica *)routes->entries[index];
}

/* ---- set.c. The first four are the engine's hooks. ---- */

bool cs_replicas_check(cistern_pool *pool, const cistern_options *changes, bool is_decision,
                       cistern_error **error);
bool cs_replicas_follow(cistern_pool *pool, cistern_error **error);
void cs_replicas_follow_decision_locked(cistern_pool *pool);
void cs_replicas_free(cistern_pool *pool);
void cs_replica_unref(cs_replica *replica);
/* Sets the `min` and `max` that `from` has for that replica, from 0. One that it lacks gives way to the
 * other. */
bool cs_replica_set_sizes(cistern_options *options, const cistern_options *from, const char *name,
                          size_t index, cistern_error **error);

#endif
