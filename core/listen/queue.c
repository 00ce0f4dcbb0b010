#include "listen/queue.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_COUNT = 65536,
    MAX_BYTES = 16 << 20
};

cs_message *cs_message_new(const char *channel, const char *text, int pid) {
    size_t text_size = strlen(text) + 1, channel_size = channel ? strlen(channel) + 1 : 0;
    size_t bytes = sizeof(cs_message) + text_size + channel_size;
    cs_message *message = malloc(bytes);
    if (!message)
        return NULL;
    *message = (cs_message){.notification = CISTERN_INIT(cistern_notification, .pid = pid), .bytes = bytes};
    *(channel ? &message->notification.payload : &message->notification.gap) =
        memcpy(message->text, text, text_size);
    if (channel)
        message->notification.channel = memcpy(message->text + text_size, channel, channel_size);
    return message;
}

static void push(cs_messages *queue, cs_message *message) {
    cs_list_push_back(&queue->list, &message->link);
    queue->count++;
    queue->bytes += message->bytes;
}

static cistern_notification *take(cs_messages *queue, cs_message *message) {
    cs_list_remove(&message->link);
    queue->count--;
    queue->bytes -= message->bytes;
    return &message->notification;
}

/* A gap that is last in the queue has not been read, so it covers this loss too. */
void cs_messages_add_gap(cs_messages *queue, const char *reason) {
    if (queue->count > 0 && cs_message_at(queue->list.prev)->notification.gap)
        return;
    cs_message *gap = cs_message_new(NULL, reason, 0);
    if (gap)
        push(queue, gap);
    else
        queue->starved = true;
}

void cs_messages_add(cs_messages *queue, cs_message *message) {
    if (queue->count < MAX_COUNT && queue->bytes + message->bytes <= MAX_BYTES) {
        push(queue, message);
        return;
    }
    free(message);
    cs_messages_add_gap(queue, "the queue overflowed: notifications came faster than they were read");
}

cistern_notification *cs_messages_take(cs_messages *queue) {
    return queue->count > 0 ? take(queue, cs_message_at(queue->list.next)) : NULL;
}

void cs_messages_drop(cs_messages *queue, const char *channel) {
    CS_EACH(link, &queue->list) {
        const char *its_channel = cs_message_at(link)->notification.channel;
        if (its_channel && (!channel || strcmp(its_channel, channel) == 0))
            free(take(queue, cs_message_at(link)));
    }
}

void cistern_notification_free(cistern_notification *notification) {
    free(notification);
}
