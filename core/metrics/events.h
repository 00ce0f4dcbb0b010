/* A bounded queue of events, each copied into one block. Its owner supplies the lock. */
#ifndef CS_METRICS_EVENTS_H
#define CS_METRICS_EVENTS_H

#include <stdatomic.h>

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

typedef struct {
    cs_link events;
    atomic_size_t count; /* may be read without the lock */
} cs_event_queue;

void cs_event_queue_init(cs_event_queue *queue);
void cs_event_queue_clear(cs_event_queue *queue);
/* False if the event had to be dropped. Fields with no name are skipped, and long text is cut. */
bool cs_event_queue_push(cs_event_queue *queue, cistern_event_type type, const cistern_field *fields,
                         size_t count);
/* The oldest event, to be freed with free, or NULL. */
cistern_event *cs_event_queue_pop(cs_event_queue *queue);

#endif
