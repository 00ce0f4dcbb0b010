/* Behind a pooler such as PgBouncer in transaction mode.
 *
 * There the server's session is ours only until it is next ready outside a transaction, and is then another
 * client's. So each transaction is a whole loan: it starts with init_sql and the view's settings, and its
 * commit is followed by a cleaning under the same sync. A statement outside any gets one of cistern's own,
 * which also keeps the session ours after a failure, until it has been cleaned. Nothing is prepared, and one
 * job at most is in flight, since PgBouncer 1.18 can lose count of syncs that reach it apart.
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

static bool has_set_up(const cs_session *session, const cs_pg_job *job) {
    return session->baseline.init || job->overrides || job->read_only;
}

/* Those of the transaction that the next statement will be in. */
static unsigned traits_so_far(const cs_session *session) {
    return session->begin.pending               ? session->begin.traits
           : cs_session_in_transaction(session) ? session->pooler.traits
                                                : 0;
}

/* What of a job's statements cannot hold, or NULL. A script on the pool has its state for its own length, as
 * it would anywhere. */
static const char *find_problem(const cs_session *session, const cs_pg_job *job, cs_sql_summary text) {
    bool open = cs_session_in_transaction(session) || session->begin.pending;
    bool must_last = job->on_lease || text.count == 1;
    unsigned before = traits_so_far(session);
    cs_scanner scanner = cs_session_scanner(session, job->sql);
    for (cs_sql sql; cs_sql_next(&scanner, &sql);) {
        if ((sql.traits & CS_SQL_PREPARES) || (must_last && !open && (sql.traits & CS_SQL_LASTS)))
            return what_lasts(sql.traits);
        if ((sql.traits & CS_SQL_LOCKS) && (before & (CS_SQL_ISOLATES | CS_SQL_ROWS)) == CS_SQL_ISOLATES &&
            (job->overrides || session->baseline.unproven))
            return "LOCK cannot come before this transaction's snapshot " HERE
                   ", since init_sql or a view's settings take that first: use read committed";
        open = (sql.traits & CS_SQL_BEGIN) || (open && !(sql.traits & CS_SQL_ENDS));
        before = open ? before | sql.traits : 0;
    }
    return NULL;
}

cistern_error *cs_pooler_refusal(const cs_session *session, const cs_pg_job *job, cs_sql_summary text) {
    if (session->pooler.dropped)
        return cistern_error_new(CISTERN_INVALID,
                                 "what this connection's last transaction left is gone, since %s",
                                 what_lasts(session->pooler.traits));
    if (job->overrides && job->overrides->shape_transaction)
        return cistern_error_new(CISTERN_INVALID, "a default_transaction setting cannot hold " HERE
                                                  ": give the transaction its own options");
    if (job->verb == CISTERN_SCRIPT && (text.any & CS_SQL_COPY))
        return cistern_error_new(CISTERN_INVALID, "COPY cannot run in a script: use copy_in or copy_out");
    bool doubtful = (text.any & (CS_SQL_LASTS | CS_SQL_LOCKS)) && job->verb != CISTERN_DESCRIBE;
    const char *problem = doubtful ? find_problem(session, job, text) : NULL;
    return problem ? cistern_error_new(CISTERN_INVALID, "%s", problem) : NULL;
}

cistern_error *cs_pooler_explain(const cs_session *session, cistern_error *error) {
    const char *code = cistern_error_name(error);
    if (!session->pooler.per_transaction || (strcmp(code, "25001") != 0 && strcmp(code, "2D000") != 0))
        return error;
    return cs_error_reword(
        error,
        "%s: " HERE
        ", a script, init_sql and a view's settings run in a transaction, and the last two come first in it",
        cistern_error_message(error));
}

static bool cleans(const cs_session *session, const cs_pg_job *job) {
    return session->limits.cleaning != CS_CLEAN_NEVER || !job || has_set_up(session, job);
}

static void send_own(cs_session *session, cs_pg_job *job, cs_step_kind kind, bool concludes) {
    cs_pipeline_send(session, (cs_step){.kind = kind, .job = job, .concludes = concludes},
                     kind == CS_STEP_WRAP ? "begin" : "commit", 0, NULL);
}

/* Where a job's statements stand, if they all succeed. */
typedef struct {
    cs_pg_job *job;
    bool open, wrapped;
    bool failed;        /* the transaction was, and no statement has been sent yet */
    unsigned committed; /* CS_SQL_MAY_COMMIT once an earlier statement has */
} course;

/* What the session had when it was first met came from connect_query, or else was left there by some other
 * client, and must not be spread. A check that fails leaves no transaction open. */
static void send_checks(cs_session *session, cs_pg_job *job) {
    cs_step step = {.kind = CS_STEP_CHECK, .job = job, .check = session->baseline.checks};
    if (!step.check)
        return;
    step.restore = session->baseline.restore + session->baseline.checked_from;
    for (; *step.check; step.check += strlen(step.check) + 1, step.restore += strlen(step.restore) + 1)
        cs_pipeline_send(session, step, step.check, 0, NULL);
    send_own(session, job, CS_STEP_WRAP, false);
    send_own(session, job, CS_STEP_UNWRAP, false);
}

/* A commit that fails gives the session back at once, and uncleaned. */
static void send_constraints(cs_session *session, cs_pg_job *job, unsigned traits) {
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_CONSTRAINTS, .job = job, .traits = traits},
                     "set constraints all immediate", 0, NULL);
}

static void before_statement(cs_session *session, course *course, unsigned traits) {
    cs_pg_job *job = course->job;
    if (!course->open && !(traits & (CS_SQL_BEGIN | CS_SQL_ENDS))) {
        send_own(session, job, CS_STEP_WRAP, false);
        course->open = course->wrapped = session->pooler.set_up_due = true;
    }
    bool live = course->open && !course->failed;
    if (live && (traits & CS_SQL_COMMIT))
        send_constraints(session, job, course->committed);
    /* The set-up has queries, after which a transaction's isolation can no longer be chosen. */
    if (live && session->pooler.set_up_due && !(traits & (CS_SQL_BEGIN | CS_SQL_ENDS | CS_SQL_SETS_MODE))) {
        cs_cleaning_send_script(session,
                                (cs_step){.kind = CS_STEP_SET_UP, .job = job, .traits = course->committed},
                                session->baseline.init);
        if (job->overrides)
            cs_cleaning_send_settings(session, job);
        if (job->read_only)
            cs_pipeline_send(session,
                             (cs_step){.kind = CS_STEP_SET_UP, .job = job, .traits = course->committed},
                             "set transaction read only", 0, NULL);
        session->pooler.set_up_due = false;
    }
    cs_submit_null_elements(session, job, true);
}

static void after_statement(cs_session *session, course *course, unsigned traits) {
    bool was_open = course->open;
    course->failed = false;
    session->pooler.traits |= course->job->on_lease ? traits : traits & ~(unsigned)CS_SQL_LASTS;
    session->pooler.set_up_due |= (traits & CS_SQL_RESETS) != 0;
    if (!(traits & (CS_SQL_BEGIN | CS_SQL_ENDS)))
        return;
    course->open = traits & CS_SQL_BEGIN;
    course->wrapped = false;
    course->committed |= traits & CS_SQL_COMMIT ? CS_SQL_MAY_COMMIT : 0;
    session->pooler.set_up_due |= !was_open || (traits & CS_SQL_ENDS);
    if (!was_open || course->open)
        return;
    if (traits & CS_SQL_ROLLBACK)
        session->pooler.traits = 0;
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
                                 .concludes = --count == 0 && (traits & CS_SQL_ENDS)},
                       &parts);
        after_statement(session, course, traits);
    }
}

/* A plain read is no exception here: what a wrong verdict left behind, no later cleaning could find. */
static bool may_go_bare(const cs_session *session, const cs_pg_job *job) {
    return !job->solo && !job->null_elements && !has_set_up(session, job) && !(job->traits & CS_SQL_BEGIN) &&
           (job->verb == CISTERN_DESCRIBE || (job->traits & CS_SQL_HARMLESS) || !cleans(session, job));
}

static void send_end(cs_session *session, cs_pg_job *job) {
    send_constraints(session, job, job->traits);
    send_own(session, job, CS_STEP_UNWRAP, true);
}

/* Some failures end their transaction whatever is done: a procedure's, and a serializable commit's. A BEGIN
 * that reaches the pooler together with the sync keeps the session ours until the follow-up has cleaned it.
 */
static void send_hold(cs_session *session, cs_pg_job *job) {
    cs_pipeline_sync(session, NULL, false);
    send_own(session, job, CS_STEP_WRAP, false);
}

static void send_atomic(cs_session *session, course *course) {
    cs_pg_job *job = course->job;
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_WRAP, .job = job}, job->atomic->begin, 0, NULL);
    course->open = course->wrapped = session->pooler.set_up_due = true;
    for (size_t i = 0; i < job->atomic->text.count; i++) {
        cs_part *part = &job->atomic->parts[i];
        before_statement(session, course, part->job.traits);
        cs_parts_send_one(session, part, 0);
        after_statement(session, course, part->job.traits);
    }
}

void cs_pooler_send(cs_session *session, cs_pg_job *job, cs_sql_summary text) {
    bool begins = session->begin.pending;
    course course = {.job = job,
                     .open = cs_session_in_transaction(session) || begins,
                     .failed = cs_session_in_failed_transaction(session)};
    unsigned traits = job->verb == CISTERN_DESCRIBE ? 0 : job->traits;
    cs_step step = {.kind = CS_STEP_RUN, .job = job, .traits = traits, .concludes = traits & CS_SQL_ENDS};
    bool script = job->verb == CISTERN_SCRIPT && text.count > 1;
    bool bare = !script && !job->atomic && !course.open && (text.count == 0 || may_go_bare(session, job));
    bool alone = !bare && !course.open && (traits & CS_SQL_ALONE) && !job->solo && !has_set_up(session, job);
    session->pooler.skipped = false;
    session->pooler.traits = traits_so_far(session);
    bool holds = alone ? traits & CS_SQL_MAY_COMMIT
                       : !script && (traits & (CS_SQL_COMMIT | CS_SQL_BEGIN)) == CS_SQL_COMMIT &&
                             (session->pooler.traits & CS_SQL_ISOLATES);
    holds |= job->atomic && (job->atomic->isolates || (text.any & CS_SQL_ISOLATES));
    if (holds)
        cs_session_cork(session, true);
    if (begins || (!bare && !course.open))
        send_checks(session, job);
    if (begins) {
        cs_begin_send(session, job);
        session->pooler.set_up_due = true;
    }
    if (job->atomic) {
        send_atomic(session, &course);
    } else if (script) {
        send_script(session, &course, text.count);
    } else if (bare) {
        cs_submit_text(session, step);
    } else if (alone) {
        /* A BEGIN after it takes over its implicit transaction, which can then be committed before the sync.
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
        send_end(session, job);
        if (cleans(session, job))
            cs_cleaning_send(session);
    }
    if (holds)
        send_hold(session, job);
    cs_submit_end(session, job);
    if (holds)
        cs_session_cork(session, false);
}

bool cs_pooler_follow_up(cs_session *session, cs_pg_job *job) {
    if (!session->pooler.per_transaction || (job && job->raw))
        return false;
    bool open = cs_session_in_transaction(session), wrapped = open && session->wrapped;
    bool owed = wrapped || (!open && session->pooler.skipped);
    session->wrapped = session->pooler.skipped = false;
    if (job && job->error && (owed || !open))
        session->pooler.traits = 0;
    session->pooler.dropped = (!open || wrapped) && (session->pooler.traits & CS_SQL_LASTS);
    if (owed)
        cs_pooler_end_loan(session, job, wrapped);
    return owed;
}

void cs_pooler_end_loan(cs_session *session, cs_pg_job *job, bool open) {
    PQenterPipelineMode(session->conn);
    if (open && job && !job->error)
        send_end(session, job);
    else if (open)
        cs_pipeline_send(session, (cs_step){.kind = CS_STEP_TIDY}, "rollback", 0, NULL);
    if (cleans(session, job))
        cs_cleaning_send(session);
    cs_pipeline_sync(session, job, true);
    session->unflushed = true;
}
