/* Running a call's job on the connection that it holds, on the caller's thread. */
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/engine.h"
#include "metrics/histogram.h"
#include "pg/sql.h"

enum {
    BURST = 3 /* fewer statements than this do not repay the two system calls of a cork */
};

static bool check_settings(const cistern_conn *lease, const cistern_view *view, size_t *size,
                           cistern_error **error) {
    if (!cs_overrides_measure(view, size, error))
        return false;
    if (!lease || *size == 0)
        return true;
    *size = 0;
    return (lease->overrides && lease->overrides->hash == cs_overrides_hash(view)) ||
           cs_fail(error, CISTERN_INVALID, "a lease keeps the settings that it was acquired with");
}

cistern_call *cs_statement_new(const cistern_conn *lease, const cistern_view *view,
                               const cistern_request *request, void (*run)(cs_task *, unsigned),
                               void (*abandon)(cistern_call *), cistern_error **error) {
    size_t size, settings_size, client_size = view->client ? strlen(view->client) + 1 : 0;
    cistern_error *failure = NULL;
    if (!cs_pg_job_measure(request, &size, &failure) ||
        !check_settings(lease, view, &settings_size, &failure)) {
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    cistern_call *call = cs_call_new(settings_size + size + client_size, run, abandon, error);
    if (!call)
        return NULL;
    char *memory = (char *)(call + 1) + settings_size;
    cs_pg_job_init(&call->job, request, memory);
    call->job.overrides = lease ? lease->overrides : cs_overrides_init(view, call + 1);
    call->job.on_lease = lease != NULL;
    call->job.uncached = view->no_cache;
    call->has_job = true;
    call->looks_up_types = !lease && (request->flags & CISTERN_LOOKS_UP_TYPES);
    call->waiter.client = view->client ? memcpy(memory + size, view->client, client_size) : NULL;
    call->query_timeout = cs_from_seconds(view->query_timeout);
    call->deadline = view->deadline > 0 ? cs_from_seconds(view->deadline) : CS_NEVER;
    return call;
}

cs_session_limits cs_limits_locked(const cistern_pool *pool) {
    static const cs_cleaning cleanings[] = {[CS_RESET_AUTO] = CS_CLEAN_AS_NEEDED,
                                            [CS_RESET_ALWAYS] = CS_CLEAN_BY_HELPER,
                                            [CS_RESET_NEVER] = CS_CLEAN_NEVER};
    const cs_settings *settings = pool->settings;
    return (cs_session_limits){settings->statement_cache, settings->statement_cache_size,
                               settings->statement_idle,  pool->cache_generation,
                               settings->max_result_size, cleanings[settings->reset]};
}

static void record_locked(cistern_call *call, cs_time now) {
    cistern_pool *pool = call->pool;
    cs_connection *connection = call->connection;
    const cs_pg_job *job = &call->job;
    cistern_stats *counters = pool->counters;
    counters->errors += job->error != NULL;
    counters->query_timeouts += cistern_error_code(job->error) == CISTERN_QUERY_TIMEOUT;
    if (!call->sent || !job->sql || job->verb == CISTERN_PUT_END)
        return;
    counters->queries++;
    counters->cache_hits += job->hit;
    counters->cache_misses += job->missed;
    counters->cache_evictions += job->evictions;

    cs_time duration = now - call->sent_at;
    /* Time spent behind other statements on a shared connection is not this one's cost. */
    cs_time cost =
        cs_earlier(duration, now - connection->last_reply) - cs_session_round_trip(connection->session);
    cs_histogram_add(&counters->query, duration);
    cs_statement_record *record =
        cs_statements_record(pool->statements, job->hash, job->sql, duration, cost, job->error != NULL);
    record->exclusive |= (job->traits & CS_SQL_LEAVES_STATE) || !(job->traits & CS_SQL_ROWS);
    record->ran_at = now;
    cs_statement_judge_plan(record, cost, job->generic);
    if (call->lease)
        memcpy(call->lease->statement, record->sql, sizeof record->sql);
    if (duration >= pool->settings->slow_query)
        CS_EMIT(pool, CISTERN_EVENT_SLOW_QUERY, CS_NUMBER("id", connection->slot.id), {"sql", record->sql, 0},
                CS_NUMBER("duration", cs_to_seconds(duration)),
                CS_TEXT("client", call->lease ? call->lease->client : call->waiter.client));
}

/* A one-shot call is the last to hold its connection: checks what it leaves there. */
static void check_leftovers_locked(cistern_call *call, cs_connection *connection) {
    cistern_conn_status status = cs_session_status(connection->session);
    if (call->sent && !call->job.error &&
        (status == CISTERN_CONN_IN_TRANSACTION || status == CISTERN_CONN_FAILED_TRANSACTION)) {
        cistern_error *error = cistern_error_new(
            CISTERN_INVALID, "the statement left a transaction open, which was rolled back: "
                             "use transaction, or acquire a connection");
        cs_error_set(error, "outcome", cs_pg_job_has_commit(&call->job) ? "unknown" : "rolled_back");
        cs_pg_job_reset(&call->job);
        cs_pg_job_fail(&call->job, error);
    }
}

static void let_go_locked(cistern_call *call, cs_time now) {
    cistern_pool *pool = call->pool;
    cs_connection *connection = call->connection;
    bool last = connection->call_count == 1;
    if (last && !call->job.on_lease)
        check_leftovers_locked(call, connection);
    if (!call->waiter.internal)
        record_locked(call, now);
    /* A change to the schema is one for the other connections too. */
    pool->cache_generation += call->job.stale;
    cs_unhold_locked(call);
    call->lingers = call->looks_up_types && cs_pg_job_has_rare_type(&call->job);
    pool->lingerers += call->lingers;
    pool->pins -= !call->lingers;
    if (pool->closing)
        cs_follow_lingering_locked(pool);
    if (call->job.on_lease) {
        cs_leave_lease_locked(call, connection, now);
        return;
    }
    cs_time held = call->joined ? now - call->sent_at : now - connection->slot.since;
    if (!call->waiter.internal)
        CS_EMIT(pool, CISTERN_EVENT_RELEASE, CS_NUMBER("id", connection->slot.id),
                CS_TEXT("client", call->waiter.client), CS_NUMBER("hold", cs_to_seconds(held)));
    if (!last) {
        cs_pool_unshare(pool->logic, &connection->slot, held, now);
        return;
    }
    cs_return_locked(connection, now);
}

/* Ends the calls whose jobs are in `ended`. The connection may be another thread's afterwards. */
static void conclude(cs_connection *connection, cs_link *ended) {
    cistern_pool *pool = connection->pool;
    size_t count = 0;
    CS_EACH(link, ended) {
        connection->sent -= CS_CONTAINER(link, cistern_call, job.link)->sent;
        count++;
    }
    if (connection->sent == 0 && connection->task.loop) {
        cs_session_cork(connection->session, false);
        cs_task_remove(&connection->task);
        cs_list_remove(&connection->shelf);
    }
    cs_time now = cs_now();
    cs_lock(pool);
    bool shared = CS_CONTAINER(ended->next, cistern_call, job.link)->waiter.share_key != NULL;
    bool still_held = connection->call_count > count;
    CS_EACH(link, ended) {
        let_go_locked(CS_CONTAINER(link, cistern_call, job.link), now);
    }
    connection->last_reply = now;
    if (shared && still_held)
        cs_gather_sharers_locked(connection, now);
    cs_unlock(pool);
    for (cs_link *link; (link = cs_list_pop_front(ended));) {
        cistern_call *call = CS_CONTAINER(link, cistern_call, job.link);
        cistern_error *error = call->job.error;
        call->job.error = NULL;
        cs_call_finish(call, error);
    }
}

static void drive(cs_connection *connection, bool readable) {
    cs_session *session = connection->session;
    cs_link ended;
    cs_list_init(&ended);
    for (bool again = readable;; readable = false) {
        cs_wait wait = cs_session_advance(session, readable, &ended);
        int failure =
            wait == CS_WAIT_NOTHING || !cs_session_is_running(session)
                ? 0
                : cs_task_watch(&connection->task, cs_session_fd(session), cs_session_serial(session),
                                wait == CS_WAIT_OUTPUT, again || wait != CS_WAIT_REPLY);
        if (!failure)
            break;
        cistern_error *error;
        cs_fail_system(&error, "watch the connection", failure);
        cs_session_break(session, error);
    }
    if (!cs_list_empty(&ended)) {
        connection->heard_at = cs_now();
        conclude(connection, &ended);
    }
}

static void on_socket(cs_task *task, unsigned causes) {
    cs_connection *connection = CS_CONTAINER(task, cs_connection, task);
    bool unsent = cs_session_cork(connection->session, false);
    if (unsent || (causes & CS_TASK_SOCKET))
        drive(connection, causes & CS_TASK_SOCKET);
}

/* Sharers that are about to send get one packet, and the server one wake-up. They are ready to run already,
 * so the connection's own task comes after them, and pulls the cork. */
static void gather_burst(cs_connection *connection) {
    if (connection->call_count - connection->sent >= BURST) {
        cs_session_cork(connection->session, true);
        cs_task_post(&connection->task);
    }
}

void cs_statement_stop(cistern_call *call, cistern_error *error) {
    cs_connection *connection = call->connection;
    if (call->sent) {
        cs_session_abandon(connection->session, &call->job);
        connection->exclusive = call->left_running = true;
    }
    /* Only the cleaning after it was still to come. */
    if (call->job.committed) {
        cistern_error_free(error);
        error = NULL;
    } else if (call->sent) {
        cs_pg_job_reset(&call->job);
    }
    if (error)
        cs_pg_job_fail(&call->job,
                       cs_error_set(error, "outcome", call->left_running ? "unknown" : "not_sent"));
    cs_link ended;
    cs_list_init(&ended);
    cs_list_push_back(&ended, &call->job.link);
    conclude(connection, &ended);
}

/* A stream or a COPY that has run out of time can never be finished, so it is cancelled like a statement. */
static void stop_late(cistern_call *call) {
    cs_session *session = call->connection->session;
    if (cs_pg_continues(call->job.verb) && cs_session_is_running(session)) {
        cs_session_abandon(session, NULL);
        call->left_running = true;
    }
    cs_statement_stop(call, cistern_error_new(call->job.on_lease ? CISTERN_QUERY_TIMEOUT : CISTERN_TIMEOUT,
                                              "the deadline passed before the statement could be %s",
                                              call->left_running ? "finished" : "sent"));
}

void cs_statement_send(cistern_call *call, cs_time now) {
    cs_connection *connection = call->connection;
    call->sent_at = now;
    if (now >= call->deadline) {
        stop_late(call);
        return;
    }
    if (!connection->task.loop)
        cs_task_add(call->task.loop, &connection->task, on_socket);
    connection->used = true;
    if (call->joined)
        gather_burst(connection);
    if (!cs_session_submit(connection->session, &call->job, &call->limits, now)) {
        cs_statement_stop(call, NULL);
        return;
    }
    call->sent = true;
    connection->sent++;
    cs_task_expire_at(&call->task, cs_earlier(cs_after(now, call->query_timeout), call->deadline));
    if (call->waiter.share_key && cs_list_empty(&connection->shelf)) {
        cs_list_push_back(cs_loop_shareable(call->task.loop), &connection->shelf);
        cs_lock(call->pool);
        cs_gather_sharers_locked(connection, now);
        cs_unlock(call->pool);
    }
    drive(connection, false);
}

static cistern_error *time_out(const cistern_call *call) {
    cs_time allowed = cs_earlier(call->query_timeout, call->deadline - call->sent_at);
    return cistern_error_new(CISTERN_QUERY_TIMEOUT, "the statement timed out after %.3g s, at its %s",
                             cs_to_seconds(allowed),
                             allowed < call->query_timeout ? "deadline" : "query_timeout");
}

void cs_statement_wake(cistern_call *call, unsigned causes) {
    cs_lock(call->pool);
    cs_revocation revoked = call->connection->revoked;
    cs_unlock(call->pool);
    if (revoked.reason)
        cs_statement_stop(
            call, cistern_error_new(revoked.code, "the connection was taken back: %s", revoked.reason));
    else if (causes & CS_TASK_EXPIRED)
        cs_statement_stop(call, time_out(call));
}
