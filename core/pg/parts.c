/* An atomic in the pipeline: what is sent for its parts, and what their replies mean.
 *
 * BEGIN, the parts and COMMIT share one sync, so after any failure the server skips to that sync, and has let
 * go of the transaction's locks. It is an explicit one, so that no procedure can commit a part of it.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

/* ---- Sending ---- */

cistern_error *cs_parts_refusal(const cs_session *session, cs_pg_job *job) {
    cs_atomic *atomic = job->atomic;
    if (cs_session_in_transaction(session) || session->begin.pending)
        return cistern_error_new(CISTERN_INVALID, "an atomic commits, so it cannot run inside a transaction: "
                                                  "use query there, and check `affected`");
    cs_scanner scanner = cs_session_scanner(session, NULL);
    bool reads_alike =
        scanner.backslashes == atomic->scanner.backslashes && scanner.encoding == atomic->scanner.encoding;
    cistern_error *refusal = reads_alike ? NULL : cs_atomic_read(atomic, scanner);
    for (size_t i = 0; i < atomic->text.count && !refusal; i++) {
        const cs_part *part = &atomic->parts[i];
        if (part->counting && part->counted.merges && PQserverVersion(session->conn) < CS_MERGE_RETURNS)
            refusal = cistern_step_error(
                cistern_error_new(CISTERN_INVALID,
                                  "it has an expect, but the rows of a MERGE can be counted only from "
                                  "PostgreSQL 17: use UPDATE, or INSERT ... ON CONFLICT"),
                i);
    }
    return refusal;
}

/* Only the first part may come from the cache. If the server refuses it there, nothing has run and all can be
 * sent again; and no statement before it can have changed what its text means. */
static void send_first(cs_session *session, cs_pg_job *first, cs_time now) {
    cs_pg_job *job = first->whole;
    first->overrides = job->overrides;
    first->repeated = job->repeated;
    first->uncached = job->uncached;
    first->hit = first->generic = false;
    first->evictions = 0;
    cs_submit_reusing(session, first, cs_reuse_find(session, first, now), now);
    job->hit = first->hit;
    job->generic = first->generic;
    job->evictions += first->evictions;
}

void cs_parts_send_one(cs_session *session, cs_part *part, cs_time now) {
    cs_pg_job *job = &part->job;
    cs_submit_null_elements(session, job, true);
    if (part->counting)
        cs_pipeline_send(session, (cs_step){.kind = CS_STEP_START_COUNT, .job = job}, CS_COUNT_START, 0,
                         NULL);
    if (job->number == 1 && (job->traits & CS_SQL_ROWS) && !session->left.possible &&
        !session->pooler.per_transaction)
        send_first(session, job, now);
    else
        cs_submit_text(session, (cs_step){.kind = CS_STEP_RUN, .job = job});
    if (!part->counting)
        return;
    char expect[24];
    snprintf(expect, sizeof expect, "%" PRId64, part->expect);
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_CHECK_COUNT, .job = job}, CS_COUNT_CHECK, 1,
                     (const char *[]){expect});
}

void cs_parts_send(cs_session *session, cs_pg_job *job, cs_time now) {
    cs_atomic *atomic = job->atomic;
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_WRAP, .job = job}, atomic->begin, 0, NULL);
    for (size_t i = 0; i < atomic->text.count; i++)
        cs_parts_send_one(session, &atomic->parts[i], now);
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_UNWRAP, .job = job, .concludes = true}, "commit", 0,
                     NULL);
}

/* Neither could have been sent with the job: a ROLLBACK after a commit warns in the server's log, and a
 * cleaning fails in a transaction that has failed. Nobody waits for them. */
void cs_parts_follow_up(cs_session *session, const cs_pg_job *job) {
    if (session->wrapped && cs_session_in_transaction(session)) {
        cs_pipeline_send_alone(session, "rollback");
        session->unflushed = true;
    }
    session->wrapped = false;
    if (job && job->atomic && !job->on_lease && cs_session_cleaning_is_due(session))
        cs_cleaning_start(session, false, false);
}

/* ---- Replies ---- */

static const cs_part *part_of(const cs_step *step) {
    return &step->job->atomic->parts[step->part - 1];
}

void cs_parts_take_rows(const cs_step *step) {
    const cs_part *part = part_of(step);
    if (part->counting && !step->job->error)
        cs_result_hide_count(step->job->last_part, part->counted.has_rows);
}

/* The part's own tag has the count, unless code of the user's has changed the counter. */
static cistern_error *unexpected_rows(const cs_step *step) {
    int64_t expected = part_of(step)->expect, actual = cistern_result_affected(step->job->last_part);
    if (actual == expected)
        return cistern_error_new(CISTERN_INVALID,
                                 "step %zu: its rows could not be counted, since a rule does another command "
                                 "instead, or its code changes the setting " CS_COUNTER,
                                 step->part);
    cistern_error *error = cistern_error_new(CISTERN_UNEXPECTED_ROWS,
                                             "step %zu affected %" PRId64 " row%s, and expected %" PRId64,
                                             step->part, actual, actual == 1 ? "" : "s", expected);
    return cs_error_set_number(cs_error_set_number(error, "expected", expected), "actual", actual);
}

/* The user's own text has just been parsed, so a fault in the form that counts comes of the counting. */
static bool refuses_counting(const cs_step *step, const char *sqlstate) {
    return step->kind == CS_STEP_PREPARE && part_of(step)->counting &&
           (strncmp(sqlstate, "0A", 2) == 0 || strncmp(sqlstate, "42", 2) == 0 ||
            strncmp(sqlstate, "54", 2) == 0);
}

cistern_error *cs_parts_explain(const cs_step *step, cistern_error *error) {
    const char *sqlstate = cistern_error_name(error);
    cistern_error *own = NULL;
    if (step->kind == CS_STEP_CHECK_COUNT && strcmp(sqlstate, CS_COUNT_DIFFERS) == 0 && !step->job->error)
        own = unexpected_rows(step);
    else if (refuses_counting(step, sqlstate))
        own = cistern_error_new(CISTERN_INVALID,
                                "step %zu: it has an expect, but the server cannot count its rows: %s",
                                step->part, cistern_error_message(error));
    if (own) {
        cs_error_set(own, "hint", cistern_error_detail(error, "hint"));
        cistern_error_free(error);
        error = cs_error_set(own, "outcome", "rolled_back");
    }
    return cs_pg_in_step(error, step->part - 1);
}

/* The server answers in order, so one that ends the session in place of a part's reply never came to the
 * commit. A pooler's farewell, which names no routine, shows nothing. */
void cs_parts_take_farewell(const cs_session *session, const cs_step *step, const PGresult *result) {
    if (!cs_result_is_fatal(result) || !PQresultErrorField(result, PG_DIAG_SOURCE_FUNCTION))
        return;
    cistern_error *error = cs_error_set(cs_error_copy(session->failure), "outcome", "rolled_back");
    cs_pg_job_fail(step->job, cs_pg_in_step(error, step->part - 1));
}
