#include "listen/state.h"

#include <stdlib.h>

#include "engine/outbox.h"
#include "loop/poller.h"

void cs_listener_note_change_locked(cistern_listener *listener) {
    listener->channels_changed = true;
    if (listener->bell >= 0)
        cs_bell_ring(listener->bell);
}

void cs_listener_end_locked(cistern_listener *listener, const char *reason) {
    if (listener->ended)
        return;
    listener->ended = reason;
    cs_bell_ring(listener->stop);
    cs_wake_calls_locked(&listener->calls);
}

cistern_error *cs_listener_silence_locked(const cistern_listener *listener) {
    if (listener->ended)
        return cistern_error_new(CISTERN_CLOSED, "the listener is closed: %s", listener->ended);
    bool lost = !listener->connected && *listener->problem;
    return cistern_error_new(CISTERN_PENDING, "no notification came in time%s%s",
                             lost ? ", and the listener is reconnecting: " : "",
                             lost ? listener->problem : "");
}

void cs_listener_unref(cistern_listener *listener) {
    if (atomic_fetch_sub(&listener->references, 1) > 1)
        return;
    CS_EACH(link, &listener->queue.list)
        free(cs_message_at(link));
    cs_channels_free(&listener->channels);
    cistern_pool_unpin(listener->pool);
    free(listener);
}
