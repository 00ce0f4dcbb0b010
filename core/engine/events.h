/* Handing a pool's events to its subscribers, each of which has a bounded queue. CS_EMIT is the way to send
 * one. */
#ifndef CS_ENGINE_EVENTS_H
#define CS_ENGINE_EVENTS_H

#include "engine/state.h"
#include "engine/witness.h"
#include "metrics/events.h"

static inline bool cs_wants(const cistern_pool *pool, cistern_event_type type) {
    return pool->event_mask & (1U << type);
}

/* `context` is the pool. */
void cs_emit_locked(void *context, cistern_event_type type, const cistern_field *fields, size_t count);
void cs_emit_sample_locked(cistern_pool *pool, const cistern_stats *before, const cistern_stats *after);
void cs_forget_events_locked(cistern_pool *pool);
/* NULL removes it. */
void cs_set_witness_locked(cistern_pool *pool, cs_witness *witness);

#endif
