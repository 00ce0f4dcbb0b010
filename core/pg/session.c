/* A session's I/O and failure, common to both ways of talking to the server. */
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "pg/internal.h"
#include "pg/socket.h"

#define LOST "the connection to the database was lost: "
#define NAME_TOO_LONG "42622"

static bool is_from_parse(const PGresult *notice) {
    const char *state = PQresultErrorField(notice, PG_DIAG_SQLSTATE);
    return PQresultErrorField(notice, PG_DIAG_STATEMENT_POSITION) ||
           (state && strcmp(state, NAME_TOO_LONG) == 0);
}

/* libpq passes on a notice from a command's parse before the reply to the command before it has been taken.
 */
static bool is_housekeeping(const cs_session *session, const PGresult *notice) {
    switch (session->step_count > 0 ? cs_pipeline_step(session, 0)->kind : CS_STEP_RUN) {
    case CS_STEP_START_COUNT: /* the next text has been parsed once already */
        return true;
    case CS_STEP_BEGIN:
    case CS_STEP_WRAP:
    case CS_STEP_VERIFY:
    case CS_STEP_PREPARE:
    case CS_STEP_RUN:
    case CS_STEP_CHECK_COUNT:
    case CS_STEP_CONSTRAINTS:
    case CS_STEP_UNWRAP:
    case CS_STEP_SYNC:
        return false;
    default:
        return session->foreground_count == 0 || !is_from_parse(notice);
    }
}

/* An idle session's FATAL arrives here, not as a result. */
static void receive_notice(void *context, const PGresult *result) {
    cs_session *session = context;
    if (cs_result_is_fatal(result)) {
        cs_session_break(session, cs_result_error(result, CISTERN_CONNECTION_LOST, LOST));
    } else if (session->handlers.notice && !is_housekeeping(session, result)) {
        for (size_t i = 0; i < session->step_count; i++)
            if (cs_pipeline_step(session, i)->job)
                cs_pipeline_step(session, i)->job->noticed = true;
        cistern_error *notice = cs_result_error(result, CISTERN_OK, "");
        session->handlers.notice(session->handlers.context, notice);
        cistern_error_free(notice);
    }
}

cs_session *cs_session_new(PGconn *conn, cs_target *target) {
    static atomic_uint_fast64_t serials;
    cs_session *session = calloc(1, sizeof *session);
    if (!session) {
        PQfinish(conn);
        return NULL;
    }
    session->conn = conn;
    session->backend_pid = PQbackendPID(conn);
    session->ssl = PQsslStruct(conn, "OpenSSL");
    session->target = cs_target_ref(target);
    session->role = target->role;
    session->meter_start = -1;
    session->limits.result_bytes = INT64_MAX;
    int64_t unique[] = {(int64_t)atomic_fetch_add(&serials, 1), session->backend_pid, getpid(), cs_now()};
    cs_cache_init(&session->cache, cs_text_hash((const char *)unique, sizeof unique));
    session->belief = session->cache.salt | 1;
    PQsetNoticeReceiver(conn, receive_notice, session);
    PQsetnonblocking(conn, 1);
    return session;
}

void cs_session_free(cs_session *session) {
    PQfinish(session->conn);
    cs_cache_clear(&session->cache);
    cistern_error_free(session->failure);
    cistern_error_free(session->solo.error);
    cs_target_unref(session->target);
    cs_login_unref(session->login);
    free(session->baseline.restore);
    free(session->baseline.checks);
    free(session->baseline.whole_init);
    free(session->baseline.init);
    free(session->steps);
    free(session);
}

void cs_session_set_handlers(cs_session *session, const cs_session_handlers *handlers) {
    session->handlers = *handlers;
}

int cs_session_fd(const cs_session *session) {
    return PQsocket(session->conn);
}

int cs_session_backend_pid(const cs_session *session) {
    return session->backend_pid;
}

cistern_backend cs_session_backend(const cs_session *session) {
    int pid = session->pooler.backend_pid ? session->pooler.backend_pid : session->backend_pid;
    return (cistern_backend){.pid = session->pooler.per_transaction ? 0 : pid, .database = session->database};
}

uint32_t cs_session_fallback(const cs_session *session) {
    return session->fallback;
}

cs_time cs_session_round_trip(const cs_session *session) {
    return session->round_trip;
}

const cistern_error *cs_session_failure(const cs_session *session) {
    return session->failure;
}

static bool in_flight(const cs_session *session) {
    return session->foreground_count > 0 || session->solo.state != CS_SOLO_NONE;
}

/* Whatever is still in the pipeline, when a job is submitted or ends, leaves no transaction open. */
bool cs_session_in_transaction(const cs_session *session) {
    return session->step_count == 0 && PQtransactionStatus(session->conn) != PQTRANS_IDLE;
}

bool cs_session_in_failed_transaction(const cs_session *session) {
    return session->step_count == 0 && PQtransactionStatus(session->conn) == PQTRANS_INERROR;
}

cs_scanner cs_session_scanner(const cs_session *session, const char *sql) {
    int encoding = PQclientEncoding(session->conn);
    return (cs_scanner){sql, cs_reports(session->conn, "standard_conforming_strings", "off"),
                        encoding < 0 || pg_valid_server_encoding_id(encoding) ? 0 : encoding};
}

bool cs_session_is_running(const cs_session *session) {
    return session->failure ? session->cut_short : in_flight(session);
}

cistern_conn_status cs_session_status(const cs_session *session) {
    if (session->failure)
        return CISTERN_CONN_GONE;
    if (in_flight(session))
        return CISTERN_CONN_BUSY;
    if (session->begin.pending)
        return CISTERN_CONN_IN_TRANSACTION;
    switch (session->step_count > 0 ? PQTRANS_IDLE : PQtransactionStatus(session->conn)) {
    case PQTRANS_IDLE:
        return CISTERN_CONN_IDLE;
    case PQTRANS_INTRANS:
        return CISTERN_CONN_IN_TRANSACTION;
    case PQTRANS_INERROR:
        return CISTERN_CONN_FAILED_TRANSACTION;
    default:
        return CISTERN_CONN_GONE;
    }
}

void cs_session_break(cs_session *session, cistern_error *cause) {
    if (!session->failure)
        session->cut_short = in_flight(session);
    cs_fail_with(session->failure ? NULL : &session->failure, cause);
}

void cs_session_lose(cs_session *session) {
    cs_session_break(session, cs_libpq_error(PQerrorMessage(session->conn), CISTERN_CONNECTION_LOST, LOST));
}

/* Whether the server's refusal shows that nothing of the statement was kept. */
static bool undoes_all(const char *sqlstate, unsigned traits) {
    /* A pooler that lost its server, or a server that lost a foreign one, cannot know. */
    if (strncmp(sqlstate, "08", 2) == 0 || strcmp(sqlstate, "40003") == 0)
        return false;
    /* What cannot run in a transaction may use several of its own, unless it is refused before the first. */
    bool never_started = strcmp(sqlstate, "42601") == 0 || strcmp(sqlstate, "25001") == 0;
    return !(traits & CS_SQL_MAY_COMMIT) && (!(traits & CS_SQL_ALONE) || never_started);
}

cistern_error *cs_session_reject(cs_session *session, const PGresult *result, unsigned traits) {
    if (PQresultStatus(result) != PGRES_FATAL_ERROR) {
        cs_session_break(session, cistern_error_new(CISTERN_INVALID,
                                                    "COPY FROM STDIN needs copy_in, and COPY TO STDOUT needs "
                                                    "copy_out: the connection was closed"));
        return NULL;
    }
    if (cs_result_is_fatal(result)) {
        cs_session_break(session, cs_result_error(result, CISTERN_CONNECTION_LOST, LOST));
        /* A server that says FATAL is ending the backend itself. */
        session->cut_short &= !PQresultErrorField(result, PG_DIAG_SQLSTATE);
        return NULL;
    }
    /* The server calls a wrong number of parameters a protocol violation, which sounds like a lost link. */
    const char *routine = PQresultErrorField(result, PG_DIAG_SOURCE_FUNCTION);
    const char *sqlstate = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    bool miscounted = routine && strcmp(routine, "exec_bind_message") == 0 && strcmp(sqlstate, "08P01") == 0;
    cistern_error *error = miscounted
                               ? cs_result_error(result, CISTERN_INVALID, "wrong number of parameters: ")
                               : cs_result_error(result, CISTERN_SERVER, "");
    return cs_error_set(error, "outcome",
                        miscounted || undoes_all(sqlstate, traits) ? "rolled_back" : "unknown");
}

cistern_error *cs_session_accept(cs_session *session, PGresult *result, unsigned traits) {
    if (PQresultStatus(result) != PGRES_COMMAND_OK)
        return NULL;
    const char *tag = PQcmdStatus(result);
    if (strcmp(tag, "DISCARD ALL") == 0 || strcmp(tag, "DEALLOCATE ALL") == 0)
        cs_pipeline_forget_statements(session);
    if (!(traits & CS_SQL_COMMIT) || strcmp(tag, "ROLLBACK") != 0)
        return NULL;
    cistern_error *error = cistern_error_new(
        CISTERN_ROLLED_BACK, "the transaction was rolled back, because one of its statements had failed");
    return cs_error_set(error, "outcome", "rolled_back");
}

static cistern_error *too_large(const cs_session *session) {
    return cistern_error_new(CISTERN_TOO_LARGE,
                             "the reply is larger than max_result_size (%lld bytes): read it with stream",
                             (long long)session->limits.result_bytes);
}

/* Replies that one read completes are never metered, so their size is checked here. */
void cs_session_finish(cs_session *session, cs_pg_job *job, cs_link *finished) {
    for (const cistern_result *part = job->atomic || !job->result ? job->result : job->last_part; part;
         part = part->next) {
        if (cs_result_exceeds(part, session->limits.result_bytes))
            cs_pg_job_fail(job, cs_error_set(too_large(session), "outcome", "unknown"));
    }
    bool keeps_parts = job->verb == CISTERN_SCRIPT && cistern_error_code(job->error) == CISTERN_SERVER;
    if (job->error && !keeps_parts) {
        cistern_result_free(job->result);
        job->result = NULL;
    }
    for (cistern_result *part = job->result; part; part = part->next)
        part->origin = session->origin;
    if (job->overrides && !job->error)
        cs_begin_note_proven(session, job->overrides);
    /* Other sessions see a change to the schema only once it has committed. */
    if (session->changed_schema && !cs_session_in_transaction(session)) {
        session->changed_schema = false;
        job->stale = true;
    }
    session->meter_start = -1;
    cs_list_push_back(finished, &job->link);
}

static void meter(cs_session *session) {
    if (session->limits.result_bytes == INT64_MAX)
        return;
    session->bytes_read = cs_socket_bytes_read(cs_session_fd(session), session->bytes_read);
    if (session->meter_start < 0)
        session->meter_start = session->bytes_read;
    else if (session->bytes_read - session->meter_start > session->limits.result_bytes)
        cs_session_break(session, too_large(session));
}

static void fail_job(cs_session *session, cs_pg_job *job, bool first, cs_link *finished) {
    /* Only the first job can be the cause; to those behind it the connection is simply gone. */
    const cistern_error *cause = session->failure;
    if (!job->committed) {
        cistern_error *error =
            first || cistern_error_code(cause) == CISTERN_CONNECTION_LOST
                ? cs_error_copy(cause)
                : cistern_error_new(CISTERN_CONNECTION_LOST, LOST "%s", cistern_error_message(cause));
        if (job->again)
            cs_pg_job_reset(job);
        cs_pg_job_fail(job, cs_error_set(error, "outcome", "unknown"));
    }
    cs_session_finish(session, job, finished);
}

static void fail_jobs(cs_session *session, cs_link *finished) {
    for (size_t i = 0; i < session->step_count; i++) {
        const cs_step *step = cs_pipeline_step(session, i);
        for (cs_pg_job *job = step->foreground ? step->job : NULL; job; job = job->companion)
            fail_job(session, job, cs_list_empty(finished), finished);
    }
    if (session->solo.job)
        fail_job(session, session->solo.job, true, finished);
    session->step_count = session->foreground_count = 0;
    session->solo.job = NULL;
    session->solo.state = CS_SOLO_NONE;
}

/* libpq's list of notifications has no bound. */
static void pass_notifications(cs_session *session) {
    for (PGnotify *notify; (notify = PQnotifies(session->conn)); PQfreemem(notify)) {
        if (session->handlers.notification)
            session->handlers.notification(session->handlers.context, notify->relname, notify->extra,
                                           notify->be_pid);
    }
}

static bool read_input(cs_session *session) {
    do {
        if (!PQconsumeInput(session->conn))
            return false;
    } while (cs_socket_has_hidden_input(session->ssl));
    return true;
}

static bool flush(cs_session *session) {
    int status = PQflush(session->conn);
    session->unflushed = status == 1;
    return status >= 0 && (!cs_socket_has_hidden_input(session->ssl) || read_input(session));
}

/* A job can pass from the pipeline to a solo exchange and back, and either can send more. */
static bool parse(cs_session *session, bool alive, cs_link *finished) {
    for (;;) {
        bool was_solo = session->solo.state != CS_SOLO_NONE, was_sending = session->unflushed;
        if (was_solo)
            cs_solo_parse(session, finished);
        else
            cs_pipeline_parse(session, finished);
        bool sends = alive && !session->failure && session->unflushed && !was_sending;
        if (sends)
            alive = flush(session);
        else if (was_solo == (session->solo.state != CS_SOLO_NONE))
            return alive;
    }
}

cs_wait cs_session_advance(cs_session *session, bool readable, cs_link *finished) {
    bool was_sending = session->unflushed;
    /* A send that could not finish may have read, and OpenSSL may have kept part of that. */
    readable = readable || cs_socket_has_hidden_input(session->ssl);
    bool alive = !session->failure && (!readable || read_input(session));
    alive = alive && (!session->unflushed || flush(session));
    /* What arrived before the end, such as the server's reason for it, is still worth parsing. */
    alive = parse(session, alive, finished);
    if (!session->failure && (!alive || PQstatus(session->conn) != CONNECTION_OK))
        cs_session_lose(session);

    bool waits = session->step_count > 0 || session->solo.job || session->solo.abandoned;
    if (!session->failure && waits && readable && in_flight(session) && cs_list_empty(finished))
        meter(session);
    if (session->failure) {
        fail_jobs(session, finished);
        return CS_WAIT_NOTHING;
    }
    if (!in_flight(session))
        session->meter_start = -1;
    if (session->step_count == 0 && session->solo.state == CS_SOLO_NONE)
        pass_notifications(session);
    if (!waits)
        return CS_WAIT_NOTHING;
    if (session->unflushed)
        return CS_WAIT_OUTPUT;
    return readable || was_sending || session->solo.job ? CS_WAIT_MORE : CS_WAIT_REPLY;
}

void cs_session_push(cs_session *session) {
    session->unflushed = !(CS_LIBPQ_GATHERS && session->corked) && PQflush(session->conn) != 0;
}

bool cs_session_submit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now) {
    session->limits = *limits;
    bool continues = cs_pg_continues(job->verb);
    if (session->failure) {
        cs_pg_job_fail(job, cs_error_copy(session->failure));
    } else if (!continues &&
               (session->solo.state != CS_SOLO_NONE || (job->verb != CISTERN_QUERY && in_flight(session)))) {
        cs_pg_job_fail(job,
                       cistern_error_new(CISTERN_INVALID, "the connection is in the middle of a stream or "
                                                          "a COPY: finish or close that first"));
    } else if (continues ? cs_solo_continue(session, job) : cs_submit(session, job, now)) {
        cs_session_push(session);
        return true;
    }
    cs_error_set(job->error, "outcome", "not_sent");
    return false;
}

bool cs_session_cork(cs_session *session, bool corked) {
    if (session->corked == corked)
        return false;
    session->corked = corked;
    if (!CS_LIBPQ_GATHERS)
        cs_socket_cork(cs_session_fd(session), corked);
    else if (!corked)
        session->unflushed = PQflush(session->conn) != 0;
    return session->unflushed;
}

void cs_session_abandon(cs_session *session, cs_pg_job *job) {
    for (size_t i = 0; job && i < session->step_count; i++) {
        cs_step *step = cs_pipeline_step(session, i);
        if (step->foreground)
            cs_group_leave(step, job);
        else if (step->job == job)
            step->job = NULL;
    }
    if (session->solo.state != CS_SOLO_NONE && (session->solo.job == job || !job)) {
        session->solo.job = NULL;
        session->solo.abandoned = true;
    }
}

bool cs_session_look(cs_session *session) {
    /* The server's farewell and the end of the stream take a read each. */
    struct pollfd socket = {.events = POLLIN};
    for (int reads = 0; reads < 4 && !session->failure; reads++) {
        socket.fd = cs_session_fd(session);
        if (poll(&socket, 1, 0) <= 0)
            break;
        cs_link finished;
        cs_list_init(&finished);
        cs_session_advance(session, true, &finished);
    }
    return !session->failure;
}

bool cs_session_fits_role(const cs_session *session) {
    if (session->role == CS_ROLE_ANY || !PQparameterStatus(session->conn, "in_hot_standby"))
        return true;
    bool standby = cs_reports(session->conn, "in_hot_standby", "on");
    bool read_only = standby || cs_reports(session->conn, "default_transaction_read_only", "on");
    switch (session->role) {
    case CS_ROLE_READ_WRITE:
        return !read_only;
    case CS_ROLE_READ_ONLY:
        return read_only;
    case CS_ROLE_PRIMARY:
        return !standby;
    default:
        return standby;
    }
}

bool cs_session_has_role(const cs_session *session) {
    if (cs_pooler_has_changed(session))
        return false;
    /* What the server reports may be a borrower's doing until the cleaning has run. */
    return session->baseline.undoing && session->step_count > 0 ? !session->lost_role
                                                                : cs_session_fits_role(session);
}
