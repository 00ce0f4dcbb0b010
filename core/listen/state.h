/* A listener: the channels that its owner wants, a thread that keeps a session subscribed to them, and a
 * queue between the two.
 *
 * A gap is never taken from the queue before the loss that it reports has ended. So a reader that looks at
 * the database after each gap misses nothing.
 */
#ifndef CS_LISTEN_STATE_H
#define CS_LISTEN_STATE_H

#include "engine/addon.h"
#include "engine/state.h"
#include "listen/channels.h"
#include "listen/queue.h"

struct cistern_listener {
    cistern_pool *pool;    /* pinned */
    atomic_int references; /* the owner, the thread and each call */

    /* the pool's lock */
    cs_addon addon;
    const char *ended; /* why, as a constant */
    cs_channels channels;
    bool channels_changed; /* the session may not have those that are wanted */
    bool connected;
    char problem[CISTERN_TEXT_SIZE]; /* why it is not connected; empty while it waits for room */
    cs_messages queue;
    cs_link calls;  /* that wait on it */
    int bell, stop; /* wake the thread, and end it */
    int socket;     /* the session's while the thread sleeps on it, for a forked child to close */
};

/* Has the thread bring the session's channels into line. */
void cs_listener_note_change_locked(cistern_listener *listener);
void cs_listener_end_locked(cistern_listener *listener, const char *reason);
/* Why it has nothing to read: it has ended, or nothing has come. */
cistern_error *cs_listener_silence_locked(const cistern_listener *listener);
void cs_listener_unref(cistern_listener *listener);

#endif
