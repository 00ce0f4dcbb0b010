/* Ending work on the server, from a helper thread: cancelling a statement, closing a session, and
 * terminating the backends that could not be reached at the time. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/thread.h"
#include "engine/engine.h"

/* A cancel that arrives before the statement has started is dropped, so it is repeated. */
#define FIRST_DRAIN (200 * CS_MILLISECOND)
#define CLOSE_PATIENCE CS_SECOND

/* Shared by the helper that waits and the thread that sends, since either may finish first. */
typedef struct {
    cs_job job;
    cs_cancel *cancel;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool finished, delivered, forsaken; /* lock */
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
    bool wanted = !pending->forsaken;
    pthread_mutex_unlock(&pending->lock);
    bool delivered = wanted && cs_cancel_send(pending->cancel);
    pthread_mutex_lock(&pending->lock);
    pending->finished = true;
    pending->delivered = delivered;
    bool last = pending->forsaken;
    pthread_cond_signal(&pending->changed);
    pthread_mutex_unlock(&pending->lock);
    if (last)
        free_request(pending);
}

/* Once a close has run out of time, nobody is left to use the connection that a cancel would save. */
static bool out_of_time(cistern_pool *pool, cs_time started, cs_time deadline) {
    cs_lock(pool);
    bool forced = pool->forced;
    cs_unlock(pool);
    return cs_now() >= (forced ? cs_earlier(deadline, started + CLOSE_PATIENCE) : deadline);
}

static bool await_request(request *pending, cs_time deadline) {
    pthread_mutex_lock(&pending->lock);
    while (!pending->finished && cs_cond_wait_until(&pending->changed, &pending->lock, deadline))
        continue;
    bool finished = pending->finished;
    pthread_mutex_unlock(&pending->lock);
    return finished;
}

static bool cancel(cistern_pool *pool, cs_session *session, cs_time deadline) {
    request *pending = calloc(1, sizeof *pending);
    if (!pending || !(pending->cancel = cs_cancel_new(session))) {
        free(pending);
        return false;
    }
    pthread_mutex_init(&pending->lock, NULL);
    cs_cond_init(&pending->changed);
    cs_lock(pool);
    pool->counters->cancels++;
    cistern_workers *cancellers = pool->cancellers ? cistern_workers_ref(pool->cancellers) : NULL;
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
    pending->forsaken = true;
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
            !cancel(pool, session, deadline))
            return false;
        until = cs_earlier(cs_now() + cs_earlier(wait, CLOSE_PATIENCE), deadline);
    }
    return true;
}

void cs_dismiss(cistern_pool *pool, cs_session *session, const cs_backend *backend) {
    cs_time deadline = cs_now() + CLOSE_PATIENCE;
    if (cs_session_is_running(session) && cs_session_failure(session))
        cancel(pool, session, deadline);
    else if (cs_session_is_running(session))
        cs_interrupt(pool, session, deadline);
    if (cs_session_close(session, (cs_patience){cs_now() + CLOSE_PATIENCE, -1}))
        return;
    cs_lock(pool);
    if (pool->orphan_count == CS_MAX_ORPHANS)
        memmove(pool->orphans, pool->orphans + 1, --pool->orphan_count * sizeof *backend);
    pool->orphans[pool->orphan_count++] = *backend;
    cs_unlock(pool);
}

/* Start times are given as ages, so the two machines' clocks need not agree. */
static bool terminate(cs_session *session, const cs_backend *backend, cs_patience patience) {
    char sql[512];
    cs_time now = cs_now();
    snprintf(sql, sizeof sql,
             "select pg_catalog.pg_terminate_backend(pid) from pg_catalog.pg_stat_activity "
             "where pid = %d and pid <> pg_catalog.pg_backend_pid() and usename = session_user "
             "and backend_start between now() - interval '%lld ms' and now() - interval '%lld ms'",
             backend->pid, (long long)((now - backend->earliest + CS_SECOND) / CS_MILLISECOND),
             (long long)((now - backend->latest - CS_SECOND) / CS_MILLISECOND));
    /* A refusal, for lack of privilege, would only be repeated. */
    return cs_session_execute(session, sql, patience, NULL) || !cs_session_failure(session);
}

void cs_end_orphans(cistern_pool *pool, cs_session *session, cs_patience patience) {
    cs_lock(pool);
    /* A few at a time, so that a long list over a slow link does not use up the patience of a connect. */
    for (int left = 8; left > 0 && pool->orphan_count > 0; left--) {
        cs_backend backend = pool->orphans[--pool->orphan_count];
        cs_unlock(pool);
        bool ended = terminate(session, &backend, patience);
        cs_lock(pool);
        if (!ended) {
            if (pool->orphan_count < CS_MAX_ORPHANS)
                pool->orphans[pool->orphan_count++] = backend;
            break;
        }
    }
    cs_unlock(pool);
}
