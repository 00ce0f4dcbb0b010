/* Bringing a session back to how it was after init_sql, whatever a borrower's code did in it.
 *
 * Nothing can list a session's custom settings, so state is cleared, not looked for. The next borrower's
 * statement may be queued behind a cleaning, and must not run if that fails. So a cleaning ends by preparing
 * an empty statement, its seal, and the next job starts by describing that. A job that finds no seal is
 * skipped by the server, and sent again after a DISCARD ALL.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/error.h"
#include "pg/internal.h"

/* A borrower may have seeded random(), too. */
#define UNLOCK "select pg_catalog.pg_advisory_unlock_all(), pg_catalog.setseed($1::int8 / 2 ^ 63)"

/* Only DEALLOCATE ALL drops statements that have no known name, so any that a function left are an error. */
#define COUNT_PREPARED                                                                                       \
    "select pg_catalog.pg_backend_pid(), (case when pg_catalog.count(*) <> $1 then "                         \
    "'cistern will discard the statements that a function prepared: ' || pg_catalog.count(*) end)::int "     \
    "from pg_catalog.pg_prepared_statement() where from_sql"

void cs_cleaning_send_script(cs_session *session, cs_step step, const char *script) {
    for (; script && *script; script += strlen(script) + 1)
        cs_pipeline_send(session, step, script, 0, NULL);
}

void cs_cleaning_send_settings(cs_session *session, cs_pg_job *job) {
    char sql[CISTERN_MAX_SETTINGS * sizeof ", pg_catalog.set_config($100, $100, false)"], *at = sql;
    for (int i = 0; i < job->overrides->count; i++)
        at += sprintf(at, "%s pg_catalog.set_config($%d, $%d, %s)", i ? "," : "select", 2 * i + 1, 2 * i + 2,
                      session->pooler.per_transaction ? "true" : "false");
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_SET_UP, .job = job}, sql, 2 * job->overrides->count,
                     job->overrides->texts);
}

/* DISCARD ALL, less what would drop the cache. The settings go first, since they may hold a timeout, and then
 * the user, who may lack the right to call the rest. */
static void send_statements(cs_session *session, cs_step step) {
    static const char *const statements[] = {
        [CS_OWN_BEGIN] = "begin isolation level read committed",
        [CS_OWN_RESET] = "reset all",
        [CS_OWN_USER] = "set session authorization default",
        [CS_OWN_UNLOCK] = UNLOCK,
        [CS_OWN_CLOSE] = "close all",
        [CS_OWN_UNLISTEN] = "unlisten *",
        [CS_OWN_TEMP] = "discard temp",
        [CS_OWN_SEQUENCES] = "discard sequences",
    };
    int64_t bits = cs_now();
    (void)!getrandom(&bits, sizeof bits, GRND_NONBLOCK);
    char seed[24];
    snprintf(seed, sizeof seed, "%" PRId64, bits);
    for (step.own = CS_OWN_BEGIN; step.own <= CS_OWN_SEQUENCES; step.own++)
        cs_pipeline_send_own(session, step, statements[step.own], step.own == CS_OWN_UNLOCK,
                             (const char *[]){seed});
    step.own = CS_OWN_NONE;
    cs_cleaning_send_script(session, step, session->baseline.restore);
}

static void send_commit(cs_session *session, cs_step step) {
    step.own = CS_OWN_COMMIT;
    cs_pipeline_send_own(session, step, "commit", 0, NULL);
}

static void send_count(cs_session *session, cs_step step) {
    step.own = CS_OWN_COUNT_PREPARED;
    cs_pipeline_send_own(session, step, COUNT_PREPARED, 1,
                         (const char *[]){session->baseline.prepared_count});
}

/* A failure leaves the transaction open and ends the connection, at which the pooler closes the server's. */
void cs_cleaning_send(cs_session *session) {
    cs_step step = {.kind = CS_STEP_CLEAN, .last_resort = true};
    send_statements(session, step);
    send_count(session, step);
    send_commit(session, step);
}

static void send_seal(cs_session *session, cs_step step) {
    char sql[sizeof "deallocate " + CS_STATEMENT_NAME_SIZE];
    snprintf(sql, sizeof sql, "deallocate %s", session->seal.name);
    if (*session->seal.name)
        cs_pipeline_send(session, step, sql, 0, NULL);
    step.kind = CS_STEP_SEAL;
    step.number = session->seal.awaited = cs_cache_name(&session->cache, session->seal.name);
    cs_pipeline_expect(session, step,
                       session->failure || PQsendPrepare(session->conn, session->seal.name, "", 0, NULL));
}

void cs_cleaning_check(cs_session *session, cs_pg_job *job) {
    if (session->seal.awaited && !session->failure)
        cs_pipeline_expect(session, (cs_step){.kind = CS_STEP_CHECK, .job = job},
                           PQsendDescribePrepared(session->conn, session->seal.name));
}

void cs_cleaning_start(cs_session *session, bool roll_back, bool discard) {
    PQenterPipelineMode(session->conn);
    if (roll_back)
        cs_pipeline_send_alone(session, "rollback");
    discard = discard || session->baseline.needs_discard ||
              (session->left.seen & (CS_SQL_PREPARES | CS_SQL_DISCARDS));
    if (discard) {
        cs_pipeline_forget_statements(session);
        cs_pipeline_send_alone(session, "discard all");
        *session->seal.name = '\0';
    }
    cs_step step = {.kind = CS_STEP_CLEAN, .last_resort = discard};
    send_statements(session, step);
    cs_cleaning_send_script(session, step, discard ? session->baseline.whole_init : session->baseline.init);
    send_commit(session, step);
    send_count(session, step);
    send_seal(session, step);
    session->resets += session->left.seen || discard;
    session->baseline.undoing = session->left.seen || session->left.configured;
    memset(&session->left, 0, sizeof session->left);
    cs_pipeline_expect(session, (cs_step){.kind = CS_STEP_SYNC, .concludes = true},
                       session->failure || PQsendPipelineSync(session->conn));
    session->unflushed = true;
}

/* An init_sql that cannot run twice costs the connection, so the first time nobody may be queued behind it.
 */
static bool cleans_itself(const cs_session *session) {
    return session->limits.cleaning != CS_CLEAN_BY_HELPER && !session->baseline.unproven;
}

bool cs_session_cleaning_is_due(const cs_session *session) {
    return cleans_itself(session) && cs_session_is_dirty(session);
}

bool cs_session_can_be_shared(const cs_session *session) {
    return cleans_itself(session) && !session->pooler.per_transaction;
}

/* A migration may have put code behind a read that was still believed plain. */
void cs_cleaning_catch_up(cs_session *session, cs_time now) {
    if (session->left.unchecked && now - session->left.unchecked > CS_TRUST && !session->left.possible &&
        session->limits.cleaning == CS_CLEAN_AS_NEEDED && cleans_itself(session) &&
        !cs_session_in_transaction(session))
        cs_cleaning_start(session, false, false);
}

/* The jobs in the pipeline will find no seal. */
static void give_up(cs_session *session, const PGresult *result) {
    cistern_error *error = cs_result_error(result, CISTERN_CONNECTION_LOST,
                                           "the connection was closed, since it could not be cleaned: ");
    for (size_t i = 0; i < session->step_count; i++) {
        const cs_step *step = cs_pipeline_step(session, i);
        if (step->kind == CS_STEP_CHECK && step->job)
            cs_pg_job_fail(step->job, cs_error_set(cs_error_copy(error), "outcome", "not_sent"));
    }
    cs_session_break(session, error);
}

void cs_cleaning_take(cs_session *session, const cs_step *step, const PGresult *result) {
    ExecStatusType status = PQresultStatus(result);
    if (status == PGRES_TUPLES_OK && step->own == CS_OWN_COUNT_PREPARED)
        cs_pooler_note_backend(session, PQgetvalue(result, 0, 0));
    if (status == PGRES_COMMAND_OK && step->kind == CS_STEP_SEAL && step->number == session->seal.awaited)
        session->seal.awaited = 0;
    session->pooler.skipped |= status == PGRES_PIPELINE_ABORTED;
    if (status != PGRES_FATAL_ERROR)
        return;
    if (step->last_resort) {
        give_up(session, result);
        return;
    }
    for (size_t i = 0; i < session->step_count; i++)
        cs_pipeline_step(session, i)->doomed = true;
    cs_cleaning_start(session, true, true);
}

bool cs_session_may_have_state(const cs_session *session) {
    return session->left.possible || session->pooler.dropped;
}

bool cs_session_shows_state(const cs_session *session) {
    return session->left.seen || session->pooler.dropped;
}

bool cs_session_is_dirty(const cs_session *session) {
    return session->left.configured || (session->left.possible && session->limits.cleaning != CS_CLEAN_NEVER);
}

void cs_session_clean(cs_session *session) {
    cs_cleaning_start(session, false, false);
    session->unflushed = PQflush(session->conn) != 0;
}

unsigned cs_session_turn_over(cs_session *session) {
    unsigned resets = session->resets;
    session->resets = 0;
    session->pooler.dropped = session->begin.pending = session->begin.carried = false;
    /* What is never cleaned away becomes the ground that statements are parsed on. */
    if (session->limits.cleaning == CS_CLEAN_NEVER && !session->left.configured) {
        if (session->left.seen)
            cs_reuse_forget(session);
        memset(&session->left, 0, sizeof session->left);
    }
    return resets;
}
