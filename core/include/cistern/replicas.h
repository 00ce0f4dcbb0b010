/* A pool's replicas: standbys that answer read_only views.
 *
 * The option `replicas` has a URL on each line. Each gets a pool of its own, with this pool's options. In
 * those, and in a decision, `replicas.WHICH.min` and `replicas.WHICH.max` size one: WHICH is its name, its
 * place from 1, or "*".
 */
#ifndef CISTERN_REPLICAS_H
#define CISTERN_REPLICAS_H

#include "stats.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CISTERN_MAX_REPLICAS 16

typedef struct cistern_replica_info {
    size_t size;
    uint64_t id;                    /* tells it from an earlier one of that name */
    char name[CISTERN_NAME_SIZE];   /* host:port */
    const char *state;              /* "serving", "lagging", "down", or at first "unknown" */
    char reason[CISTERN_TEXT_SIZE]; /* why it does not serve, or empty */
    double lag;                     /* seconds behind the primary, or -1 if that is not known */
    uint64_t resent;                /* calls that it lost or could not take, and that went elsewhere */
} cistern_replica_info;

/* Fills up to `capacity` entries, and returns how many there are. Set `size` in the first entry. */
CISTERN_API size_t cistern_pool_replicas(cistern_pool *pool, cistern_replica_info *out, size_t capacity);
/* A reference to that replica's pool, for its statistics, overrides and kills; or NULL. */
CISTERN_API cistern_pool *cistern_pool_replica(cistern_pool *pool, const char *name);

#ifdef __cplusplus
}
#endif

#endif
