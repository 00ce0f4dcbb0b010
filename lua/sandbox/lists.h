/* A pool's clients, kinds, keys and replicas at one moment, and what a sample makes of two such readings. */
#ifndef CSL_SANDBOX_LISTS_H
#define CSL_SANDBOX_LISTS_H

#include "cistern.h"
#include "common/compat.h"

typedef struct {
    cistern_replica_info info;
    cistern_stats stats;
} csl_replica;

typedef struct {
    cistern_client_info *clients;
    cistern_kind_info *kinds;
    cistern_key_info *keys;
    size_t client_count, kind_count, key_count;
    csl_replica *replicas; /* NULL if there is none */
    size_t replica_count;
} csl_lists;

/* Makes room for as many of each as the counts say. Without memory it is false, and they are all 0. */
bool csl_lists_allocate(csl_lists *lists);
void csl_lists_free(csl_lists *lists);
/* Sets `clients`, `kinds` and `keys` in the table on top. */
void csl_set_lists(lua_State *L, const csl_lists *before, const csl_lists *after, double interval);

#endif
