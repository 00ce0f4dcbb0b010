/* A bounded queue of notifications, with a gap wherever some were lost. The listener supplies the lock. */
#ifndef CS_LISTEN_QUEUE_H
#define CS_LISTEN_QUEUE_H

#include "base/list.h"
#include "cistern.h"

/* Freeing the notification frees the whole. */
typedef struct {
    cistern_notification notification;
    cs_link link;
    size_t bytes;
    char text[];
} cs_message;

typedef struct {
    cs_link list;
    size_t count, bytes;
    bool starved; /* something was lost, and there was no memory to say so */
} cs_messages;

static inline cs_message *cs_message_at(cs_link *link) {
    return CS_CONTAINER(link, cs_message, link);
}

/* With no `channel`, a gap. NULL without memory. */
cs_message *cs_message_new(const char *channel, const char *text, int pid);
/* It takes over `message`. */
void cs_messages_add(cs_messages *queue, cs_message *message);
void cs_messages_add_gap(cs_messages *queue, const char *reason);
/* The oldest, or NULL. */
cistern_notification *cs_messages_take(cs_messages *queue);
/* Drops those of a channel, or with NULL of all channels. Gaps stay. */
void cs_messages_drop(cs_messages *queue, const char *channel);

#endif
