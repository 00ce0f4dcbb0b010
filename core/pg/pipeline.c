/* Queries and batches, through libpq's pipeline and the statement cache.
 *
 * A job ends only at its sync: the implicit commit happens there, and can still fail.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"
#include "pg/sql.h"

enum {
    DEALLOCATIONS_AT_ONCE = 256
};

cs_segment *cs_pipeline_segment(const cs_session *session, size_t index) {
    return &session->segments[(session->first_segment + index) & (session->segment_capacity - 1)];
}

static bool reserve_segment(cs_session *session) {
    if (session->segment_count < session->segment_capacity)
        return true;
    size_t capacity = session->segment_capacity ? 2 * session->segment_capacity : 4;
    cs_segment *segments = calloc(capacity, sizeof *segments);
    if (!segments)
        return false;
    for (size_t i = 0; i < session->segment_count; i++)
        segments[i] = *cs_pipeline_segment(session, i);
    free(session->segments);
    session->segments = segments;
    session->segment_capacity = capacity;
    session->first_segment = 0;
    return true;
}

/* A send that fails half way leaves libpq's queue in a state that nothing can be built on. */
static void end_segment(cs_session *session, const cs_segment *segment, bool sent) {
    *cs_pipeline_segment(session, session->segment_count++) = *segment;
    if (!sent || !PQsendPipelineSync(session->conn))
        cs_session_lose(session);
}

/* Each has its own sync, and none runs in a transaction: behind a proxy the statement may not exist, and
 * that error must not reach a caller. */
static void deallocate_evicted(cs_session *session) {
    for (int i = 0; i < DEALLOCATIONS_AT_ONCE && session->cache.evicted_count > 0; i++) {
        if (session->in_transaction || session->failure || !reserve_segment(session))
            return;
        cs_statement *statement = cs_cache_pop_evicted(&session->cache);
        char sql[sizeof "deallocate " + CS_STATEMENT_NAME_SIZE];
        snprintf(sql, sizeof sql, "deallocate %s", statement->name);
        free(statement);
        end_segment(session, &(cs_segment){0},
                    PQsendQueryParams(session->conn, sql, 0, NULL, NULL, NULL, NULL, 0));
    }
}

static cs_statement *look_up(cs_session *session, cs_pg_job *job, const cs_session_limits *limits,
                             cs_time now) {
    cs_cache *cache = &session->cache;
    bool outdated = session->cache_generation != limits->cache_generation;
    session->cache_generation = limits->cache_generation;
    job->evictions += cs_cache_trim(cache, outdated ? 0 : limits->cache_count, limits->cache_bytes,
                                    now - limits->cache_idle);
    cs_statement *statement = cs_cache_find(cache, job->hash, job->sql, job->key_length);
    if (statement)
        cs_cache_touch(cache, statement, now);
    return statement;
}

static cs_statement *admit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits,
                           cs_time now) {
    cs_cache *cache = &session->cache;
    int64_t room = limits->cache_bytes - (int64_t)job->key_length;
    /* Evicted statements stay on the server until a transaction ends, so a long one must not pile them up. */
    if (!job->prepare || room < 0 || (int64_t)cache->evicted_count >= limits->cache_count)
        return NULL;
    /* Preparing gains nothing for BEGIN, COMMIT or DDL, and behind a proxy it could make them fail. */
    if (!(job->traits & (CS_SQL_PLAIN | CS_SQL_MAY_COMMIT)))
        return NULL;
    job->evictions += cs_cache_trim(cache, limits->cache_count - 1, room, 0);
    cs_statement *statement = cs_cache_add(cache, job->hash, job->sql, job->key_length, now);
    if (statement)
        statement->traits = job->traits;
    return statement;
}

/* `name` is NULL to send the SQL along with the parameters. */
static bool send_rows(PGconn *conn, const cs_pg_job *job, const char *name) {
    for (size_t row = 0; row < job->rows; row++) {
        size_t at = row * (size_t)job->count;
        const char **values = job->count ? job->values + at : NULL;
        const int *lengths = job->count ? job->lengths + at : NULL;
        const int *formats = job->types ? job->formats + at : NULL;
        if (!(name ? PQsendQueryPrepared(conn, name, job->count, values, lengths, formats, 0)
                   : PQsendQueryParams(conn, job->sql, job->count, job->types, values, lengths, formats, 0)))
            return false;
    }
    return true;
}

bool cs_pipeline_submit(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now) {
    bool describes = job->verb == CISTERN_DESCRIBE;
    cs_statement *statement = describes ? NULL : look_up(session, job, limits, now);
    job->traits = statement ? statement->traits : cs_sql_traits(job->sql);
    if (job->traits & (CS_SQL_COPY_IN | CS_SQL_COPY_OUT)) {
        cs_pg_job_fail(job, cistern_error_new(CISTERN_INVALID, "COPY cannot run as a query: use %s",
                                              job->traits & CS_SQL_COPY_IN ? "copy_in" : "copy_out"));
        return false;
    }
    cs_segment segment = {.job = job, .traits = job->traits};
    if (!statement) {
        statement = describes ? NULL : admit(session, job, limits, now);
        segment.preparing = statement != NULL;
    } else if (!statement->prepared) {
        statement = NULL; /* a job ahead of this one is preparing it, and may yet fail to */
    }
    job->hit = statement && !segment.preparing;
    job->missed = !job->hit && (job->traits & CS_SQL_PLAIN) && limits->cache_count > 0;

    PQenterPipelineMode(session->conn);
    deallocate_evicted(session);
    if (!reserve_segment(session)) {
        if (segment.preparing)
            cs_cache_drop(&session->cache, statement);
        /* Deallocations may be on their way, with no job left to read their replies. */
        cs_session_break(session, cs_error_memory());
        cs_pg_job_fail(job, cs_error_memory());
        return false;
    }
    if (job->traits & CS_SQL_LEAVES_STATE)
        session->dirty = job->left_state = true;

    const char *name = NULL;
    if (statement) {
        name = statement->name;
        segment.hash = statement->hash;
        segment.number = statement->number;
    } else if (job->rows > 1 || describes) {
        name = ""; /* parsed once for all the rows, and gone by the next statement */
        segment.preparing = true;
    }
    bool sent = !segment.preparing ||
                PQsendPrepare(session->conn, name, job->sql, job->types ? job->count : 0, job->types);
    sent = sent &&
           (describes ? PQsendDescribePrepared(session->conn, name) : send_rows(session->conn, job, name));
    end_segment(session, &segment, sent);
    return true;
}

static bool has_detail(const cistern_error *error, const char *key, const char *value) {
    const char *found = cistern_error_detail(error, key);
    return found && strcmp(found, value) == 0;
}

/* A prepared statement keeps the parameter types that it was first given, whatever becomes of the columns.
 * An error with a position comes from analysing the text, before anything has run. */
static bool has_outdated_types(const cs_pg_job *job, const cistern_error *error) {
    return job->hit && cistern_error_detail(error, "position") &&
           (has_detail(error, "sqlstate", "42883") || has_detail(error, "sqlstate", "42804") ||
            has_detail(error, "sqlstate", "42846"));
}

/* A value may fit a widened column but not its parameter's old type. That cannot be told from a bad value,
 * so the statement is not sent again, and only this session prepares it afresh. */
static void doubt_types(cs_session *session, const cs_segment *segment, const cistern_error *error) {
    if (!segment->job->hit || segment->job->count == 0 ||
        !(has_detail(error, "sqlstate", "22003") || has_detail(error, "sqlstate", "22P02")))
        return;
    cs_statement *statement = cs_cache_find_number(&session->cache, segment->hash, segment->number);
    if (statement) {
        cs_cache_evict(&session->cache, statement);
        segment->job->evictions++;
    }
}

/* With a context, the error came from inside a function, which may have done things already. */
static cistern_error *check_staleness(cs_session *session, cs_segment *segment, cistern_error *error) {
    bool changed =
        (has_detail(error, "sqlstate", "0A000") && has_detail(error, "routine", "RevalidateCachedQuery")) ||
        has_outdated_types(segment->job, error);
    bool missing =
        has_detail(error, "sqlstate", "26000") && has_detail(error, "routine", "FetchPreparedStatement");
    if (!segment->number || !(changed || missing) || cistern_error_detail(error, "context"))
        return error;
    segment->job->stale = true;
    segment->job->never_ran = !session->in_transaction && segment->rows_done == 0;
    if (changed)
        return error;
    cistern_error *explained =
        cistern_error_new(CISTERN_SERVER, "%s: behind PgBouncer in transaction mode, set statement_cache = 0",
                          cistern_error_message(error));
    const char *key, *value;
    for (size_t i = 0; cs_error_detail_at(error, i, &key, &value); i++)
        cs_error_set(explained, key, value);
    cistern_error_free(error);
    return explained;
}

static void take_error(cs_session *session, cs_segment *segment, const PGresult *result) {
    cistern_error *error = cs_session_reject(session, result, segment->traits);
    cs_pg_job *job = segment->job;
    if (!error || !job) {
        cistern_error_free(error);
        return;
    }
    if (job->verb == CISTERN_BATCH && !segment->preparing && segment->rows_done < job->rows)
        cs_pg_in_row(error, segment->rows_done);
    doubt_types(session, segment, error);
    cs_pg_job_fail(job, check_staleness(session, segment, error));
}

static void take_result(cs_session *session, cs_segment *segment, PGresult *result) {
    ExecStatusType status = PQresultStatus(result);
    bool ok = status == PGRES_TUPLES_OK || status == PGRES_COMMAND_OK || status == PGRES_EMPTY_QUERY;
    if (!ok && status != PGRES_PIPELINE_ABORTED)
        take_error(session, segment, result);
    if (segment->preparing) {
        cs_statement *statement = cs_cache_find_number(&session->cache, segment->hash, segment->number);
        if (statement && ok)
            statement->prepared = true;
        else if (statement)
            cs_cache_drop(&session->cache, statement);
        segment->preparing = false;
    } else if (ok) {
        cistern_error *error = cs_session_accept(session, result, segment->traits, segment->job);
        segment->rows_done++;
        if (segment->job && !error) {
            cs_result_append(segment->job, result, NULL, 0);
            return;
        }
        if (segment->job)
            cs_pg_job_fail(segment->job, error);
        else
            cistern_error_free(error);
    }
    PQclear(result);
}

void cs_pipeline_parse(cs_session *session, cs_link *finished) {
    /* One NULL ends each statement's results. A second in a row means that libpq expects nothing more. */
    int nulls = 0;
    while (session->segment_count > 0 && !session->failure && !PQisBusy(session->conn)) {
        cs_segment *segment = cs_pipeline_segment(session, 0);
        PGresult *result = PQgetResult(session->conn);
        nulls = result ? 0 : nulls + 1;
        if (nulls > 1) {
            cs_session_lose(session);
        } else if (result && PQresultStatus(result) == PGRES_PIPELINE_SYNC) {
            PQclear(result);
            if (segment->job)
                cs_session_finish(session, segment->job, finished);
            session->first_segment++;
            session->segment_count--;
        } else if (result) {
            take_result(session, segment, result);
        }
    }
}
