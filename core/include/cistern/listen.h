/* Notifications. */
#ifndef CISTERN_LISTEN_H
#define CISTERN_LISTEN_H

#include "query.h"

#ifdef __cplusplus
extern "C" {
#endif

/* LISTEN on a session of its own, which counts toward the pool's `limit` and budget. A thread keeps it
 * connected and subscribed. It may be used from any thread, ends with its pool, and is closed in a forked
 * child. */
typedef struct cistern_listener cistern_listener;

typedef struct cistern_notification {
    size_t size;
    const char *channel, *payload;
    int pid; /* of the backend that sent it */
    /* Set in place of the others: why notifications may have been missed. The loss is over by now. */
    const char *gap;
} cistern_notification;

/* Never waits. */
CISTERN_API cistern_listener *cistern_listener_new(cistern_pool *pool, cistern_error **error);
/* Never waits. Calls that are under way end with CISTERN_CLOSED. */
CISTERN_API void cistern_listener_free(cistern_listener *listener);
/* Adds all of the channels or none, and waits until the server has them. Names are taken as they are, letter
 * case included. A timeout of 0 is the pool's acquire_timeout. */
CISTERN_API bool cistern_listen(cistern_listener *listener, const char *const *channels, size_t count,
                                double timeout, cistern_error **error);
/* Leaves a channel, or with NULL all of them, and drops what it has queued. Never waits. */
CISTERN_API void cistern_unlisten(cistern_listener *listener, const char *channel);
/* The next notification or gap. Fails with CISTERN_PENDING at the timeout, which may be 0. */
CISTERN_API cistern_notification *cistern_listener_wait(cistern_listener *listener, double timeout,
                                                        cistern_error **error);
CISTERN_API void cistern_notification_free(cistern_notification *notification);
/* For an event loop. The second ends when cistern_listener_wait has something to give. */
CISTERN_API cistern_call *cistern_call_listen(cistern_listener *listener, const char *const *channels,
                                              size_t count, double timeout, cistern_error **error);
CISTERN_API cistern_call *cistern_call_notification(cistern_listener *listener, double timeout,
                                                    cistern_error **error);

#ifdef __cplusplus
}
#endif

#endif
