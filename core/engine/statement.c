#include "engine/statement.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "engine/closing.h"
#include "engine/dispatch.h"
#include "engine/events.h"
#include "engine/lease.h"
#include "engine/sharing.h"
#include "metrics/histogram.h"
#include "pg/atomic.h"
#include "pool/tallies.h"

#define FIRST_PAUSE (2 * CS_MILLISECOND)
#define LONGEST_PAUSE (250 * CS_MILLISECOND)

enum {
    BURST = 3 /* fewer statements than this do not repay the two system calls of a cork */
};

static bool check_settings(const cs_lease *lease, const cistern_view *view, size_t *size,
                           cistern_error **error) {
    if (!cs_overrides_measure(view, size, error))
        return false;
    if (!lease || *size == 0)
        return true;
    *size = 0;
    return (lease->overrides && lease->overrides->hash == cs_overrides_hash(view)) ||
           cs_fail(error, CISTERN_INVALID, "a lease keeps the settings that it was acquired with");
}

cs_statement *cs_statement_new(const cs_call_type *type, cistern_pool *pool, cs_lease *lease,
                               const cistern_view *view, const cistern_request *request,
                               cistern_error **error) {
    size_t job_size, settings_size;
    cistern_error *failure = NULL;
    bool atomic = request->verb == CISTERN_ATOMIC;
    if (!(atomic ? cs_atomic_measure : cs_pg_job_measure)(request, &job_size, &failure) ||
        !check_settings(lease, view, &settings_size, &failure)) {
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    cs_statement *statement =
        cs_call_new(type, pool, sizeof *statement, settings_size + job_size + cs_caller_measure(view), error);
    if (!statement)
        return NULL;
    char *memory = (char *)(statement + 1) + settings_size;
    cs_caller_init(&statement->caller, view, memory + job_size);
    if (!atomic) {
        cs_pg_job_init(&statement->job, request, memory);
    } else if ((failure = cs_atomic_init(&statement->job, request, memory))) {
        cs_call_finish(&statement->caller.call, NULL);
        cistern_call_free(&statement->caller.call);
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    const cs_pg_job *job = &statement->job;
    if (job->sql)
        cs_caller_name_statement(
            &statement->caller,
            cs_shape_of(job->atomic ? cs_part_sql(job->atomic->parts) : job->sql, job->hash));
    statement->job.overrides = lease ? lease->overrides : cs_overrides_init(view, statement + 1);
    statement->job.on_lease = lease != NULL;
    statement->job.uncached = view->no_cache;
    statement->lease = lease;
    statement->patient = lease && (request->flags & CISTERN_PATIENT);
    statement->all_notices = request->flags & CISTERN_ALL_NOTICES;
    statement->query_timeout = cs_from_seconds(view->query_timeout);
    return statement;
}

void cs_statement_prepare_locked(cs_statement *statement) {
    const cistern_pool *pool = statement->caller.call.pool;
    statement->limits = cs_session_limits_locked(pool);
    if (statement->lease)
        statement->lease->all_notices = statement->all_notices;
    if (statement->lease && statement->caller.waiter.tables != CS_NO_TABLES)
        cs_pool_note_tables(&statement->lease->connection->slot, statement->caller.waiter.tables);
    if (!statement->query_timeout)
        statement->query_timeout = pool->settings->query_timeout;
    /* What is learnt of a statement lasts a second, so one that comes less often would only pay for it. */
    const cs_statement_record *record = cs_statements_find(pool->statements, statement->job.hash);
    if (record) {
        statement->job.repeated = cs_now() - record->ran_at < CS_TRUST;
        statement->job.uncached |= record->replans > 0;
    }
}

/* ---- Sending ---- */

static void drive(cs_connection *connection, bool readable);
static void on_socket(cs_source *source, unsigned causes);
static void complete(cs_connection *connection, cs_link *jobs);
static bool pause_to_retry(cs_connection *connection, cs_link *jobs);
static void stop_late(cs_statement *statement);

/* Sharers that are about to send get one packet, and the server one wake-up. They are ready to run already,
 * so the connection's own source comes after them, and pulls the cork. */
static void gather_burst(cs_connection *connection) {
    if (connection->caller_count - connection->sent >= BURST) {
        cs_session_cork(connection->session, true);
        cs_source_post(&connection->source);
    }
}

static void open_to_sharers(cs_connection *connection, cs_time now) {
    cs_list_push_back(cs_loop_shareable(connection->source.loop), &connection->shareable);
    cs_lock(connection->pool);
    cs_gather_sharers_locked(connection, now);
    cs_unlock_and_dispatch(connection->pool);
}

void cs_statement_send(cs_statement *statement, cs_time now) {
    cs_caller *caller = &statement->caller;
    cs_connection *connection = caller->connection;
    statement->sent_at = now;
    if (now >= caller->deadline) {
        stop_late(statement);
        return;
    }
    if (!connection->source.loop)
        cs_source_add(caller->call.source.loop, &connection->source, on_socket);
    connection->used = true;
    connection->stirred_at = statement->patient ? now : 0;
    if (caller->joined)
        gather_burst(connection);
    if (!cs_session_submit(connection->session, &statement->job, &statement->limits, now)) {
        cs_statement_stop(statement, NULL);
        return;
    }
    statement->sent = true;
    connection->sent++;
    cs_source_expire_at(&caller->call.source,
                        cs_earlier(cs_after(now, statement->query_timeout), caller->deadline));
    if (caller->waiter.share_key && cs_list_empty(&connection->shareable))
        open_to_sharers(connection, now);
    drive(connection, false);
}

/* ---- The socket ---- */

/* Sends and reads what it can, and completes the statements that have ended. */
static void drive(cs_connection *connection, bool readable) {
    cs_session *session = connection->session;
    cs_link ended;
    cs_list_init(&ended);
    for (bool again = readable;; readable = false) {
        cs_wait wait = cs_session_advance(session, readable, &ended);
        int failure = wait == CS_WAIT_NOTHING || !cs_session_is_running(session)
                          ? 0
                          : cs_source_watch(&connection->source, cs_session_fd(session), &connection->polled,
                                            wait == CS_WAIT_OUTPUT, again || wait != CS_WAIT_REPLY);
        if (!failure)
            break;
        cistern_error *error;
        cs_fail_system(&error, "watch the connection", failure);
        cs_session_break(session, error);
    }
    if (!cs_list_empty(&ended)) {
        connection->heard_at = cs_now();
        if (!pause_to_retry(connection, &ended))
            complete(connection, &ended);
    }
}

static void on_socket(cs_source *source, unsigned causes) {
    cs_connection *connection = CS_CONTAINER(source, cs_connection, source);
    bool unsent = cs_session_cork(connection->session, false);
    if (connection->stirred_at && (causes & CS_SOURCE_SOCKET))
        connection->stirred_at = cs_now();
    if (unsent || (causes & CS_SOURCE_SOCKET))
        drive(connection, causes & CS_SOURCE_SOCKET);
}

/* ---- Its end: it is counted, gives up its connection, and has its outcome ---- */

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
                        .duration = statement->sent ? now - statement->sent_at : 0};
    cs_tally_statement(&caller->connection->slot, statement->lease ? NULL : &caller->waiter, &ending);
}

static void count_locked(cistern_pool *pool, cs_statement *statement, cs_time now) {
    cs_connection *connection = statement->caller.connection;
    cs_lease *lease = statement->lease;
    const cs_pg_job *job = &statement->job;
    cistern_stats *counters = pool->counters;
    if (pool->witness)
        tally_locked(statement, now);
    counters->errors += job->error != NULL;
    if (job->error)
        cs_text_copy(counters->last_failure, sizeof counters->last_failure, cistern_error_name(job->error));
    counters->query_timeouts += cistern_error_code(job->error) == CISTERN_QUERY_TIMEOUT;
    if (!statement->sent || !job->sql || job->verb == CISTERN_PUT_END)
        return;
    counters->cache_hits += job->hit;
    counters->cache_misses += job->missed;
    counters->cache_evictions += job->evictions;
    if (job->verb == CISTERN_DESCRIBE && !job->error) /* it is counted when it runs */
        return;
    counters->queries++;

    cs_time duration = now - statement->sent_at;
    /* Time spent behind other statements on a shared connection is not this one's cost. */
    cs_time cost =
        cs_earlier(duration, now - connection->last_reply) - cs_session_round_trip(connection->session);
    cs_histogram_add(&counters->query, duration);
    /* With room to spare, so that the record's own cut is the one that counts. */
    char untraced[CISTERN_TEXT_SIZE + 1];
    if (job->traced)
        cistern_sql_untraced(job->sql, untraced, sizeof untraced);
    cs_statement_record *record = cs_statements_record(
        pool->statements, job->hash, job->traced ? untraced : job->sql, duration, cost, job->error != NULL);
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

/* For a list of jobs that ended on `connection`, which may be another thread's afterwards. */
static void complete(cs_connection *connection, cs_link *jobs) {
    cistern_pool *pool = connection->pool;
    size_t count = 0;
    CS_EACH(link, jobs) {
        connection->sent -= statement_at(link)->sent;
        count++;
    }
    if (connection->sent == 0 && connection->source.loop) {
        cs_session_cork(connection->session, false);
        cs_source_remove(&connection->source);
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

/* ---- Ending early ---- */

void cs_statement_stop(cs_statement *statement, cistern_error *error) {
    cs_connection *connection = statement->caller.connection;
    cs_pg_job *job = &statement->job;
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
    cs_link ended;
    cs_list_init(&ended);
    cs_list_push_back(&ended, &job->link);
    complete(connection, &ended);
}

/* A stream or a COPY that has run out of time can never be finished, so it is cancelled like a statement. */
static void stop_late(cs_statement *statement) {
    cs_session *session = statement->caller.connection->session;
    if (cs_pg_continues(statement->job.verb) && cs_session_is_running(session)) {
        cs_session_abandon(session, NULL);
        statement->left_running = true;
    }
    cs_statement_stop(statement, cistern_error_new(statement->lease ? CISTERN_QUERY_TIMEOUT : CISTERN_TIMEOUT,
                                                   "the deadline passed before the statement could be %s",
                                                   statement->left_running ? "finished" : "sent"));
}

static cistern_error *timeout_error(const cs_statement *statement) {
    cs_time allowed = cs_earlier(statement->query_timeout, statement->caller.deadline - statement->sent_at);
    return cistern_error_new(CISTERN_QUERY_TIMEOUT, "the statement timed out after %.3g s, at its %s",
                             cs_to_seconds(allowed),
                             allowed < statement->query_timeout ? "deadline" : "query_timeout");
}

static bool renew_timeout(cs_statement *statement) {
    cs_caller *caller = &statement->caller;
    cs_time due =
        cs_earlier(cs_after(caller->connection->stirred_at, statement->query_timeout), caller->deadline);
    if (!statement->patient || due <= cs_now())
        return false;
    cs_source_expire_at(&caller->call.source, due);
    return true;
}

void cs_statement_wake(cs_statement *statement, unsigned causes) {
    cs_caller *caller = &statement->caller;
    cs_lock(caller->call.pool);
    cs_revocation revoked = caller->connection->revoked;
    cs_unlock(caller->call.pool);
    if (revoked.reason)
        cs_statement_stop(
            statement, cistern_error_new(revoked.code, "the connection was taken back: %s", revoked.reason));
    else if ((causes & CS_SOURCE_EXPIRED) && !renew_timeout(statement))
        cs_statement_stop(statement, timeout_error(statement));
}
