#include "engine/cancel.h"

/* A cancel that arrives before the statement has started is dropped, so it is repeated. */
#define FIRST_DRAIN (200 * CS_MILLISECOND)

static cistern_error *send_request(void *cancel) {
    return cs_cancel_send(cancel) ? NULL
                                  : cistern_error_new(CISTERN_UNAVAILABLE, "the cancel did not arrive");
}

static void free_request(void *cancel) {
    cs_cancel_free(cancel);
}

/* Once a close has run out of time, nobody is left to use the connection that a cancel would save. */
static bool out_of_time(cistern_pool *pool, cs_time started, cs_time deadline) {
    cs_lock(pool);
    bool forced = pool->close.forced;
    cs_unlock(pool);
    return cs_now() >= (forced ? cs_earlier(deadline, started + CS_CLOSE_PATIENCE) : deadline);
}

bool cs_request_cancel(cistern_pool *pool, cs_session *session, cs_time deadline) {
    cs_cancel *cancel = cs_cancel_new(session);
    if (!cancel)
        return false;
    cs_lock(pool);
    pool->counters->cancels++;
    cistern_workers *cancellers =
        pool->threads.cancellers ? cistern_workers_ref(pool->threads.cancellers) : NULL;
    cs_unlock(pool);
    cistern_task task =
        CISTERN_INIT(cistern_task, .run = send_request, .argument = cancel, .release = free_request);
    cistern_future *sending = cancellers ? cistern_workers_submit(cancellers, &task, NULL) : NULL;
    cistern_workers_unref(cancellers);
    if (!sending) {
        /* A pool with no threads has nothing else to do meanwhile. One that is out of them must not risk
         * its last helper. */
        bool delivered = !cancellers && cs_cancel_send(cancel);
        cs_cancel_free(cancel);
        return delivered;
    }

    cs_time started = cs_now();
    do
        cistern_future_wait(sending, cs_to_seconds(cs_earlier(FIRST_DRAIN, deadline - cs_now())), NULL);
    while (!cistern_future_done(sending) && !out_of_time(pool, started, deadline));
    cistern_future_cancel(sending); /* in case it still waits for a thread */
    bool delivered = cistern_future_wait(sending, 0, NULL);
    cistern_future_unref(sending);
    return delivered;
}

bool cs_interrupt(cistern_pool *pool, cs_session *session, cs_time deadline) {
    cs_time started = cs_now(), wait = FIRST_DRAIN;
    for (cs_time until = 0; !cs_session_drain(session, (cs_patience){until, -1}); wait += FIRST_DRAIN) {
        /* Only a cleaning is left, which the next statement can follow. */
        if (!cs_session_failure(session) && !cs_session_is_running(session))
            break;
        /* A cancel names a backend, not a statement: one that may still arrive rules the session out. */
        if (cs_session_failure(session) || out_of_time(pool, started, deadline) ||
            !cs_request_cancel(pool, session, deadline))
            return false;
        until = cs_earlier(cs_now() + cs_earlier(wait, CS_CLOSE_PATIENCE), deadline);
    }
    return true;
}
