/* A listener: the channels that its owner wants, a thread that keeps a session subscribed to them, and a
 * queue between the two. listener.c is the owner's side, and listen.c the thread's.
 *
 * A gap is never taken from the queue before the loss that it reports has ended. So a reader that looks at
 * the database after each gap misses nothing.
 */
#ifndef CS_ENGINE_LISTEN_H
#define CS_ENGINE_LISTEN_H

#include "engine/engine.h"

enum {
    CS_MAX_CHANNELS = 1024,
    CS_MAX_CHANNEL_NAME = 63, /* the server would cut a longer one */
    CS_MAX_NOTIFICATIONS = 65536,
    CS_MAX_NOTIFICATION_BYTES = 16 << 20
};

typedef struct {
    cs_link link;
    bool kept;              /* a call asked for it and succeeded */
    size_t askers;          /* calls that wait for it */
    bool subscribed;        /* on the present session */
    cistern_error *refusal; /* the server's answer to the askers */
    char name[CS_MAX_CHANNEL_NAME + 1];
} cs_channel;

typedef struct {
    cistern_notification notification;
    cs_link link;
    size_t bytes;
    char text[];
} cs_queued;

/* Every field but `pool` is under the pool's lock. */
struct cistern_listener {
    cistern_pool *pool;
    size_t users;      /* the owner, the thread and each call; together they pin the pool */
    cs_link link;      /* in the pool's list while the thread runs */
    const char *ended; /* why, as a constant */

    cs_link channels;
    size_t channel_count;
    const cs_channel
        *changing;  /* the thread reads it without the lock, while the server joins or leaves it */
    bool unsettled; /* the session may not have the channels that are wanted */
    bool connected;
    char problem[CISTERN_TEXT_SIZE]; /* why it is not connected; empty while it waits for room */

    cs_link queue;
    size_t queued, queued_bytes;
    bool starved; /* something was lost, and there was no memory to say so */
    cs_link calls;

    int bell, stop; /* wake the thread, and end it */
    int socket;     /* the session's while the thread sleeps on it, for a forked child to close */
};

static inline bool cs_channel_is_wanted(const cs_channel *channel) {
    return channel->kept || (channel->askers > 0 && !channel->refusal);
}

cs_channel *cs_listener_find_locked(cistern_listener *listener, const char *name);
/* Frees the channels that nothing needs. Returns how many are kept or asked for. */
size_t cs_listener_sweep_locked(cistern_listener *listener);
/* Has each waiting call look again. */
void cs_listener_wake_locked(cistern_listener *listener);
/* Gives up one use, and frees the listener after the last. It leaves the lock held. */
void cs_listener_drop_locked(cistern_listener *listener);
bool cs_listener_start_locked(cistern_listener *listener, cistern_error **error);

#endif
