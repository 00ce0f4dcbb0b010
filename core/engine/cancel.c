#include "engine/cancel.h"

#include <stdlib.h>

#include "base/thread.h"
#include "workers/workers.h"

/* A cancel that arrives before the statement has started is dropped, so it is repeated. */
#define FIRST_DRAIN (200 * CS_MILLISECOND)

/* Shared by the helper that waits and the thread that sends, since either may finish first. */
typedef struct {
    cs_job job;
    cs_cancel *cancel;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool finished, delivered, abandoned; /* lock */
} request;

static void free_request(request *request) {
    cs_cancel_free(request->cancel);
    pthread_cond_destroy(&request->changed);
    pthread_mutex_destroy(&request->lock);
    free(request);
}

static void send_request(cs_job *job) {
    request *pending = CS_CONTAINER(job, request, job);
    pthread_mutex_lock(&pending->lock);
    bool wanted = !pending->abandoned;
    pthread_mutex_unlock(&pending->lock);
    bool delivered = wanted && cs_cancel_send(pending->cancel);
    pthread_mutex_lock(&pending->lock);
    pending->finished = true;
    pending->delivered = delivered;
    bool last = pending->abandoned;
    pthread_cond_signal(&pending->changed);
    pthread_mutex_unlock(&pending->lock);
    if (last)
        free_request(pending);
}

/* Once a close has run out of time, nobody is left to use the connection that a cancel would save. */
static bool out_of_time(cistern_pool *pool, cs_time started, cs_time deadline) {
    cs_lock(pool);
    bool forced = pool->close.forced;
    cs_unlock(pool);
    return cs_now() >= (forced ? cs_earlier(deadline, started + CS_CLOSE_PATIENCE) : deadline);
}

static bool await_request(request *pending, cs_time deadline) {
    pthread_mutex_lock(&pending->lock);
    while (!pending->finished && cs_cond_wait_until(&pending->changed, &pending->lock, deadline))
        continue;
    bool finished = pending->finished;
    pthread_mutex_unlock(&pending->lock);
    return finished;
}

bool cs_request_cancel(cistern_pool *pool, cs_session *session, cs_time deadline) {
    request *pending = calloc(1, sizeof *pending);
    if (!pending || !(pending->cancel = cs_cancel_new(session))) {
        free(pending);
        return false;
    }
    pthread_mutex_init(&pending->lock, NULL);
    cs_cond_init(&pending->changed);
    cs_lock(pool);
    pool->counters->cancels++;
    cistern_workers *cancellers =
        pool->threads.cancellers ? cistern_workers_ref(pool->threads.cancellers) : NULL;
    cs_unlock(pool);
    bool posted = cancellers && cs_workers_post(cancellers, &pending->job, send_request, NULL);
    if (cancellers)
        cistern_workers_unref(cancellers);
    if (!posted) {
        /* A pool with no threads has nothing else to do meanwhile. One that is out of them must not risk
         * its last helper. */
        bool delivered = !cancellers && cs_cancel_send(pending->cancel);
        free_request(pending);
        return delivered;
    }

    cs_time started = cs_now();
    while (!await_request(pending, cs_earlier(cs_now() + FIRST_DRAIN, deadline)) &&
           !out_of_time(pool, started, deadline))
        continue;
    pthread_mutex_lock(&pending->lock);
    bool finished = pending->finished, delivered = pending->delivered;
    pending->abandoned = true;
    pthread_mutex_unlock(&pending->lock);
    if (finished)
        free_request(pending);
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
