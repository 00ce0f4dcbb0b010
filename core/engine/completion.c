#include "engine/completion.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/closing.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/history.h"
#include "engine/lease.h"
#include "engine/routing.h"
#include "engine/sharing.h"
#include "engine/upload.h"
#include "metrics/histogram.h"
#include "pg/atomic.h"
#include "pg/result.h"
#include "pool/tallies.h"

#define FIRST_PAUSE (2 * CS_MILLISECOND)
#define LONGEST_PAUSE (250 * CS_MILLISECOND)
/* A caller that gives up a connection of its own may wait this long for the next, whatever its
 * acquire_timeout. */
#define SECOND_WAIT CS_SECOND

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

/* An error of these classes shows that the server understood the statement, and ran it. */
static cs_verdict verdict_on(const cs_statement *statement) {
    const cistern_error *error = statement->job.error;
    if (!error)
        return statement->sent ? CS_VERDICT_VALID : CS_VERDICT_NONE;
    static const char *const ran[] = {"21", "22", "23", "40", "P0"};
    const char *state = cistern_error_detail(error, "sqlstate");
    for (size_t i = 0; state && i < CS_COUNT(ran); i++)
        if (strncmp(state, ran[i], 2) == 0)
            return CS_VERDICT_VALID;
    return state && strncmp(state, "42", 2) == 0 ? CS_VERDICT_INVALID : CS_VERDICT_NONE;
}

static void tally_locked(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    cs_ending ending = {.shape = caller->work,
                        .verdict = verdict_on(statement),
                        .code = statement->job.error ? cistern_error_code(statement->job.error) : CISTERN_OK,
                        .duration = statement->sent ? (now - statement->sent_at) / statement->group_size : 0};
    cs_tally_statement(&caller->connection->slot, statement->lease ? NULL : &caller->waiter, &ending);
}

static void count_locked(cistern_pool *pool, cs_statement *statement, cs_time now) {
    cs_connection *connection = statement->caller.connection;
    cs_lease *lease = statement->lease;
    const cs_pg_job *job = &statement->job;
    cistern_stats *counters = pool->counters;
    if (pool->witness)
        tally_locked(statement, now);
    bool has_failed = job->error && !cs_needs_lease(statement);
    counters->errors += has_failed;
    if (has_failed)
        cs_text_copy(counters->last_failure, sizeof counters->last_failure, cistern_error_name(job->error));
    counters->query_timeouts += cistern_error_code(job->error) == CISTERN_QUERY_TIMEOUT;
    if (!statement->sent || !job->sql || job->verb == CISTERN_PUT_END)
        return;
    counters->cache_hits += job->hit;
    counters->cache_misses += job->missed;
    counters->cache_evictions += job->evictions;
    if (job->verb == CISTERN_DESCRIBE && !job->error) /* it is counted when it runs */
        return;
    counters->queries += 1 + job->begins;

    cs_time duration = now - statement->sent_at;
    cs_histogram_add(&counters->query, duration);
    const cs_statement_record *record = cs_remember_locked(statement, now);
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
    /* So that holds add up to the time that connections were busy. With `pipeline` the logic allows for it.
     */
    held /= pool->settings->pipeline > 1 ? 1 : statement->group_size;
    if (!caller->waiter.internal)
        CS_EMIT(pool, CISTERN_EVENT_RELEASE, CS_NUMBER("id", connection->slot.id),
                CS_TEXT("client", caller->waiter.client), CS_NUMBER("hold", cs_to_seconds(held)));
    if (connection->caller_count > 0)
        cs_pool_unshare(pool->logic, &statement->caller.waiter, held, now);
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

/* A commit is when a transaction's writes come to be seen. */
static bool may_have_written(const cs_statement *statement) {
    const cs_pg_job *job = &statement->job;
    return statement->sent && !job->read_only && !statement->caller.waiter.internal &&
           job->verb != CISTERN_DESCRIBE &&
           (job->may_commit || !(job->plain || (job->traits & CS_SQL_HARMLESS)));
}

static void finish(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    cs_pg_job *job = &statement->job;
    if (job->error && cs_reroute(caller, job->error)) {
        job->error = NULL;
        job->companion = NULL;
        cs_pg_job_reset(job);
        statement->sent = statement->boarded = statement->left_running = false;
        statement->group_size = 1;
        return;
    }
    statement->has_written = may_have_written(statement);
    if (statement->has_written)
        cs_note_write(now);
    if (cs_needs_lease(statement)) {
        cs_pg_job_reset(job);
        job->error = cistern_error_new(CISTERN_PENDING, "it raised a notice, or must fail in its own words");
    }
    /* A replica has the primary's types, which is where they are looked up. */
    for (cistern_result *part = caller->origin ? job->result : NULL; part; part = part->next)
        part->origin = caller->origin;
    caller->call.result = job->result;
    cs_call_finish(&caller->call, job->error);
}

static void leave_loop(cs_connection *connection) {
    connection->group.is_open = false;
    if (connection->source.loop) {
        cs_source_remove(&connection->source);
        cs_list_remove(&connection->shareable);
    }
}

static void complete(cs_connection *connection, cs_link *jobs) {
    cistern_pool *pool = connection->pool;
    size_t count = 0;
    CS_EACH(link, jobs) {
        connection->sent -= statement_at(link)->sent;
        count++;
    }
    if (connection->caller_count == count)
        leave_loop(connection);

    cs_time now = cs_now();
    cs_lock(pool);
    bool stays_shared = !cs_list_empty(&connection->shareable);
    CS_EACH(link, jobs)
        let_go_locked(statement_at(link), connection, now);
    connection->last_reply = now;
    if (stays_shared && cs_gather_sharers_locked(connection, now))
        cs_source_post(&connection->source);
    cs_unlock_and_dispatch(pool);

    for (cs_link *link; (link = cs_list_pop_front(jobs));)
        finish(statement_at(link), now);
}

/* ---- An atomic's retries ---- */

/* It shares its connection with nobody, and keeps it meanwhile. A standby ends the whole session of a
 * transaction that conflicts with its recovery, and only a call on the pool can be given another. */
static bool pause_to_retry(cs_connection *connection, cs_link *jobs) {
    cs_statement *statement = statement_at(jobs->next);
    cs_pg_job *job = &statement->job;
    bool broken = cs_session_failure(connection->session);
    if (!job->atomic || statement->retries == job->atomic->retries || !cs_atomic_conflicted(job) ||
        (broken && statement->lease))
        return false;
    cs_time now = cs_now(), longest = FIRST_PAUSE << (statement->retries < 8 ? statement->retries : 8);
    /* The clock's low digits are the jitter. */
    cs_time pause = cs_earlier(longest, LONGEST_PAUSE) * (now / CS_MICROSECOND % 997) / 997;
    if (now + pause >= statement->caller.deadline)
        return false;

    cs_lock(connection->pool);
    bool goes_on = !connection->revoked.reason;
    if (goes_on && !statement->caller.waiter.internal)
        count_locked(connection->pool, statement, now);
    cs_unlock_and_dispatch(connection->pool);
    if (!goes_on)
        return false;
    cs_list_remove(&job->link);
    cs_pg_job_reset(job);
    job->evictions = 0;
    statement->retries++;
    statement->sent = false;
    connection->sent--;
    connection->last_reply = now;
    connection->heard_at = broken ? 0 : now;
    cs_source_remove(&connection->source);
    cs_source_expire_at(&statement->caller.call.source, now + pause);
    return true;
}

/* ---- Leaving a group ---- */

static void give_up_locked(cs_caller *caller, cs_time now) {
    cs_connection *connection = caller->connection;
    cistern_pool *pool = connection->pool;
    bool is_last = connection->caller_count == 1, is_dead = cs_session_failure(connection->session);
    if (is_last) {
        leave_loop(connection);
        connection->exclusive = false;
    }
    if (caller->waiter.deadline < now + SECOND_WAIT)
        caller->waiter.deadline = cs_earlier(now + SECOND_WAIT, caller->deadline);
    cs_unhold_locked(caller);
    caller->state = CS_CALLER_QUEUED;
    caller->waiter.share_key = NULL;
    if (cs_pool_retry(pool->logic, &caller->waiter, is_dead, now))
        cs_take_answer_locked(caller);
    if (is_last && !is_dead)
        cs_assign_chore_locked(connection, CS_CHORE_CLEAN);
}

bool cs_statement_ask_again(cs_statement *statement) {
    cs_connection *connection = statement->caller.connection;
    cistern_pool *pool = connection->pool;
    cs_pg_job *job = &statement->job;
    cs_time now = cs_now();
    cs_lock(pool);
    bool may = !connection->revoked.reason && (!statement->sent || job->plain);
    if (may && statement->sent) {
        cs_session_abandon(connection->session, job);
        cs_keep_apart_locked(statement, now);
        connection->exclusive = true;
        connection->sent--;
    }
    if (may) {
        statement->sent = statement->boarded = false;
        statement->group_size = 1;
        give_up_locked(&statement->caller, now);
    }
    cs_unlock_and_dispatch(pool);
    if (may) {
        job->companion = NULL;
        cs_pg_job_reset(job);
        cs_source_expire_at(&statement->caller.call.source, CS_NEVER);
        cs_source_post(&statement->caller.call.source);
    }
    return may;
}

/* Alone, all of a group but one would have been elsewhere, or still in the queue. */
static void rescue_groups(cs_link *jobs) {
    CS_EACH(link, jobs) {
        cs_statement *statement = statement_at(link);
        cistern_code code = statement->job.error ? cistern_error_code(statement->job.error) : CISTERN_OK;
        if (statement->group_size > 1 && (code == CISTERN_CONNECTION_LOST || code == CISTERN_TOO_LARGE) &&
            cs_statement_ask_again(statement))
            cs_list_remove(link);
    }
}

void cs_complete_jobs(cs_connection *connection, cs_link *jobs) {
    connection->heard_at = cs_now();
    if (cs_session_failure(connection->session))
        rescue_groups(jobs);
    if (!cs_list_empty(jobs) && !pause_to_retry(connection, jobs))
        complete(connection, jobs);
}

/* ---- Ending early ---- */

void cs_statement_stop(cs_statement *statement, cistern_error *error) {
    cs_connection *connection = statement->caller.connection;
    cs_pg_job *job = &statement->job;
    cs_link ended;
    cs_list_init(&ended);
    if (connection->upload)
        cs_upload_end(connection, &ended);
    if (statement->sent) {
        cs_session_abandon(connection->session, job);
        connection->exclusive = statement->left_running = true;
    }
    /* Only the cleaning after it was still to come. */
    if (job->committed) {
        cistern_error_free(error);
        error = NULL;
    } else if (statement->sent) {
        cs_pg_job_reset(job);
    }
    const char *unsent = statement->retries > 0 ? "rolled_back" : "not_sent";
    if (error)
        cs_pg_job_fail(job, cs_error_set(error, "outcome", statement->left_running ? "unknown" : unsent));
    if (cs_list_empty(&ended))
        cs_list_push_back(&ended, &job->link);
    complete(connection, &ended);
}

/* A stream or a COPY that has run out of time can never be finished, so it is cancelled like a statement. */
void cs_statement_stop_late(cs_statement *statement) {
    cs_session *session = statement->caller.connection->session;
    if (cs_pg_continues(statement->job.verb) && cs_session_is_running(session)) {
        cs_session_abandon(session, NULL);
        statement->left_running = true;
    }
    cs_statement_stop(statement, cistern_error_new(statement->lease ? CISTERN_QUERY_TIMEOUT : CISTERN_TIMEOUT,
                                                   "the deadline passed before the statement could be %s",
                                                   statement->left_running ? "finished" : "sent"));
}
