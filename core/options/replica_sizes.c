#include "options/replica_sizes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/list.h"
#include "base/text.h"

#define PREFIX "replicas."

enum {
    MOST_SIZES = 2 * (2 * CISTERN_MAX_REPLICAS + 1)
};

bool cs_is_replica_size(const char *name) {
    return strncmp(name, PREFIX, strlen(PREFIX)) == 0;
}

static cs_replica_size *find(const cs_replica_sizes *sizes, const char *name) {
    for (size_t i = 0; i < sizes->count; i++)
        if (strcmp(sizes->list[i].name, name) == 0)
            return &sizes->list[i];
    return NULL;
}

static bool store(cs_replica_sizes *sizes, const cs_replica_size *size) {
    cs_replica_size *place = find(sizes, size->name);
    if (!place) {
        cs_replica_size *list = reallocarray(sizes->list, sizes->count + 1, sizeof *list);
        if (!list)
            return false;
        sizes->list = list;
        place = &list[sizes->count++];
    }
    *place = *size;
    return true;
}

bool cs_replica_sizes_set(cs_replica_sizes *sizes, const char *name, const char *value,
                          cistern_error **error) {
    const char *which = name + strlen(PREFIX), *key = strrchr(name, '.') + 1;
    bool is_max = strcmp(key, "max") == 0;
    if (key <= which + 1 || key - which > CISTERN_NAME_SIZE || (!is_max && strcmp(key, "min") != 0) ||
        strpbrk(which, "@= "))
        return cs_fail(error, CISTERN_INVALID,
                       "a replica has a min and a max, under its host:port, its place or \"*\"");
    if (sizes->count >= MOST_SIZES && !find(sizes, name))
        return cs_fail(error, CISTERN_INVALID, "a pool takes at most %d replicas", CISTERN_MAX_REPLICAS);
    cs_value_spec spec = {name, 0, CS_VALUE_COUNT, 0, NULL, is_max, INT32_MAX, NULL};
    int64_t count;
    if (!cs_value_parse(&spec, value, &count, error))
        return false;
    cs_replica_size size = {0};
    cs_text_copy(size.name, sizeof size.name, name);
    memcpy(size.which, which, (size_t)(key - which - 1));
    cs_value_format(&spec, &count, size.value);
    return store(sizes, &size) || cs_fail_memory(error);
}

const char *cs_replica_sizes_get(const cs_replica_sizes *sizes, const char *name) {
    const cs_replica_size *size = find(sizes, name);
    return size ? size->value : NULL;
}

bool cs_replica_sizes_merge(cs_replica_sizes *sizes, const cs_replica_sizes *changes) {
    for (size_t i = 0; i < changes->count; i++)
        if (!store(sizes, &changes->list[i]))
            return false;
    return true;
}

void cs_replica_sizes_clear(cs_replica_sizes *sizes) {
    free(sizes->list);
    *sizes = (cs_replica_sizes){0};
}

const char *cs_replica_sizes_of(const cs_replica_sizes *sizes, const char *name, size_t place,
                                const char *key) {
    char number[CS_VALUE_SIZE], whole[sizeof sizes->list->name];
    (void)snprintf(number, sizeof number, "%zu", place);
    const char *ways[] = {name, number, "*"}, *value = NULL;
    for (size_t i = 0; i < CS_COUNT(ways) && !value; i++) {
        (void)snprintf(whole, sizeof whole, PREFIX "%s.%s", ways[i], key);
        value = cs_replica_sizes_get(sizes, whole);
    }
    return value;
}
