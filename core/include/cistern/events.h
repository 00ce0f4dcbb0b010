/* A connection pool's events. */
#ifndef CISTERN_EVENTS_H
#define CISTERN_EVENTS_H

#include "stats.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum cistern_event_type {
    CISTERN_EVENT_CONNECT,
    CISTERN_EVENT_DISCONNECT,
    CISTERN_EVENT_ACQUIRE,
    CISTERN_EVENT_RELEASE,
    CISTERN_EVENT_TIMEOUT,
    CISTERN_EVENT_REJECTED,
    CISTERN_EVENT_RESIZE,
    CISTERN_EVENT_LEAK,
    CISTERN_EVENT_SLOW_QUERY,
    CISTERN_EVENT_DOWN,
    CISTERN_EVENT_UP,
    CISTERN_EVENT_SAMPLE,
    CISTERN_EVENT_POLICY_ERROR,
    CISTERN_EVENT_POLICY_LOG,
    CISTERN_EVENT_NOTICE,
    CISTERN_EVENT_CONNECT_ERROR,
    CISTERN_EVENT_VIOLATION,
    CISTERN_EVENT_ACTION,
    CISTERN_EVENT_RECORD_ERROR,
    CISTERN_EVENT_CREDENTIALS_ERROR,
    CISTERN_EVENT_REPLICA
} cistern_event_type;

/* NULL past the last type. */
CISTERN_API const char *cistern_event_name(int type);

/* An event is a list of named values. A field has `text`, or else `number`. */
typedef struct cistern_field {
    const char *name;
    const char *text;
    double number;
} cistern_field;

typedef struct cistern_event {
    size_t size;
    cistern_event_type type;
    double time; /* Unix time */
    size_t count;
    const cistern_field *fields;
} cistern_event;

/* A bounded queue of one pool's events. When it is full, new events are dropped and counted. */
typedef struct cistern_events cistern_events;

CISTERN_API cistern_events *cistern_pool_subscribe(cistern_pool *pool);
/* Bit `1 << type` selects a type. */
CISTERN_API void cistern_events_select(cistern_events *events, uint32_t mask);
/* The oldest event, or NULL. It is valid until the next call. */
CISTERN_API const cistern_event *cistern_events_next(cistern_events *events);
CISTERN_API void cistern_events_free(cistern_events *events);
/* Queues an event for the subscribers. Field names must be string constants. */
CISTERN_API void cistern_pool_emit(cistern_pool *pool, cistern_event_type type, const cistern_field *fields,
                                   size_t count);
/* Queues the `sample` event for what happened between two readings of the statistics. */
CISTERN_API void cistern_pool_emit_sample(cistern_pool *pool, const cistern_stats *before,
                                          const cistern_stats *after);

#ifdef __cplusplus
}
#endif

#endif
