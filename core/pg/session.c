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
#include "pg/sql.h"

#define LOST "the connection to the database was lost: "

/* An idle session's FATAL arrives here, not as a result. */
static void receive_notice(void *context, const PGresult *result) {
    cs_session *session = context;
    if (cs_result_is_fatal(result)) {
        cs_session_break(session, cs_result_error(result, CISTERN_CONNECTION_LOST, LOST));
    } else if (session->handlers.notice) {
        cistern_error *notice = cs_result_error(result, CISTERN_OK, "");
        session->handlers.notice(session->handlers.context, notice);
        cistern_error_free(notice);
    }
}

cs_session *cs_session_new(PGconn *conn, cs_role role) {
    static atomic_uint_fast64_t serials;
    cs_session *session = calloc(1, sizeof *session);
    if (!session) {
        PQfinish(conn);
        return NULL;
    }
    session->conn = conn;
    session->serial = atomic_fetch_add(&serials, 1) + 1;
    session->backend_pid = PQbackendPID(conn);
    session->ssl = PQsslStruct(conn, "OpenSSL");
    session->role = role;
    session->meter_start = -1;
    session->result_limit = INT64_MAX;
    int64_t unique[] = {(int64_t)session->serial, session->backend_pid, getpid(), cs_now()};
    cs_cache_init(&session->cache, cs_text_hash((const char *)unique, sizeof unique));
    PQsetNoticeReceiver(conn, receive_notice, session);
    PQsetnonblocking(conn, 1);
    return session;
}

void cs_session_free(cs_session *session) {
    PQfinish(session->conn);
    cs_cache_clear(&session->cache);
    cistern_error_free(session->failure);
    cistern_error_free(session->solo.error);
    for (size_t i = 0; i < CS_REPORTED_SETTINGS; i++)
        free(session->baseline[i]);
    free(session->segments);
    free(session);
}

void cs_session_set_handlers(cs_session *session, const cs_session_handlers *handlers) {
    session->handlers = *handlers;
}

int cs_session_fd(const cs_session *session) {
    return PQsocket(session->conn);
}

uint64_t cs_session_serial(const cs_session *session) {
    return session->serial;
}

int cs_session_backend_pid(const cs_session *session) {
    return session->backend_pid;
}

cs_time cs_session_round_trip(const cs_session *session) {
    return session->round_trip;
}

const cistern_error *cs_session_failure(const cs_session *session) {
    return session->failure;
}

static bool in_flight(const cs_session *session) {
    return session->segment_count > 0 || session->solo.state != CS_SOLO_NONE;
}

bool cs_session_is_running(const cs_session *session) {
    return session->failure ? session->cut_short : in_flight(session);
}

cistern_conn_status cs_session_status(const cs_session *session) {
    if (session->failure)
        return CISTERN_CONN_GONE;
    if (in_flight(session))
        return CISTERN_CONN_BUSY;
    switch (PQtransactionStatus(session->conn)) {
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
    bool miscounted = routine && strcmp(routine, "exec_bind_message") == 0 &&
                      strcmp(PQresultErrorField(result, PG_DIAG_SQLSTATE), "08P01") == 0;
    cistern_error *error = miscounted
                               ? cs_result_error(result, CISTERN_INVALID, "wrong number of parameters: ")
                               : cs_result_error(result, CISTERN_SERVER, "");
    return cs_error_set(error, "outcome", traits & CS_SQL_MAY_COMMIT ? "unknown" : "rolled_back");
}

static cistern_error *too_large(const cs_session *session) {
    return cistern_error_new(CISTERN_TOO_LARGE,
                             "the reply is larger than max_result_size (%lld bytes): read it with stream",
                             (long long)session->result_limit);
}

/* Replies that one read completes are never metered, so their size is checked here. */
void cs_session_finish(cs_session *session, cs_pg_job *job, cs_link *finished) {
    const PGresult *last = job->result ? job->last_part->pg : NULL;
    if (last && (int64_t)PQresultMemorySize(last) > session->result_limit &&
        (int64_t)cs_result_payload(last) > session->result_limit)
        cs_pg_job_fail(job, cs_error_set(too_large(session), "outcome", "unknown"));
    bool keeps_parts = job->verb == CISTERN_SCRIPT && cistern_error_code(job->error) == CISTERN_SERVER;
    if (job->error && !keeps_parts) {
        cistern_result_free(job->result);
        job->result = NULL;
    }
    session->meter_start = -1;
    cs_list_push_back(finished, &job->link);
}

static void meter(cs_session *session) {
    if (session->result_limit == INT64_MAX)
        return;
    session->bytes_read = cs_socket_bytes_read(cs_session_fd(session), session->bytes_read);
    if (session->meter_start < 0)
        session->meter_start = session->bytes_read;
    else if (session->bytes_read - session->meter_start > session->result_limit)
        cs_session_break(session, too_large(session));
}

static void fail_job(cs_session *session, cs_pg_job *job, bool first, cs_link *finished) {
    /* Only the first job can be the cause; to those behind it the connection is simply gone. */
    const cistern_error *cause = session->failure;
    cistern_error *error =
        first || cistern_error_code(cause) == CISTERN_CONNECTION_LOST
            ? cs_error_copy(cause)
            : cistern_error_new(CISTERN_CONNECTION_LOST, LOST "%s", cistern_error_message(cause));
    cs_pg_job_fail(job, cs_error_set(error, "outcome", "unknown"));
    job->never_ran = false;
    cs_session_finish(session, job, finished);
}

static void fail_jobs(cs_session *session, cs_link *finished) {
    for (size_t i = 0; i < session->segment_count; i++) {
        cs_pg_job *job = cs_pipeline_segment(session, i)->job;
        if (job)
            fail_job(session, job, cs_list_empty(finished), finished);
    }
    if (session->solo.job)
        fail_job(session, session->solo.job, true, finished);
    session->segment_count = 0;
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

cs_wait cs_session_advance(cs_session *session, bool readable, cs_link *finished) {
    bool was_sending = session->unflushed;
    /* A send that could not finish may have read, and OpenSSL may have kept part of that. */
    readable = readable || cs_socket_has_hidden_input(session->ssl);
    bool alive = !session->failure && (!readable || read_input(session));
    if (alive && session->unflushed) {
        int status = PQflush(session->conn);
        session->unflushed = status == 1;
        alive = status >= 0 && (!cs_socket_has_hidden_input(session->ssl) || read_input(session));
    }
    /* What arrived before the end, such as the server's reason for it, is still worth parsing. */
    if (session->solo.state != CS_SOLO_NONE)
        cs_solo_parse(session, finished);
    else
        cs_pipeline_parse(session, finished);
    if (!session->failure && (!alive || PQstatus(session->conn) != CONNECTION_OK))
        cs_session_lose(session);

    bool waits = session->segment_count > 0 || session->solo.job || session->solo.abandoned;
    if (!session->failure && waits && readable && cs_list_empty(finished))
        meter(session);
    if (session->failure) {
        fail_jobs(session, finished);
        return CS_WAIT_NOTHING;
    }
    if (!in_flight(session)) {
        session->in_transaction = PQtransactionStatus(session->conn) != PQTRANS_IDLE;
        session->meter_start = -1;
        pass_notifications(session);
    }
    if (!waits)
        return CS_WAIT_NOTHING;
    if (session->unflushed)
        return CS_WAIT_OUTPUT;
    return readable || was_sending || session->solo.job ? CS_WAIT_MORE : CS_WAIT_REPLY;
}

bool cs_session_submit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now) {
    session->result_limit = limits->result_bytes;
    bool pipelined =
        job->verb == CISTERN_QUERY || job->verb == CISTERN_BATCH || job->verb == CISTERN_DESCRIBE;
    bool continues = cs_pg_continues(job->verb);
    if (session->failure) {
        cs_pg_job_fail(job, cs_error_copy(session->failure));
    } else if (!continues && (session->solo.state != CS_SOLO_NONE || (!pipelined && in_flight(session)))) {
        cs_pg_job_fail(job,
                       cistern_error_new(CISTERN_INVALID, "the connection is in the middle of a stream or "
                                                          "a COPY: finish or close that first"));
    } else if (pipelined ? cs_pipeline_submit(session, job, limits, now) : cs_solo_submit(session, job)) {
        if (!(CS_LIBPQ_GATHERS && session->corked))
            session->unflushed = PQflush(session->conn) != 0;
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
    for (size_t i = 0; i < session->segment_count; i++) {
        cs_segment *segment = cs_pipeline_segment(session, i);
        if (segment->job == job)
            segment->job = NULL;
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
        bool alive = read_input(session);
        pass_notifications(session);
        if (!alive)
            cs_session_lose(session);
    }
    return !session->failure;
}
