/* A listener as its owner sees it: making it, leaving channels, and reading. Any thread may do these. */
#include <string.h>

#include "base/error.h"
#include "engine/dispatch.h"
#include "listen/thread.h"

cistern_listener *cistern_listener_new(cistern_pool *pool, cistern_error **error) {
    if (!cistern_pool_start(pool, error))
        return NULL;
    cistern_listener *listener = cs_allocate(sizeof *listener, error);
    if (!listener)
        return NULL;
    *listener = (cistern_listener){.pool = pool, .references = 1, .socket = -1};
    cistern_pool_pin(pool);
    cs_list_init(&listener->channels.list);
    cs_list_init(&listener->queue.list);
    cs_list_init(&listener->calls);
    cs_lock(pool);
    bool ok = cs_listener_start_locked(listener, error);
    cs_unlock(pool);
    if (ok)
        return listener;
    cs_listener_unref(listener);
    return NULL;
}

void cistern_listener_free(cistern_listener *listener) {
    if (!listener)
        return;
    cs_lock(listener->pool);
    cs_listener_end_locked(listener, "its owner closed it");
    cs_unlock_and_dispatch(listener->pool);
    cs_listener_unref(listener);
    cs_loop_run_ready();
}

void cistern_unlisten(cistern_listener *listener, const char *name) {
    cs_lock(listener->pool);
    CS_EACH(link, &listener->channels.list)
        cs_channel_at(link)->kept &= name && strcmp(cs_channel_at(link)->name, name) != 0;
    cs_messages_drop(&listener->queue, name);
    cs_listener_note_change_locked(listener);
    cs_unlock(listener->pool);
}

static cistern_notification *take(cistern_listener *listener, cistern_error **error) {
    cistern_notification *notification = NULL;
    cs_lock(listener->pool);
    if (!listener->ended && listener->queue.starved) {
        listener->queue.starved = false;
        *error = cistern_error_new(CISTERN_NO_RESOURCES, "notifications were lost for lack of memory");
    } else if (listener->ended || !(notification = cs_messages_take(&listener->queue))) {
        *error = cs_listener_silence_locked(listener);
    }
    cs_unlock(listener->pool);
    return notification;
}

cistern_notification *cistern_listener_wait(cistern_listener *listener, double timeout,
                                            cistern_error **error) {
    /* Another reader may take what a call was woken for. */
    for (double deadline = cistern_now() + timeout;;) {
        cistern_error *failure = NULL;
        cistern_notification *notification = take(listener, &failure);
        double left = deadline - cistern_now();
        if (notification)
            return notification;
        if (cistern_error_code(failure) != CISTERN_PENDING || !(left > 0)) {
            cs_fail_with(error, failure);
            return NULL;
        }
        cistern_error_free(failure);
        if (!cs_await(cistern_call_notification(listener, left, error), NULL, error))
            return NULL;
    }
}
