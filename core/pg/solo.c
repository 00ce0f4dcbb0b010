/* Streams, COPY and scripts that go as one text: the exchanges that have a session to themselves.
 *
 * A stream or a COPY lasts for several jobs. Between them nothing is read, so the server waits for the
 * caller and memory stays flat.
 */
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

enum {
    PARTS_PER_FETCH = 512
};

static bool refuse(cs_pg_job *job, const char *message) {
    cs_pg_job_fail(job, cistern_error_new(CISTERN_INVALID, "%s", message));
    return false;
}

void cs_solo_begin(cs_session *session, cs_pg_job *job) {
    job->solo = false;
    session->solo.state = job->verb == CISTERN_STREAM ? CS_SOLO_ROWS : CS_SOLO_RESULTS;
    session->solo.verb = job->verb;
    session->solo.traits = job->traits;
    session->solo.job = job;
    session->unflushed = true;

    PGconn *conn = session->conn;
    bool sent = PQexitPipelineMode(conn) &&
                (job->verb == CISTERN_SCRIPT ? PQsendQuery(conn, job->sql)
                                             : PQsendQueryParams(conn, job->sql, job->count, job->types,
                                                                 job->values, job->lengths, job->formats, 0));
    if (!sent || (job->verb == CISTERN_STREAM && !PQsetSingleRowMode(conn)))
        cs_session_lose(session);
}

static void end_copy(cs_session *session, const char *failure) {
    session->solo.state = CS_SOLO_RESULTS;
    if (PQputCopyEnd(session->conn, failure) != 1)
        cs_session_lose(session);
}

bool cs_solo_continue(cs_session *session, cs_pg_job *job) {
    cs_solo_state state = session->solo.state;
    if (job->verb == CISTERN_FETCH) {
        if (state == CS_SOLO_NONE || state == CS_SOLO_COPY_IN)
            return refuse(job, "the connection has no open stream or COPY TO");
    } else {
        if (state != CS_SOLO_COPY_IN)
            return refuse(job, "the connection has no open COPY FROM");
        if (job->verb == CISTERN_PUT_END)
            end_copy(session, job->sql);
        else if (PQputCopyData(session->conn, job->values[0], job->lengths[0]) != 1)
            cs_session_lose(session);
    }
    session->solo.job = job;
    return true;
}

static void hand_over(cs_session *session, cs_link *finished) {
    if (session->solo.job) {
        session->solo.job->more = true;
        cs_session_finish(session, session->solo.job, finished);
    }
    session->solo.job = NULL;
}

static void end(cs_session *session, cs_link *finished) {
    cs_pg_job *job = session->solo.job;
    if (job && session->solo.error)
        cs_pg_job_fail(job, session->solo.error);
    else
        cistern_error_free(session->solo.error);
    /* libpq leaves single-row mode only when a send starts outside a pipeline, so the next query in one would
     * inherit it. A send with no text gets that far, and is then refused without any I/O. */
    if (session->solo.verb == CISTERN_STREAM)
        PQsendQuery(session->conn, NULL);
    memset(&session->solo, 0, sizeof session->solo);
    if (cs_pooler_follow_up(session, job) || !job)
        return;
    if (!job->on_lease && !job->raw && !cs_session_in_transaction(session) &&
        cs_session_cleaning_is_due(session))
        cs_cleaning_start(session, false, false);
    cs_session_finish(session, job, finished);
}

/* Each step returns false when it needs more input. */
static bool read_copy_data(cs_session *session) {
    char *data;
    int length = PQgetCopyData(session->conn, &data, 1);
    if (length > 0) {
        if (session->solo.job)
            cs_result_append(session->solo.job, NULL, data, (size_t)length);
        PQfreemem(data);
    } else if (length == -1) {
        session->solo.state = CS_SOLO_ROWS;
    } else if (length < 0) {
        cs_session_lose(session);
    }
    return length != 0;
}

static bool read_result(cs_session *session, cs_link *finished) {
    if (PQisBusy(session->conn))
        return false;
    PGresult *result = PQgetResult(session->conn);
    if (!result) {
        end(session, finished);
        return false;
    }
    cs_pg_job *job = session->solo.job;
    ExecStatusType status = PQresultStatus(result);
    cistern_error *error = NULL;
    /* A script goes on after a commit that rolled back, and the rest of it may commit. */
    if (cistern_error_code(session->solo.error) == CISTERN_ROLLED_BACK)
        cs_error_set(session->solo.error, "outcome", "unknown");
    if (status == PGRES_COPY_IN && session->solo.verb == CISTERN_COPY_IN) {
        session->solo.state = CS_SOLO_COPY_IN;
    } else if (status == PGRES_COPY_OUT && session->solo.verb == CISTERN_COPY_OUT) {
        session->solo.state = CS_SOLO_COPY_OUT;
    } else if (status == PGRES_SINGLE_TUPLE || status == PGRES_TUPLES_OK || status == PGRES_COMMAND_OK ||
               status == PGRES_EMPTY_QUERY) {
        error = cs_session_accept(session, result, session->solo.traits);
        session->solo.traits &= ~(unsigned)CS_SQL_COMMIT;
        if (cs_result_commits(result))
            session->solo.traits |= CS_SQL_MAY_COMMIT;
        if (job) {
            cs_result_append(job, result, NULL, 0);
            result = NULL;
        }
    } else {
        error = cs_session_reject(session, result, session->solo.traits);
        /* The rows that came before the error are delivered first. */
        if (job && job->result && session->solo.state == CS_SOLO_ROWS && !session->failure)
            hand_over(session, finished);
    }
    if (error)
        cs_fail_with(session->solo.error ? NULL : &session->solo.error, error);
    PQclear(result);
    return true;
}

void cs_solo_parse(cs_session *session, cs_link *finished) {
    bool more = true;
    for (int parts = 0; more && !session->failure && (session->solo.job || session->solo.abandoned);
         parts++) {
        cs_solo_state state = session->solo.state;
        if (state == CS_SOLO_COPY_IN && session->solo.abandoned) {
            end_copy(session, "the caller left");
            session->unflushed = true;
        } else if (state == CS_SOLO_COPY_IN) {
            if (!session->unflushed)
                hand_over(session, finished);
            return;
        } else {
            more = state == CS_SOLO_COPY_OUT ? read_copy_data(session) : read_result(session, finished);
        }
        cs_pg_job *job = session->solo.job;
        bool piecemeal = state == CS_SOLO_ROWS || state == CS_SOLO_COPY_OUT;
        if (piecemeal && job && job->result && !session->failure && (!more || parts >= PARTS_PER_FETCH))
            hand_over(session, finished);
    }
    /* What is dropped as it comes takes no memory. */
    if (session->solo.abandoned)
        session->meter_start = -1;
}
