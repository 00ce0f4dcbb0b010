/* Plain reads that travel together, under one sync.
 *
 * They share a transaction, so none may write, lock rows or ask about that transaction. Each was called
 * before any was sent, so even a shared snapshot shows all that its caller could know of. After an error the
 * server skips the rest, and those are sent again one by one.
 */
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

#define UNFIT                                                                                                \
    (CS_SQL_WRITES | CS_SQL_LEAVES_STATE | CS_SQL_CHANGES_SCHEMA | CS_SQL_MOMENTARY |                        \
     CS_SQL_MINDS_TRANSACTION | CS_SQL_SORTS_BY_PARAMETER)

/* A serializable transaction's reads are judged together, and can fail another's commit. */
static bool takes_groups(const cs_session *session) {
    return !session->failure && !session->left.possible && !session->serializable &&
           session->solo.state == CS_SOLO_NONE && cs_session_can_be_shared(session) &&
           !cs_session_in_transaction(session);
}

static bool has_fit_values(const cs_pg_job *job) {
    for (int i = 0; i < job->count; i++) {
        if (job->values[i] && !job->formats[i] && cs_may_be_the_time(job->values[i], (size_t)job->lengths[i]))
            return false;
    }
    return !job->null_elements && !(job->overrides && job->overrides->shape_transaction);
}

static cs_verdict verdict_on(cs_session *session, const cs_pg_job *job, const cs_prepared *statement,
                             cs_time now) {
    if (statement)
        return statement->verdict;
    if (job->traits & CS_SQL_HARMLESS)
        return (cs_verdict){.known = true, .expires = CS_NEVER};
    cs_names names;
    bool found = cs_survey_look_up(session, job, cs_reuse_wants(session, job), &names, now);
    return found ? names.verdict : (cs_verdict){0};
}

bool cs_session_may_group(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_time now) {
    session->limits = *limits;
    if (!takes_groups(session))
        return false;
    if (session->cache_generation == limits->cache_generation && cs_is_believed(session, job, now))
        return true;
    const cs_prepared *statement = cs_reuse_find(session, job, now);
    cs_sql_summary text = cs_submit_summarise(session, job, statement);
    unsigned unfit = UNFIT | (job->verb == CISTERN_SCRIPT ? CS_SQL_HAS_PARAMETERS : 0);
    if (text.count != 1 || !(text.first & CS_SQL_ROWS) || (text.first & unfit) || !has_fit_values(job))
        return false;
    job->traits = text.first;
    cs_verdict verdict = verdict_on(session, job, statement, now);
    if (!cs_is_plain(&verdict, job->traits))
        return false;
    job->belief = session->belief;
    job->believed_until = verdict.expires;
    return true;
}

void cs_session_submit_group(cs_session *session, cs_pg_job *first, cs_time now) {
    if (!cs_pipeline_enter(session))
        cs_session_break(session, cs_error_memory());
    cs_cleaning_catch_up(session, now);
    cs_submit_set_up(session, first, true);
    for (cs_pg_job *job = first; job; job = job->companion) {
        job->grouped = job->plain = true;
        cs_submit_reusing(session, job, cs_reuse_find(session, job, now), now);
        cs_submit_note_effects(session, job, cs_submit_summarise(session, job, NULL), now);
        cs_submit_note_miss(session, job);
    }
    cs_submit_end(session, first);
    if (cs_session_cleaning_is_due(session))
        cs_cleaning_start(session, false, false);
    cs_session_push(session);
}

/* A deadlock, or a lack of room for locks, may come of what the others hold. */
void cs_group_take_failure(const cs_step *step, const PGresult *result) {
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    if (step->kind == CS_STEP_SYNC) {
        for (cs_pg_job *job = step->job; job; job = job->companion)
            job->again = true;
    } else if (!step->job->error) {
        step->job->again |= !state || strncmp(state, "40", 2) == 0 || strncmp(state, "53", 2) == 0;
    }
}

void cs_group_leave(cs_step *step, cs_pg_job *job) {
    cs_pg_job **place = &step->job;
    while (*place && *place != job)
        place = &(*place)->companion;
    if (*place) {
        *place = job->companion;
        job->companion = NULL;
    }
}
