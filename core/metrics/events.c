#include "metrics/events.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/time.h"

enum {
    MAX_EVENTS = 8192,
    MAX_TEXT = 4096
};

typedef struct {
    cistern_event event;
    cs_link link;
    cistern_field fields[];
} entry;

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
    };
    return type >= 0 && (size_t)type < CS_COUNT(names) ? names[type] : NULL;
}

void cs_event_queue_init(cs_event_queue *queue) {
    cs_list_init(&queue->events);
    queue->count = 0;
}

void cs_event_queue_clear(cs_event_queue *queue) {
    for (cistern_event *event; (event = cs_event_queue_pop(queue));)
        free(event);
}

static size_t text_size(const cistern_field *field) {
    return field->text ? strnlen(field->text, MAX_TEXT) + 1 : 0;
}

bool cs_event_queue_push(cs_event_queue *queue, cistern_event_type type, const cistern_field *fields,
                         size_t count) {
    if (queue->count >= MAX_EVENTS)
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
    cs_list_push_back(&queue->events, &copy->link);
    queue->count++;
    return true;
}

cistern_event *cs_event_queue_pop(cs_event_queue *queue) {
    cs_link *link = cs_list_pop_front(&queue->events);
    if (!link)
        return NULL;
    queue->count--;
    return &CS_CONTAINER(link, entry, link)->event;
}
