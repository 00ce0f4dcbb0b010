#include "engine/completion.h"

#include <string.h>

#include "base/error.h"
#include "engine/closing.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/lease.h"
#include "engine/sharing.h"
#include "metrics/histogram.h"
#include "pg/sql.h"

static cs_statement *statement_at(cs_link *link) {
    return CS_CONTAINER(link, cs_statement, job.link);
}

/* For the last statement to hold a connection that is about to be returned. */
static void refuse_open_transaction(cs_statement *statement) {
    cs_pg_job *job = &statement->job;
    cistern_conn_status status = cs_session_status(statement->caller.connection->session);
    if (statement->sent && !job->error &&
        (status == CISTERN_CONN_IN_TRANSACTION || status == CISTERN_CONN_FAILED_TRANSACTION)) {
        cistern_error *error = cistern_error_new(
            CISTERN_INVALID, "the statement left a transaction open, which was rolled back: "
                             "use transaction, or acquire a connection");
        cs_error_set(error, "outcome", cs_pg_job_has_commit(job) ? "unknown" : "rolled_back");
        cs_pg_job_reset(job);
        cs_pg_job_fail(job, error);
    }
}

static void count_locked(cistern_pool *pool, cs_statement *statement, cs_time now) {
    cs_connection *connection = statement->caller.connection;
    cs_lease *lease = statement->lease;
    const cs_pg_job *job = &statement->job;
    cistern_stats *counters = pool->counters;
    counters->errors += job->error != NULL;
    counters->query_timeouts += cistern_error_code(job->error) == CISTERN_QUERY_TIMEOUT;
    if (!statement->sent || !job->sql || job->verb == CISTERN_PUT_END)
        return;
    counters->queries++;
    counters->cache_hits += job->hit;
    counters->cache_misses += job->missed;
    counters->cache_evictions += job->evictions;

    cs_time duration = now - statement->sent_at;
    /* Time spent behind other statements on a shared connection is not this one's cost. */
    cs_time cost =
        cs_earlier(duration, now - connection->last_reply) - cs_session_round_trip(connection->session);
    cs_histogram_add(&counters->query, duration);
    cs_statement_record *record =
        cs_statements_record(pool->statements, job->hash, job->sql, duration, cost, job->error != NULL);
    record->exclusive |= (job->traits & CS_SQL_LEAVES_STATE) || !(job->traits & CS_SQL_ROWS);
    record->ran_at = now;
    cs_statement_judge_plan(record, cost, job->generic);
    if (lease)
        memcpy(lease->statement, record->sql, sizeof record->sql);
    if (duration >= pool->settings->slow_query)
        CS_EMIT(pool, CISTERN_EVENT_SLOW_QUERY, CS_NUMBER("id", connection->slot.id), {"sql", record->sql, 0},
                CS_NUMBER("duration", cs_to_seconds(duration)),
                CS_TEXT("client", lease ? lease->client : statement->caller.waiter.client));
}

/* A statement with no lease has let go of `connection`. */
static void give_back_locked(cs_statement *statement, cs_connection *connection, cs_time now) {
    cistern_pool *pool = connection->pool;
    const cs_caller *caller = &statement->caller;
    /* First, or a closing pool would close the connection that the lookup needs. */
    statement->lingers = statement->looks_up_types && cs_pg_job_has_rare_type(&statement->job);
    if (statement->lingers)
        cs_count_lookups_locked(pool, 1);
    cs_time held = now - (caller->joined ? statement->sent_at : connection->slot.since);
    if (!caller->waiter.internal)
        CS_EMIT(pool, CISTERN_EVENT_RELEASE, CS_NUMBER("id", connection->slot.id),
                CS_TEXT("client", caller->waiter.client), CS_NUMBER("hold", cs_to_seconds(held)));
    if (connection->caller_count > 0)
        cs_pool_unshare(pool->logic, &connection->slot, held, now);
    else
        cs_return_locked(connection, now);
}

static void let_go_locked(cs_statement *statement, cs_connection *connection, cs_time now) {
    cistern_pool *pool = connection->pool;
    if (!statement->lease && connection->caller_count == 1)
        refuse_open_transaction(statement);
    if (!statement->caller.waiter.internal)
        count_locked(pool, statement, now);
    /* A change to the schema is one for the other connections too. */
    pool->cache_generation += statement->job.stale;
    cs_unhold_locked(&statement->caller);
    if (statement->lease)
        cs_leave_lease_locked(statement, connection, now);
    else
        give_back_locked(statement, connection, now);
}

void cs_complete(cs_connection *connection, cs_link *jobs) {
    cistern_pool *pool = connection->pool;
    size_t count = 0;
    CS_EACH(link, jobs) {
        connection->sent -= statement_at(link)->sent;
        count++;
    }
    if (connection->sent == 0 && connection->task.loop) {
        cs_session_cork(connection->session, false);
        cs_task_remove(&connection->task);
        cs_list_remove(&connection->shareable);
    }

    cs_time now = cs_now();
    cs_lock(pool);
    bool stays_shared = statement_at(jobs->next)->caller.waiter.share_key && connection->caller_count > count;
    CS_EACH(link, jobs)
        let_go_locked(statement_at(link), connection, now);
    connection->last_reply = now;
    if (stays_shared)
        cs_gather_sharers_locked(connection, now);
    cs_unlock_and_dispatch(pool);

    for (cs_link *link; (link = cs_list_pop_front(jobs));) {
        cs_statement *statement = statement_at(link);
        statement->caller.call.result = statement->job.result;
        cs_call_finish(&statement->caller.call, statement->job.error);
    }
}
