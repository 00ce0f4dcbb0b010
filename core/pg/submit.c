/* What is sent for a job: its set-up, its statement, and the cleaning that the statement makes necessary. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

enum {
    LONGEST_PIPELINED_SCRIPT = 256
};

/* Local to the transaction, unless $1 says otherwise. */
#define READ_NULL_ELEMENTS "select pg_catalog.set_config('array_nulls', 'on', $1)"

static const char *problem_with(const cs_pg_job *job, cs_sql_summary text) {
    unsigned copy = text.first & CS_SQL_COPY;
    if (job->verb == CISTERN_COPY_IN && copy != CS_SQL_COPY_IN)
        return "copy_in needs a statement of the form COPY ... FROM STDIN";
    if (job->verb == CISTERN_COPY_OUT && copy != CS_SQL_COPY_OUT)
        return "copy_out needs a statement of the form COPY ... TO STDOUT";
    if (copy && job->verb == CISTERN_STREAM)
        return "COPY cannot run as a stream: use copy_in or copy_out";
    if (copy && job->verb != CISTERN_COPY_IN && job->verb != CISTERN_COPY_OUT)
        return copy == CS_SQL_COPY_IN ? "COPY cannot run as a query: use copy_in"
                                      : "COPY cannot run as a query: use copy_out";
    if (job->read_only &&
        ((text.any & CS_SQL_ASKS_TO_WRITE) || (job->atomic && strstr(job->atomic->begin, "read write"))))
        return "a read_only view cannot have a transaction that may write";
    return text.any & CS_SQL_SORTS_BY_PARAMETER ? CS_SORTS_BY_PARAMETER : NULL;
}

/* The pipeline takes a script only where it has the outcome that it would have as one text. One trace is
 * left: the statements before a syntax error run and are rolled back, which can use up a sequence's values.
 * A trace comment is for all of a script's statements, as it is only in one text. */
static bool goes_solo(const cs_session *session, const cs_pg_job *job, cs_sql_summary text) {
    if (job->verb != CISTERN_SCRIPT)
        return cs_pg_streams(job->verb);
    if (session->pooler.per_transaction)
        return false;
    return (text.any & CS_SQL_HAS_PARAMETERS) ||
           (text.count > 1 &&
            (text.count > LONGEST_PIPELINED_SCRIPT || job->traced || !(text.all & CS_SQL_ROWS)));
}

static void send_rows(cs_session *session, cs_step step, const char *name) {
    const cs_pg_job *job = step.job;
    bool sent = true;
    for (size_t row = 0; sent && row < job->rows; row++) {
        size_t at = row * (size_t)job->count;
        const char **values = job->count ? job->values + at : NULL;
        const int *lengths = job->count ? job->lengths + at : NULL;
        const int *formats = job->types ? job->formats + at : NULL;
        sent = name ? PQsendQueryPrepared(session->conn, name, job->count, values, lengths, formats, 0)
                    : PQsendQueryParams(session->conn, job->sql, job->count, job->types, values, lengths,
                                        formats, 0);
    }
    step.repeats = job->rows;
    if (job->rows > 0)
        cs_pipeline_expect(session, step, sent);
}

static void send_prepare(cs_session *session, cs_step step, const char *name) {
    const cs_pg_job *job = step.job;
    int typed = job->types ? job->count : 0;
    if (job->own_sql)
        cs_pipeline_expect(session, (cs_step){.kind = CS_STEP_VERIFY, .job = step.job},
                           PQsendPrepare(session->conn, "", job->own_sql, typed, job->types));
    step.kind = CS_STEP_PREPARE;
    cs_pipeline_expect(session, step, PQsendPrepare(session->conn, name, job->sql, typed, job->types));
}

void cs_submit_text(cs_session *session, cs_step step) {
    const cs_pg_job *job = step.job;
    if (session->failure)
        return;
    /* The unnamed statement is parsed once for all of a batch's rows, and gone by the next. */
    bool prepares = job->rows > 1 || job->verb == CISTERN_DESCRIBE || job->own_sql;
    if (prepares)
        send_prepare(session, step, "");
    if (job->verb == CISTERN_DESCRIBE)
        cs_pipeline_expect(session, step, PQsendDescribePrepared(session->conn, ""));
    else
        send_rows(session, step, prepares ? "" : NULL);
}

bool cs_submit_next_part(const cs_session *session, cs_parts *parts) {
    const char *from = parts->start ? parts->start : parts->scanner.at;
    parts->start = parts->scanner.at + strspn(parts->scanner.at, " \t\r\n");
    if (!cs_sql_next(&parts->scanner, &parts->sql))
        return false;
    cs_token after = cs_peek((cs_scanner){.at = parts->sql.end}), next = cs_peek(parts->scanner);
    parts->end = next.kind == CISTERN_TOKEN_END ? next.start : after.start;
    for (int encoding = PQclientEncoding(session->conn); from < parts->start; parts->position++)
        from += PQmblenBounded(from, encoding);
    return true;
}

void cs_submit_part(cs_session *session, cs_step step, const cs_parts *parts) {
    char *sql = strndup(parts->start, (size_t)(parts->end - parts->start));
    if (!sql)
        cs_session_break(session, cs_error_memory());
    step.position = parts->position;
    cs_pipeline_send(session, step, sql, 0, NULL);
    free(sql);
}

void cs_submit_end(cs_session *session, cs_pg_job *job) {
    if (job->solo && session->step_count == 0)
        cs_solo_begin(session, job);
    else
        cs_pipeline_sync(session, job, true);
    session->unflushed = true;
}

void cs_submit_null_elements(cs_session *session, cs_pg_job *job, bool local) {
    if (job->null_elements)
        cs_pipeline_send(session, (cs_step){.kind = CS_STEP_SET_UP, .job = job}, READ_NULL_ELEMENTS, 1,
                         (const char *[]){local ? "true" : "false"});
}

/* A failed set-up has the server skip the statement, since no sync lies between them. */
void cs_submit_set_up(cs_session *session, cs_pg_job *job, bool cannot_write) {
    cs_step step = {.kind = CS_STEP_SET_UP, .job = job};
    bool is_one_transaction = !job->on_lease && !job->atomic && !job->solo && (job->traits & CS_SQL_ROWS);
    bool stays_read_only = job->read_only && !is_one_transaction;
    bool in_transaction = cs_session_in_transaction(session), begins = session->begin.pending;
    if (!in_transaction)
        cs_reuse_deallocate(session);
    cs_cleaning_check(session, job);
    if ((job->overrides || stays_read_only) && !session->left.in_force &&
        !cs_session_in_failed_transaction(session)) {
        if (job->overrides)
            cs_cleaning_send_settings(session, job);
        if (stays_read_only)
            cs_pipeline_send(session, step, "set default_transaction_read_only = on", 0, NULL);
        /* They must outlast a statement that fails, and leave one that has to come first in its transaction
         * that place. The BEGIN only keeps the COMMIT from warning. */
        bool commits = job->on_lease || stays_read_only || !(job->traits & CS_SQL_ROWS) ||
                       job->overrides->shape_transaction;
        session->left.configured = true;
        /* Inside a transaction a rollback could undo them. */
        session->left.in_force = commits && !in_transaction;
        if (session->left.in_force && (!job->solo || begins)) {
            cs_pipeline_send(session, step, "begin", 0, NULL);
            cs_pipeline_send(session, step, "commit", 0, NULL);
        }
    }
    if (job->read_only && is_one_transaction && !cannot_write)
        cs_pipeline_send(session, step, "select pg_catalog.set_config('transaction_read_only', 'on', true)",
                         0, NULL);
    if (begins)
        cs_begin_send(session, job);
    bool local = in_transaction || begins || !job->solo;
    cs_submit_null_elements(session, job, local);
    session->left.configured |= job->null_elements && !local;
}

/* Looks the statement's names up if that can pay, and gives it a place in the cache if it may have one. */
static cs_prepared *examine(cs_session *session, cs_pg_job *job, cs_verdict *verdict, cs_time now) {
    bool wanted = cs_reuse_wants(session, job), harmless = job->traits & CS_SQL_HARMLESS;
    if (harmless) {
        *verdict = (cs_verdict){.known = true, .expires = CS_NEVER};
        return wanted ? cs_reuse_admit(session, job, verdict, now) : NULL;
    }
    if (!wanted && cs_is_believed(session, job, now)) {
        *verdict = (cs_verdict){.known = true, .expires = job->believed_until};
        return NULL;
    }
    cs_names names;
    if ((!wanted && (job->traits & CS_SQL_WRITES)) || !cs_survey_look_up(session, job, wanted, &names, now))
        return NULL;
    *verdict = names.verdict;
    cs_prepared *statement = wanted && !verdict->unstable ? cs_reuse_admit(session, job, verdict, now) : NULL;
    if (!verdict->known && (statement || names.recur || job->on_lease))
        cs_survey_send(session, job, &names, statement, now);
    return statement;
}

bool cs_submit_reusing(cs_session *session, cs_pg_job *job, cs_prepared *statement, cs_time now) {
    cs_verdict verdict = statement ? statement->verdict : (cs_verdict){0};
    cs_step step = {.kind = CS_STEP_RUN, .job = job, .traits = job->traits};
    job->hit = statement && cs_reuse_fits(statement, job);
    bool prepares = !statement && (statement = examine(session, job, &verdict, now));
    if (session->failure)
        return false;
    if (job->hit || prepares) {
        step.hash = statement->hash;
        step.number = statement->number;
        step.verdict = verdict;
        job->generic = cs_reuse_count_run(statement) && job->count > 0;
    }
    if (prepares) {
        send_prepare(session, step, statement->name);
        cs_pipeline_expect(
            session,
            (cs_step){.kind = CS_STEP_LEARN_TYPES, .job = job, .hash = step.hash, .number = step.number},
            PQsendDescribePrepared(session->conn, statement->name));
    }
    if (job->hit || prepares)
        send_rows(session, step, statement->name);
    else
        cs_submit_text(session, step);
    job->believed_until = verdict.expires;
    return cs_is_plain(&verdict, job->traits);
}

static void send_statements(cs_session *session, cs_pg_job *job, cs_sql_summary text) {
    cs_step step = {.kind = CS_STEP_RUN, .job = job, .traits = job->traits};
    if (job->verb != CISTERN_SCRIPT || text.count < 2) {
        cs_submit_text(session, step);
        return;
    }
    for (cs_parts parts = {.scanner = cs_session_scanner(session, job->sql)};
         cs_submit_next_part(session, &parts);)
        cs_submit_part(session, step, &parts);
}

void cs_submit_note_effects(cs_session *session, cs_pg_job *job, cs_sql_summary text, cs_time now) {
    bool runs = job->verb != CISTERN_DESCRIBE && job->rows > 0;
    bool harmless = !runs || (text.all & CS_SQL_HARMLESS);
    if (job->plain && !harmless && !session->left.unchecked)
        session->left.unchecked = now;
    session->left.possible |= !job->plain && !harmless;
    session->left.seen |= runs ? text.any & CS_SQL_LEAVES_STATE : 0;
    /* A lease that resets its session still has its view's settings. */
    session->left.in_force &= !(text.any & (CS_SQL_RESETS | CS_SQL_DISCARDS));
}

void cs_submit_note_miss(const cs_session *session, cs_pg_job *job) {
    const cs_pg_job *cacheable = job->atomic ? &job->atomic->parts[0].job : job;
    job->missed = !job->hit && cacheable->verb == CISTERN_QUERY && (cacheable->traits & CS_SQL_ROWS) &&
                  session->limits.cache_count > 0 && !job->uncached && !cacheable->traced;
}

static void send_directly(cs_session *session, cs_pg_job *job, cs_prepared *statement, cs_sql_summary text,
                          cs_time now) {
    bool in_transaction = cs_session_in_transaction(session);
    bool is_plain =
        statement ? cs_is_plain(&statement->verdict, job->traits) : cs_is_believed(session, job, now);
    cs_submit_set_up(session, job, is_plain && !(job->traits & CS_SQL_MINDS_TRANSACTION));
    bool single = job->verb == CISTERN_QUERY || job->verb == CISTERN_SCRIPT;
    if (job->atomic)
        cs_parts_send(session, job, now);
    else if (single && (job->traits & CS_SQL_ROWS) && !job->solo && !in_transaction &&
             !session->left.possible)
        job->plain = cs_submit_reusing(session, job, statement, now);
    else if (!job->solo)
        send_statements(session, job, text);
    cs_submit_note_effects(session, job, text, now);
    bool cleans = !job->on_lease && !job->solo && !job->atomic && !(job->traits & CS_SQL_BEGIN);
    cs_submit_end(session, job);
    /* After the sync, since deferred triggers run at the commit. */
    if (cleans && cs_session_cleaning_is_due(session))
        cs_cleaning_start(session, false, false);
}

/* A procedure can commit only if it is alone, and any other commit in a script shows in its tag. Only the
 * first statement can find its transaction failed. */
static unsigned traits_of(cs_sql_summary text) {
    unsigned of_first = CS_SQL_MAY_COMMIT | CS_SQL_COMMIT;
    return text.count < 2 ? text.first : (text.first & of_first) | (text.any & CS_SQL_LEAVES_STATE);
}

cs_sql_summary cs_submit_summarise(const cs_session *session, const cs_pg_job *job,
                                   const cs_prepared *statement) {
    unsigned traits = statement ? statement->traits : job->traits;
    if (statement || job->belief == session->belief)
        return (cs_sql_summary){1, traits, traits, traits};
    return job->atomic ? job->atomic->text : cs_sql_summarise(cs_session_scanner(session, job->sql));
}

static bool refuse(cs_pg_job *job, cistern_error *error) {
    cs_pg_job_fail(job, cs_error_set(error, "outcome", "not_sent"));
    return false;
}

bool cs_submit(cs_session *session, cs_pg_job *job, cs_time now) {
    if (!cs_pipeline_enter(session))
        return refuse(job, cs_error_memory());
    if (job->raw) {
        job->solo = true;
        cs_submit_end(session, job);
        return true;
    }
    cs_cleaning_catch_up(session, now);
    cs_prepared *statement = cs_reuse_find(session, job, now);
    cistern_error *refusal = job->atomic ? cs_parts_refusal(session, job) : NULL;
    if (refusal)
        return refuse(job, refusal);
    cs_sql_summary text = cs_submit_summarise(session, job, statement);
    const char *problem = problem_with(job, text);
    if (problem)
        return refuse(job, cistern_error_new(CISTERN_INVALID, "%s", problem));
    refusal = session->pooler.per_transaction ? cs_pooler_refusal(session, job, text) : NULL;
    if (refusal)
        return refuse(job, refusal);

    job->traits = traits_of(text);
    job->may_commit = job->verb != CISTERN_DESCRIBE && (text.any & CS_SQL_COMMIT);
    job->may_roll_back = job->verb != CISTERN_DESCRIBE && (text.any & CS_SQL_ROLLBACK);
    job->solo = goes_solo(session, job, text);
    job->hit = job->generic = job->plain = job->grouped = false;
    session->changed_schema |=
        job->verb != CISTERN_DESCRIBE && (text.any & CS_SQL_CHANGES_SCHEMA) && !(text.all & CS_SQL_HOLDS);
    if (session->pooler.per_transaction)
        cs_pooler_send(session, job, text);
    else
        send_directly(session, job, statement, text, now);
    cs_submit_note_miss(session, job);
    return true;
}
