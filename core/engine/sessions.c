#include "engine/sessions.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/cancel.h"
#include "engine/events.h"

cs_patience cs_connect_patience_locked(const cistern_pool *pool) {
    return (cs_patience){cs_after(cs_now(), pool->settings->connect_timeout), pool->threads.stop};
}

bool cs_start_session(cistern_pool *pool, cs_session *session, cs_patience patience, cistern_error **error) {
    cs_lock(pool);
    bool has_init = pool->settings->init_sql != NULL;
    char *init_sql = has_init ? strdup(pool->settings->init_sql) : NULL;
    cs_unlock(pool);
    bool ok = (!has_init || init_sql || cs_fail_memory(error)) &&
              cs_session_start(session, init_sql, patience, error);
    free(init_sql);
    return ok;
}

void cs_report_setback_locked(cistern_pool *pool, const char *message) {
    pool->counters->connect_errors++;
    cs_text_copy(pool->counters->last_error, sizeof pool->counters->last_error, message);
    CS_EMIT(pool, CISTERN_EVENT_CONNECT_ERROR, {"message", message, 0});
}

void cs_end_session(cistern_pool *pool, cs_session *session, const cs_backend *backend) {
    cs_time deadline = cs_now() + CS_CLOSE_PATIENCE;
    if (cs_session_is_running(session) && cs_session_failure(session))
        cs_request_cancel(pool, session, deadline);
    else if (cs_session_is_running(session))
        cs_interrupt(pool, session, deadline);
    if (cs_session_close(session, (cs_patience){cs_now() + CS_CLOSE_PATIENCE, -1}))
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
