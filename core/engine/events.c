#include "engine/events.h"

#include <stdlib.h>

#include "engine/outbox.h"

struct cistern_events {
    cistern_pool *pool;
    cs_link link;         /* the pool's lock */
    uint32_t mask;        /* the pool's lock */
    cs_event_queue queue; /* the pool's lock */
    cistern_event *last;  /* the subscriber's */
};

void cs_emit_locked(void *context, cistern_event_type type, const cistern_field *fields, size_t count) {
    cistern_pool *pool = context;
    CS_EACH(link, &pool->subscribers) {
        cistern_events *events = CS_CONTAINER(link, cistern_events, link);
        if ((events->mask & (1U << type)) && !cs_event_queue_push(&events->queue, type, fields, count))
            pool->counters->events_dropped++;
    }
}

void cs_forget_events_locked(cistern_pool *pool) {
    CS_EACH(link, &pool->subscribers)
        cs_event_queue_clear(&CS_CONTAINER(link, cistern_events, link)->queue);
}

void cistern_pool_emit(cistern_pool *pool, cistern_event_type type, const cistern_field *fields,
                       size_t count) {
    cs_lock(pool);
    pool->counters->policy_errors += type == CISTERN_EVENT_POLICY_ERROR;
    cs_emit_locked(pool, type, fields, count);
    cs_unlock(pool);
}

cistern_events *cistern_pool_subscribe(cistern_pool *pool) {
    cistern_events *events = calloc(1, sizeof *events);
    if (!events)
        return NULL;
    events->pool = pool;
    cs_event_queue_init(&events->queue);
    cistern_pool_pin(pool);
    cs_lock(pool);
    cs_list_push_back(&pool->subscribers, &events->link);
    cs_unlock(pool);
    return events;
}

void cistern_events_select(cistern_events *events, uint32_t mask) {
    cistern_pool *pool = events->pool;
    cs_lock(pool);
    events->mask = mask;
    pool->event_mask = 0;
    CS_EACH(link, &pool->subscribers)
        pool->event_mask |= CS_CONTAINER(link, cistern_events, link)->mask;
    if (cs_wants(pool, CISTERN_EVENT_SAMPLE))
        cs_wake_manager_locked(pool, 0);
    cs_unlock(pool);
}

const cistern_event *cistern_events_next(cistern_events *events) {
    free(events->last);
    events->last = NULL;
    if (atomic_load_explicit(&events->queue.count, memory_order_relaxed) > 0) {
        cs_lock(events->pool);
        events->last = cs_event_queue_pop(&events->queue);
        cs_unlock(events->pool);
    }
    return events->last;
}

void cistern_events_free(cistern_events *events) {
    if (!events)
        return;
    cistern_events_select(events, 0);
    cistern_pool *pool = events->pool;
    cs_lock(pool);
    cs_list_remove(&events->link);
    cs_unlock(pool);
    cistern_pool_unpin(pool);
    cs_event_queue_clear(&events->queue);
    free(events->last);
    free(events);
}

void cs_emit_sample_locked(cistern_pool *pool, const cistern_stats *before, const cistern_stats *after) {
    cistern_sample sample = {.size = sizeof sample};
    cistern_sample_between(before, after, &sample);
#define GAUGE(name) CS_NUMBER(#name, after->name)
#define RATE(name) CS_NUMBER(#name, sample.name)
    CS_EMIT(pool, CISTERN_EVENT_SAMPLE, GAUGE(min), GAUGE(max), GAUGE(limit), GAUGE(total), GAUGE(idle),
            GAUGE(busy), GAUGE(connecting), GAUGE(waiting), RATE(interval), RATE(arrival_rate),
            RATE(throughput), RATE(utilization), RATE(hold_mean), RATE(wait_p50), RATE(wait_p99),
            RATE(oldest_wait), RATE(timeouts), RATE(rejected), RATE(errors));
#undef GAUGE
#undef RATE
}

void cistern_pool_emit_sample(cistern_pool *pool, const cistern_stats *before, const cistern_stats *after) {
    cs_lock(pool);
    cs_emit_sample_locked(pool, before, after);
    cs_unlock(pool);
}
