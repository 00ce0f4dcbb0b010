/* Options named replicas.WHICH.min and replicas.WHICH.max. WHICH is a replica's name, its place from 1, or
 * "*". */
#ifndef CS_OPTIONS_REPLICA_SIZES_H
#define CS_OPTIONS_REPLICA_SIZES_H

#include "base/value.h"
#include "cistern.h"

typedef struct {
    char name[sizeof "replicas..min" + CISTERN_NAME_SIZE];
    char which[CISTERN_NAME_SIZE];
    char value[CS_VALUE_SIZE];
} cs_replica_size;

typedef struct {
    cs_replica_size *list;
    size_t count;
} cs_replica_sizes;

bool cs_is_replica_size(const char *name);
bool cs_replica_sizes_set(cs_replica_sizes *sizes, const char *name, const char *value,
                          cistern_error **error);
/* NULL if it is not set. */
const char *cs_replica_sizes_get(const cs_replica_sizes *sizes, const char *name);
/* False without memory. */
bool cs_replica_sizes_merge(cs_replica_sizes *sizes, const cs_replica_sizes *changes);
void cs_replica_sizes_clear(cs_replica_sizes *sizes);
/* The `key`, "min" or "max", of one replica; or NULL. Its name outranks its place, and that "*". */
const char *cs_replica_sizes_of(const cs_replica_sizes *sizes, const char *name, size_t place,
                                const char *key);

#endif
