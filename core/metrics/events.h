/* Writing an event, in the logic and in the engine alike. */
#ifndef CS_METRICS_EVENTS_H
#define CS_METRICS_EVENTS_H

#include "base/list.h"
#include "cistern.h"

#define CS_NUMBER(key, value) ((cistern_field){.name = (key), .number = (double)(value)})
/* A NULL value leaves the field out. */
#define CS_TEXT(key, value) ((cistern_field){.name = (value) ? (key) : NULL, .text = (value)})
/* For a `pool` that has cs_wants and cs_emit_locked. The fields are not worked out unless somebody listens.
 */
#define CS_EMIT(pool, type, ...)                                                                             \
    do {                                                                                                     \
        if (cs_wants(pool, type)) {                                                                          \
            const cistern_field fields_[] = {__VA_ARGS__};                                                   \
            cs_emit_locked(pool, type, fields_, CS_COUNT(fields_));                                          \
        }                                                                                                    \
    } while (0)

#endif
