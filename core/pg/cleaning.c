/* Bringing a session back to how it was after init_sql, whatever a borrower's code did in it.
 *
 * Nothing can list a session's custom settings, so state is cleared, not looked for. A cleaning is one
 * transaction, and the next borrower's statement may be queued behind it. If it fails, that transaction stays
 * aborted, so the server refuses whatever follows: those jobs are sent again after a DISCARD ALL.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"

/* Only DEALLOCATE ALL drops statements that have no known name, so any that a function left are an error. */
#define UNLOCK                                                                                               \
    "select pg_catalog.pg_backend_pid(), pg_catalog.pg_advisory_unlock_all(), "                              \
    "pg_catalog.set_config('role', null, false), (case when pg_catalog.count(*) <> $1 then "                 \
    "'cistern will discard the statements that a function prepared: ' || pg_catalog.count(*) end)::int "     \
    "from pg_catalog.pg_prepared_statement() where from_sql"

void cs_cleaning_send_script(cs_session *session, cs_step step, const char *script) {
    for (; script && *script; script += strlen(script) + 1)
        cs_pipeline_send(session, step, script, 0, NULL);
}

void cs_cleaning_send_settings(cs_session *session, cs_pg_job *job) {
    char sql[CISTERN_MAX_SETTINGS * sizeof ", pg_catalog.set_config($100, $100, false)"], *at = sql;
    for (int i = 0; i < job->overrides->count; i++)
        at += sprintf(at, "%s pg_catalog.set_config($%d, $%d, false)", i ? "," : "select", 2 * i + 1,
                      2 * i + 2);
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_SET_UP, .job = job}, sql, 2 * job->overrides->count,
                     job->overrides->texts);
}

/* DISCARD ALL, less what would drop the cache. The settings go first, since they may hold a timeout, and then
 * the user, who may lack the right to call the rest. */
static void send_statements(cs_session *session, bool discarded) {
    static const char *const statements[] = {
        [CS_OWN_RESET] = "reset all",
        [CS_OWN_USER] = "set session authorization default",
        [CS_OWN_UNLOCK] = UNLOCK,
        [CS_OWN_CLOSE] = "close all",
        [CS_OWN_UNLISTEN] = "unlisten *",
        [CS_OWN_TEMP] = "discard temp",
        [CS_OWN_SEQUENCES] = "discard sequences",
    };
    /* As text: a function may have dropped the prepared ones, and this must not be what fails. */
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_GUARD}, "begin", 0, NULL);
    cs_step step = {.kind = CS_STEP_CLEAN, .last_resort = discarded};
    const char *prepared = discarded ? "0" : session->baseline.prepared_count;
    for (step.own = CS_OWN_RESET; step.own <= CS_OWN_SEQUENCES; step.own++)
        cs_pipeline_send_own(session, step, statements[step.own], step.own == CS_OWN_UNLOCK, &prepared);
    step.own = CS_OWN_NONE;
    cs_cleaning_send_script(session, step, session->baseline.restore);
    if (!session->pooler.per_transaction)
        cs_cleaning_send_script(session, step,
                                discarded ? session->baseline.whole_init : session->baseline.init);
    cs_pipeline_send_own(session, (cs_step){.kind = CS_STEP_GUARD, .own = CS_OWN_COMMIT}, "commit", 0, NULL);

    session->resets += session->left.seen || discarded;
    session->baseline.undoing = session->left.seen || session->left.configured;
    memset(&session->left, 0, sizeof session->left);
}

void cs_cleaning_send(cs_session *session) {
    send_statements(session, false);
}

static void send_alone(cs_session *session, const char *sql) {
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_TIDY}, sql, 0, NULL);
    cs_pipeline_sync(session, NULL, false);
}

void cs_cleaning_start(cs_session *session, bool roll_back, bool discard) {
    PQenterPipelineMode(session->conn);
    if (roll_back)
        send_alone(session, "rollback");
    discard = discard || session->baseline.needs_discard ||
              (session->left.seen & (CS_SQL_PREPARES | CS_SQL_DISCARDS));
    if (discard) {
        cs_pipeline_forget_statements(session);
        send_alone(session, "discard all");
    }
    send_statements(session, discard);
    cs_pipeline_expect(session, (cs_step){.kind = CS_STEP_SYNC, .settles = true},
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

void cs_cleaning_take(cs_session *session, const cs_step *step, const PGresult *result) {
    ExecStatusType status = PQresultStatus(result);
    if (status == PGRES_TUPLES_OK && step->own == CS_OWN_UNLOCK)
        cs_pooler_note_backend(session, PQgetvalue(result, 0, 0));
    session->pooler.skipped |= status == PGRES_PIPELINE_ABORTED;
    if (status != PGRES_FATAL_ERROR)
        return;
    /* A pooler closes a session that its client leaves in a transaction. */
    if (step->kind == CS_STEP_GUARD || step->last_resort || session->pooler.per_transaction) {
        cs_session_break(session,
                         cs_result_error(result, CISTERN_CONNECTION_LOST,
                                         "the connection was closed, since it could not be cleaned: "));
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
    session->resets = session->pooler.lasting = 0;
    session->pooler.dropped = false;
    /* What is never cleaned away becomes the ground that statements are parsed on. */
    if (session->limits.cleaning == CS_CLEAN_NEVER && !session->left.configured) {
        if (session->left.seen)
            cs_reuse_forget(session);
        memset(&session->left, 0, sizeof session->left);
    }
    return resets;
}
