#include "engine/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/process.h"
#include "base/text.h"
#include "engine/outbox.h"

enum {
    MAX_EVENTS = 8192,
    MAX_TEXT = 4096
};

/* An event, its fields and their text are one block. */
typedef struct {
    cistern_event event;
    cs_link link;
    cistern_field fields[];
} entry;

struct cistern_events {
    cistern_pool *pool;
    cs_link link;        /* the pool's lock */
    uint32_t mask;       /* the pool's lock */
    cs_link queue;       /* the pool's lock */
    atomic_size_t count; /* of those; it may be read without the lock */
    cistern_event *last; /* the subscriber's */
};

const char *cistern_event_name(int type) {
    static const char *const names[] = {
        [CISTERN_EVENT_CONNECT] = "connect",
        [CISTERN_EVENT_DISCONNECT] = "disconnect",
        [CISTERN_EVENT_ACQUIRE] = "acquire",
        [CISTERN_EVENT_RELEASE] = "release",
        [CISTERN_EVENT_TIMEOUT] = "timeout",
        [CISTERN_EVENT_REJECTED] = "rejected",
        [CISTERN_EVENT_RESIZE] = "resize",
        [CISTERN_EVENT_LEAK] = "leak",
        [CISTERN_EVENT_SLOW_QUERY] = "slow_query",
        [CISTERN_EVENT_DOWN] = "down",
        [CISTERN_EVENT_UP] = "up",
        [CISTERN_EVENT_SAMPLE] = "sample",
        [CISTERN_EVENT_POLICY_ERROR] = "policy_error",
        [CISTERN_EVENT_POLICY_LOG] = "policy_log",
        [CISTERN_EVENT_NOTICE] = "notice",
        [CISTERN_EVENT_CONNECT_ERROR] = "connect_error",
        [CISTERN_EVENT_VIOLATION] = "violation",
        [CISTERN_EVENT_ACTION] = "action",
        [CISTERN_EVENT_RECORD_ERROR] = "record_error",
        [CISTERN_EVENT_CREDENTIALS_ERROR] = "credentials_error",
        [CISTERN_EVENT_REPLICA] = "replica",
    };
    return type >= 0 && (size_t)type < CS_COUNT(names) ? names[type] : NULL;
}

static size_t text_size(const cistern_field *field) {
    return field->text ? strnlen(field->text, MAX_TEXT) + 1 : 0;
}

/* False if the event had to be dropped. Fields with no name are skipped, and long text is cut. */
static bool push(cistern_events *events, cistern_event_type type, const cistern_field *fields, size_t count) {
    if (events->count >= MAX_EVENTS)
        return false;
    size_t size = sizeof(entry) + count * sizeof *fields;
    for (size_t i = 0; i < count; i++)
        size += text_size(&fields[i]);
    entry *copy = malloc(size);
    if (!copy)
        return false;

    copy->event = CISTERN_INIT(cistern_event, .type = type, .fields = copy->fields, .time = cs_unix_time());
    char *text = (char *)(copy->fields + count);
    for (size_t i = 0; i < count; i++) {
        if (!fields[i].name)
            continue;
        cistern_field *field = &copy->fields[copy->event.count++];
        *field = fields[i];
        if (field->text) {
            cs_text_copy(text, text_size(&fields[i]), field->text);
            field->text = text;
            text += text_size(&fields[i]);
        }
    }
    cs_list_push_back(&events->queue, &copy->link);
    if (events->count++ == 0)
        cs_count_news();
    return true;
}

static cistern_event *pop(cistern_events *events) {
    cs_link *link = cs_list_pop_front(&events->queue);
    if (!link)
        return NULL;
    events->count--;
    return &CS_CONTAINER(link, entry, link)->event;
}

static void clear(cistern_events *events) {
    for (cistern_event *event; (event = pop(events));)
        free(event);
}

void cs_emit_locked(void *context, cistern_event_type type, const cistern_field *fields, size_t count) {
    cistern_pool *pool = context;
    if (pool->witness && (pool->witness->hooks->events & (1U << type)))
        pool->witness->hooks->event_locked(pool->witness, type, fields, count);
    CS_EACH(link, &pool->subscribers) {
        cistern_events *events = CS_CONTAINER(link, cistern_events, link);
        if ((events->mask & (1U << type)) && !push(events, type, fields, count))
            pool->counters->events_dropped++;
    }
}

void cs_forget_events_locked(cistern_pool *pool) {
    CS_EACH(link, &pool->subscribers)
        clear(CS_CONTAINER(link, cistern_events, link));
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
    cs_list_init(&events->queue);
    cistern_pool_pin(pool);
    cs_lock(pool);
    cs_list_push_back(&pool->subscribers, &events->link);
    cs_unlock(pool);
    return events;
}

static void update_mask_locked(cistern_pool *pool) {
    pool->event_mask = pool->witness ? pool->witness->hooks->events : 0;
    CS_EACH(link, &pool->subscribers)
        pool->event_mask |= CS_CONTAINER(link, cistern_events, link)->mask;
}

void cs_set_witness_locked(cistern_pool *pool, cs_witness *witness) {
    pool->witness = witness;
    update_mask_locked(pool);
}

void cistern_events_select(cistern_events *events, uint32_t mask) {
    cistern_pool *pool = events->pool;
    cs_lock(pool);
    events->mask = mask;
    update_mask_locked(pool);
    if (cs_wants(pool, CISTERN_EVENT_SAMPLE))
        cs_wake_manager_locked(pool, 0);
    cs_unlock(pool);
}

const cistern_event *cistern_events_next(cistern_events *events) {
    free(events->last);
    events->last = NULL;
    if (atomic_load_explicit(&events->count, memory_order_relaxed) > 0) {
        cs_lock(events->pool);
        events->last = pop(events);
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
    clear(events);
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
