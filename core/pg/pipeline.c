/* The commands in libpq's pipeline, and their replies. Each command has a step, which says what its reply
 * means.
 *
 * A job ends only at its sync: the implicit commit happens there, and can still fail.
 */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

enum {
    USES_BEFORE_PREPARING = 32
};

cs_step *cs_pipeline_step(const cs_session *session, size_t index) {
    return &session->steps[(session->first_step + index) & (session->step_capacity - 1)];
}

/* The last place is kept for a job's sync, so that a job can end even without memory. */
static bool reserve_step(cs_session *session, bool foreground) {
    if (session->step_count + !foreground < session->step_capacity)
        return true;
    size_t capacity = session->step_capacity ? 2 * session->step_capacity : 4;
    cs_step *steps = calloc(capacity, sizeof *steps);
    if (!steps)
        return false;
    for (size_t i = 0; i < session->step_count; i++)
        steps[i] = *cs_pipeline_step(session, i);
    free(session->steps);
    session->steps = steps;
    session->step_capacity = capacity;
    session->first_step = 0;
    return true;
}

bool cs_pipeline_enter(cs_session *session) {
    PQenterPipelineMode(session->conn);
    return reserve_step(session, false);
}

/* A send that fails half way leaves libpq's queue in a state that nothing can be built on. */
void cs_pipeline_expect(cs_session *session, cs_step step, int sent) {
    if (step.job && step.job->whole) {
        step.part = step.job->number;
        step.job = step.job->whole;
    }
    if (reserve_step(session, step.foreground)) {
        *cs_pipeline_step(session, session->step_count++) = step;
        session->foreground_count += step.foreground;
    } else {
        cs_session_break(session, cs_error_memory());
    }
    if (!sent)
        cs_session_lose(session);
}

/* Nothing follows a failure: a statement must not run without its set-up. */
void cs_pipeline_send(cs_session *session, cs_step step, const char *sql, int count,
                      const char *const *values) {
    if (!session->failure)
        cs_pipeline_expect(session, step,
                           PQsendQueryParams(session->conn, sql, count, NULL, values, NULL, NULL, 0));
}

void cs_pipeline_send_own(cs_session *session, cs_step step, const char *sql, int count,
                          const char *const *values) {
    cs_own own = step.own;
    /* While its prepare is on its way, and may yet fail, it is sent as text. */
    bool prepares = !session->pooler.per_transaction && ++session->own[own].uses == USES_BEFORE_PREPARING;
    if (session->failure || !(prepares || session->own[own].prepared)) {
        cs_pipeline_send(session, step, sql, count, values);
        return;
    }
    char *name = session->own[own].name;
    if (prepares) {
        cs_cache_name(&session->cache, name);
        cs_step first = step;
        first.preparing = true;
        cs_pipeline_expect(session, first, PQsendPrepare(session->conn, name, sql, 0, NULL));
    }
    cs_pipeline_expect(session, step, PQsendQueryPrepared(session->conn, name, count, values, NULL, NULL, 0));
}

void cs_pipeline_sync(cs_session *session, cs_pg_job *job, bool foreground) {
    cs_pipeline_expect(session, (cs_step){.kind = CS_STEP_SYNC, .job = job, .foreground = foreground},
                       session->failure || PQsendPipelineSync(session->conn));
}

void cs_pipeline_send_alone(cs_session *session, const char *sql) {
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_TIDY}, sql, 0, NULL);
    cs_pipeline_sync(session, NULL, false);
}

void cs_pipeline_forget_statements(cs_session *session) {
    cs_cache_clear(&session->cache);
    memset(session->own, 0, sizeof session->own);
    for (size_t i = 0; i < session->step_count; i++) {
        cs_step *step = cs_pipeline_step(session, i);
        step->own = step->preparing ? CS_OWN_NONE : step->own;
    }
}

/* The server counts from the start of the statement that it was sent. */
static void place_in_script(cistern_error *error, const cs_step *step) {
    const char *position = cistern_error_detail(error, "position");
    if (position && step->position > 0)
        cs_error_set_number(error, "position", strtoll(position, NULL, 10) + (int64_t)step->position);
}

/* A setting that this session of the pooler's lacks was some other client's, and is dropped from the
 * baseline. */
static void take_failed_check(const cs_step *step, const cistern_error *error) {
    if (step->check && strcmp(cistern_error_name(error), "57014") != 0) {
        memset(step->check, ' ', strlen(step->check));
        memset(step->restore, ' ', strlen(step->restore));
    }
    if (step->job && !step->job->result)
        step->job->again = true;
}

static void take_error(cs_session *session, const cs_step *step, const PGresult *result) {
    cistern_error *error = cs_session_reject(session, result, step->traits);
    cs_pg_job *job = step->job;
    if (error && job && job->grouped)
        cs_group_take_failure(step, result);
    if (!error && job && step->part)
        cs_parts_take_farewell(session, step, result);
    if (!error)
        return;
    if (step->kind == CS_STEP_SURVEY_DATABASE || step->kind == CS_STEP_SURVEY_NAMES)
        cs_survey_take_error(session, step, error);
    if (step->kind == CS_STEP_SET_UP && !(job && job->result))
        cs_error_set(error, "outcome", "not_sent");
    if (step->kind == CS_STEP_CHECK)
        take_failed_check(step, error);
    session->wrapped |= step->kind == CS_STEP_CONSTRAINTS;
    if (!job) {
        cistern_error_free(error);
        return;
    }
    if (step->kind == CS_STEP_RUN) {
        if (job->verb == CISTERN_BATCH)
            cs_pg_in_row(error, step->done);
        place_in_script(error, step);
        cs_reuse_take_error(session, step, error);
        error = step->part ? error : cs_pooler_explain(session, error);
    }
    if (step->part)
        error = cs_parts_explain(step, error);
    /* Sent as one text, such a script would not have started. */
    if (job->verb == CISTERN_SCRIPT && step->kind == CS_STEP_RUN &&
        strcmp(cistern_error_name(error), "42601") == 0 && !(step->traits & CS_SQL_MAY_COMMIT) &&
        !cistern_error_detail(error, "context") && !job->error)
        cs_pg_job_reset(job);
    cs_pg_job_fail(job, error);
}

/* True if the job has taken the result over. */
static bool take_rows(cs_session *session, const cs_step *step, PGresult *result) {
    cistern_error *error = cs_session_accept(session, result, step->traits);
    cs_pg_job *job = step->job;
    session->wrapped &= !(step->traits & (CS_SQL_BEGIN | CS_SQL_ENDS));
    if (!job) {
        cistern_error_free(error);
        return false;
    }
    /* A script goes on after a commit that rolled back, and the rest of it may commit. */
    if (cistern_error_code(job->error) == CISTERN_ROLLED_BACK)
        cs_error_set(job->error, "outcome", "unknown");
    if (error)
        cs_pg_job_fail(job, error);
    else
        cs_result_append(job, result, NULL, 0);
    if (step->part)
        cs_parts_take_rows(step);
    job->committed = step->concludes;
    /* The limit on a reply is for each caller's. */
    session->meter_start = job->grouped ? -1 : session->meter_start;
    return !error;
}

static void take_prepare(cs_session *session, const cs_step *step, bool ok) {
    if (step->preparing) {
        session->own[step->own].prepared = ok;
        session->own[step->own].uses = ok ? USES_BEFORE_PREPARING : 0;
        return;
    }
    cs_prepared *statement = ok ? NULL : cs_cache_find_number(&session->cache, step->hash, step->number);
    if (statement)
        cs_cache_drop(&session->cache, statement);
}

static void take_result(cs_session *session, const cs_step *step, PGresult *result) {
    ExecStatusType status = PQresultStatus(result);
    bool ok = status == PGRES_TUPLES_OK || status == PGRES_COMMAND_OK || status == PGRES_EMPTY_QUERY;
    bool cleans = step->kind == CS_STEP_CLEAN || step->kind == CS_STEP_SEAL;
    session->left.in_force &= ok || step->kind != CS_STEP_SET_UP;
    if (!ok && status != PGRES_PIPELINE_ABORTED)
        take_error(session, step, result);
    else if (!ok && step->job && step->job->grouped)
        cs_group_take_failure(step, result);
    if (step->preparing || step->kind == CS_STEP_PREPARE)
        take_prepare(session, step, ok);
    if ((cleans && step->doomed) || session->failure || (ok && step->preparing)) {
        /* nothing to learn */
    } else if (cleans) {
        cs_cleaning_take(session, step, result);
    } else if (ok && (step->kind == CS_STEP_SURVEY_DATABASE || step->kind == CS_STEP_SURVEY_NAMES)) {
        cs_survey_take(session, step, result);
    } else if (ok && step->kind == CS_STEP_BEGIN) {
        session->begin.pending = false;
    } else if (ok && step->kind == CS_STEP_LEARN_TYPES) {
        cs_reuse_take_types(session, step, result);
    } else if (ok && (step->kind == CS_STEP_WRAP || step->kind == CS_STEP_UNWRAP)) {
        session->wrapped = step->kind == CS_STEP_WRAP;
        if (step->job)
            step->job->committed |= step->concludes;
    } else if (ok && step->kind == CS_STEP_RUN && take_rows(session, step, result)) {
        return;
    }
    PQclear(result);
}

/* `job` is NULL if it was abandoned. */
static void end_job(cs_session *session, cs_pg_job *job, cs_link *finished) {
    if (cs_begin_follow_up(session, job))
        return;
    if (!session->pooler.per_transaction)
        cs_parts_follow_up(session, job);
    if (job && job->again && !(session->wrapped && cs_session_in_transaction(session))) {
        cs_pg_job_reset(job);
        session->unflushed = true;
        if (cs_submit(session, job, cs_now()))
            return;
    } else if (job && job->solo && !job->error) {
        cs_submit_end(session, job);
        return;
    } else if (cs_pooler_follow_up(session, job)) {
        return;
    }
    if (job)
        cs_session_finish(session, job, finished);
}

static void take_sync(cs_session *session, const cs_step *step, cs_link *finished) {
    if (step->concludes && !step->doomed) {
        session->lost_role = !cs_session_fits_role(session);
        session->baseline.unproven = false;
    }
    if (step->foreground && !step->job)
        end_job(session, NULL, finished);
    for (cs_pg_job *job = step->job, *next; job; job = next) {
        next = job->companion;
        job->companion = NULL;
        end_job(session, job, finished);
    }
}

void cs_pipeline_parse(cs_session *session, cs_link *finished) {
    /* One NULL ends each command's results. A second in a row means that libpq expects nothing more. */
    int nulls = 0;
    while (session->step_count > 0 && !session->failure && !PQisBusy(session->conn)) {
        PGresult *result = PQgetResult(session->conn);
        nulls = result ? 0 : nulls + 1;
        if (nulls > 1)
            cs_session_lose(session);
        if (!result)
            continue;
        /* A copy, since taking a reply can send more and so move the ring. */
        cs_step step = *cs_pipeline_step(session, 0);
        bool synced = PQresultStatus(result) == PGRES_PIPELINE_SYNC;
        if (synced != (step.kind == CS_STEP_SYNC)) {
            /* A commit that fails at the sync adds an error before it. */
            if (PQresultStatus(result) == PGRES_FATAL_ERROR)
                take_error(session, &step, result);
            else
                cs_session_lose(session);
            PQclear(result);
            continue;
        }
        if (++cs_pipeline_step(session, 0)->done >= step.repeats) {
            session->first_step++;
            session->step_count--;
            session->foreground_count -= step.foreground;
        }
        if (synced) {
            PQclear(result);
            take_sync(session, &step, finished);
        } else {
            take_result(session, &step, result);
        }
    }
}
