/* Behind a pooler such as PgBouncer in transaction mode.
 *
 * There the server's session is ours only until it is next ready outside a transaction, and is then another
 * client's. So each transaction is a whole loan: it starts with init_sql and the view's settings, and its
 * commit is followed by a cleaning under the same sync. A statement outside any gets one of cistern's own,
 * which also keeps the session ours after a failure, until it has been cleaned. Nothing is prepared, and one
 * sync at most is in flight, since PgBouncer 1.18 can lose count of more.
 */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

#define HERE "behind PgBouncer in transaction mode"

bool cs_session_is_pooled(const cs_session *session) {
    return session->pooler.per_transaction;
}

void cs_pooler_note_backend(cs_session *session, const char *pid) {
    if (session->pooler.backend_pid && pid && strtol(pid, NULL, 10) != session->pooler.backend_pid)
        session->target->pooling = CS_POOLING_TRANSACTION;
}

bool cs_pooler_has_changed(const cs_session *session) {
    return session->pooler.backend_pid && !session->pooler.per_transaction &&
           session->target->pooling == CS_POOLING_TRANSACTION;
}

static const char *what_lasts(unsigned traits) {
    return traits & CS_SQL_SETS ? "a setting for the session cannot hold " HERE
                                  ": use SET LOCAL in a transaction, or a view's settings"
           : traits & CS_SQL_PREPARES
               ? "PREPARE and DEALLOCATE cannot hold " HERE ": send the statement itself"
               : "LISTEN, a session's advisory lock, a temporary object or a cursor WITH HOLD cannot "
                 "hold " HERE ": keep to one transaction, or connect to the server itself";
}

/* Whether a script asks for state outside its own transactions. */
static unsigned lasting_outside(const cs_session *session, const cs_pg_job *job) {
    bool open = cs_session_in_transaction(session);
    cs_scanner scanner = cs_session_scanner(session, job->sql);
    for (cs_sql sql; cs_sql_next(&scanner, &sql);) {
        if (!open && (sql.traits & CS_SQL_LASTS))
            return sql.traits;
        open = (sql.traits & CS_SQL_BEGIN) || (open && !(sql.traits & CS_SQL_ENDS));
    }
    return 0;
}

cistern_error *cs_pooler_refusal(const cs_session *session, const cs_pg_job *job, cs_sql_summary text) {
    if (session->pooler.dropped)
        return cistern_error_new(CISTERN_INVALID,
                                 "what this connection's last transaction left is gone, since %s",
                                 what_lasts(session->pooler.lasting));
    if (job->overrides && job->overrides->shape_transaction)
        return cistern_error_new(CISTERN_INVALID, "a default_transaction setting cannot hold " HERE
                                                  ": give the transaction its own options");
    if (job->verb == CISTERN_SCRIPT && (text.any & CS_SQL_COPY))
        return cistern_error_new(CISTERN_INVALID, "COPY cannot run in a script: use copy_in or copy_out");
    /* A script on the pool has its state for its own length, as it would anywhere. */
    bool matters =
        (text.any & CS_SQL_LASTS) && job->verb != CISTERN_DESCRIBE && (job->on_lease || text.count == 1);
    unsigned lasting = matters ? lasting_outside(session, job) : 0;
    lasting |= text.any & CS_SQL_PREPARES;
    return lasting ? cistern_error_new(CISTERN_INVALID, "%s", what_lasts(lasting)) : NULL;
}

cistern_error *cs_pooler_explain(const cs_session *session, cistern_error *error) {
    const char *code = cistern_error_name(error), *key, *value;
    if (!session->pooler.wrapped || (strcmp(code, "25001") != 0 && strcmp(code, "2D000") != 0))
        return error;
    cistern_error *explained =
        cistern_error_new(CISTERN_SERVER, "%s: " HERE ", init_sql, a view's settings and a script need one",
                          cistern_error_message(error));
    for (size_t i = 0; cs_error_detail_at(error, i, &key, &value); i++)
        cs_error_set(explained, key, value);
    cistern_error_free(error);
    return explained;
}

static bool has_set_up(const cs_session *session, const cs_pg_job *job) {
    return session->baseline.init || job->overrides;
}

static bool cleans(const cs_session *session, const cs_pg_job *job) {
    return session->limits.cleaning != CS_CLEAN_NEVER || !job || has_set_up(session, job);
}

static void send_own(cs_session *session, cs_pg_job *job, cs_step_kind kind, bool settles) {
    cs_pipeline_send(session, (cs_step){.kind = kind, .job = job, .settles = settles},
                     kind == CS_STEP_WRAP ? "begin" : "commit", 0, NULL);
}

static void send_set_up(cs_session *session, cs_pg_job *job) {
    cs_cleaning_send_script(session, (cs_step){.kind = CS_STEP_SET_UP, .job = job}, session->baseline.init);
    if (job->overrides)
        cs_cleaning_send_settings(session, job);
    session->pooler.set_up_due = false;
}

/* Where a job's statements stand, if they all succeed. */
typedef struct {
    cs_pg_job *job;
    bool open, wrapped;
    unsigned committed; /* CS_SQL_MAY_COMMIT once an earlier statement has */
} course;

static void before_statement(cs_session *session, course *course, unsigned traits) {
    if (!course->open && !(traits & (CS_SQL_BEGIN | CS_SQL_ENDS))) {
        send_own(session, course->job, CS_STEP_WRAP, false);
        course->open = course->wrapped = session->pooler.set_up_due = true;
    }
    /* The set-up has queries, after which a transaction's isolation can no longer be chosen. */
    if (course->open && session->pooler.set_up_due &&
        !(traits & (CS_SQL_BEGIN | CS_SQL_ENDS | CS_SQL_SETS_MODE)))
        send_set_up(session, course->job);
    cs_submit_null_elements(session, course->job, true);
}

static void after_statement(cs_session *session, course *course, unsigned traits) {
    bool was_open = course->open;
    session->pooler.lasting |= course->job->on_lease ? traits & CS_SQL_LASTS : 0;
    if (!(traits & (CS_SQL_BEGIN | CS_SQL_ENDS)))
        return;
    course->open = traits & CS_SQL_BEGIN;
    course->wrapped = false;
    course->committed |= traits & CS_SQL_COMMIT ? CS_SQL_MAY_COMMIT : 0;
    session->pooler.set_up_due |= !was_open || (traits & CS_SQL_ENDS);
    if (!was_open || course->open)
        return;
    if (traits & CS_SQL_ROLLBACK)
        session->pooler.lasting = 0;
    if (cleans(session, course->job))
        cs_cleaning_send(session);
}

static void send_script(cs_session *session, course *course, size_t count) {
    for (cs_parts parts = {.scanner = cs_session_scanner(session, course->job->sql)};
         cs_submit_next_part(session, &parts);) {
        unsigned traits = parts.sql.traits;
        before_statement(session, course, traits);
        cs_submit_part(session,
                       (cs_step){.kind = CS_STEP_RUN,
                                 .job = course->job,
                                 .traits = traits | course->committed,
                                 .settles = --count == 0 && (traits & CS_SQL_ENDS)},
                       &parts);
        after_statement(session, course, traits);
    }
}

/* A plain read is no exception here: what a wrong verdict left behind, no later cleaning could find. */
static bool may_go_bare(const cs_session *session, const cs_pg_job *job) {
    return !job->solo && !job->null_elements && !has_set_up(session, job) && !(job->traits & CS_SQL_BEGIN) &&
           (job->verb == CISTERN_DESCRIBE || (job->traits & CS_SQL_HARMLESS) || !cleans(session, job));
}

void cs_pooler_send(cs_session *session, cs_pg_job *job, cs_sql_summary text) {
    course course = {.job = job, .open = cs_session_in_transaction(session)};
    unsigned traits = job->verb == CISTERN_DESCRIBE ? 0 : job->traits;
    cs_step step = {.kind = CS_STEP_RUN, .job = job, .traits = traits, .settles = traits & CS_SQL_ENDS};
    session->pooler.skipped = false;
    if (job->verb == CISTERN_SCRIPT && text.count > 1) {
        send_script(session, &course, text.count);
    } else if (!course.open && (text.count == 0 || may_go_bare(session, job))) {
        cs_submit_text(session, step);
    } else if (!course.open && (traits & CS_SQL_ALONE) && !job->solo && !has_set_up(session, job)) {
        /* A BEGIN after it takes over its implicit transaction, so that it can be committed before the sync.
         */
        cs_submit_null_elements(session, job, true);
        cs_submit_text(session, step);
        send_own(session, job, CS_STEP_WRAP, false);
        course.wrapped = true;
    } else {
        before_statement(session, &course, traits);
        if (!job->solo)
            cs_submit_text(session, step);
        after_statement(session, &course, traits);
    }
    if (course.wrapped && !job->solo) {
        send_own(session, job, CS_STEP_UNWRAP, true);
        if (cleans(session, job))
            cs_cleaning_send(session);
    }
    if (job->solo && session->step_count == 0)
        cs_solo_begin(session, job);
    else
        cs_pipeline_sync(session, job, true);
}

bool cs_pooler_follow_up(cs_session *session, cs_pg_job *job) {
    if (!session->pooler.per_transaction || (job && job->raw))
        return false;
    bool open = cs_session_in_transaction(session), wrapped = open && session->pooler.wrapped;
    bool owed = wrapped || (!open && session->pooler.skipped);
    session->pooler.wrapped = session->pooler.skipped = false;
    if (!open && owed)
        session->pooler.lasting = 0;
    session->pooler.dropped = !open && session->pooler.lasting;
    if (owed)
        cs_pooler_end_loan(session, job, wrapped);
    return owed;
}

void cs_pooler_end_loan(cs_session *session, cs_pg_job *job, bool open) {
    PQenterPipelineMode(session->conn);
    if (open && job && !job->error)
        send_own(session, job, CS_STEP_UNWRAP, true);
    else if (open)
        cs_pipeline_send(session, (cs_step){.kind = CS_STEP_TIDY}, "rollback", 0, NULL);
    if (cleans(session, job))
        cs_cleaning_send(session);
    cs_pipeline_sync(session, job, true);
    session->unflushed = true;
}
