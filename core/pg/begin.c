/* A BEGIN that travels with its transaction's first statement.
 *
 * Its caller has been told that it worked, so only one that the server has no cause to refuse is kept. If it
 * fails to run all the same, the transaction is opened and failed, or the rest would commit one by one.
 */
#include <string.h>

#include "pg/internal.h"

#define FAIL "select 'the first statement of this transaction failed'::pg_catalog.int4"

static bool take(cs_scanner *scanner, const char *words) {
    bool found = cs_token_is(cs_peek(*scanner), words);
    if (found)
        cs_scan(scanner);
    return found;
}

static bool take_level(cs_scanner *scanner, bool on_primary) {
    if (take(scanner, "read "))
        return take(scanner, "committed uncommitted ");
    return take(scanner, "repeatable ") ? take(scanner, "read ")
                                        : on_primary && take(scanner, "serializable ");
}

static bool take_mode(cs_scanner *scanner, bool on_primary) {
    if (take(scanner, "isolation "))
        return take(scanner, "level ") && take_level(scanner, on_primary);
    if (take(scanner, "read "))
        return take(scanner, on_primary ? "only write " : "only ");
    take(scanner, "not ");
    return take(scanner, "deferrable ");
}

/* START TRANSACTION has a tag of its own, and is left to the server. */
static bool is_sure_begin(cs_scanner scanner, bool on_primary) {
    if (!take(&scanner, "begin "))
        return false;
    take(&scanner, "work transaction ");
    while (cs_peek(scanner).kind == CISTERN_TOKEN_WORD) {
        if (!take_mode(&scanner, on_primary))
            return false;
        cs_scanner rest = scanner;
        if (cs_token_is_symbol(cs_scan(&rest), ",") && cs_peek(rest).kind == CISTERN_TOKEN_WORD)
            scanner = rest;
    }
    cs_token next = cs_scan(&scanner);
    return (cs_token_is_symbol(next, ";") ? cs_scan(&scanner) : next).kind == CISTERN_TOKEN_END;
}

/* Views that differ only in the values of custom settings, as tenants' do, prove each other. */
static uint64_t *proof_of(cs_session *session, const cs_overrides *overrides, uint64_t *key) {
    *key = overrides->scope + (uint64_t)overrides->count;
    return &session->begin.proven[*key % CS_PROVEN_SETTINGS];
}

void cs_begin_note_proven(cs_session *session, const cs_overrides *overrides) {
    uint64_t key, *proof = proof_of(session, overrides, &key);
    *proof = key;
}

static bool is_proven(cs_session *session, const cs_overrides *overrides) {
    uint64_t key, *proof = proof_of(session, overrides, &key);
    return *proof == key;
}

bool cs_session_defer_begin(cs_session *session, const char *sql, const cs_overrides *overrides,
                            bool read_only) {
    cs_scanner scanner = {.at = sql};
    size_t length = strnlen(sql, CS_BEGIN_SIZE);
    if (length == CS_BEGIN_SIZE || !cs_token_is(cs_peek(scanner), "begin ") ||
        !is_sure_begin(scanner, !read_only && cs_reports(session->conn, "in_hot_standby", "off")) ||
        cs_session_status(session) != CISTERN_CONN_IDLE || session->pooler.dropped ||
        (overrides && !is_proven(session, overrides)))
        return false;
    memcpy(session->begin.sql, sql, length + 1);
    session->begin.traits = cs_sql_summarise(scanner).first;
    return session->begin.pending = true;
}

static void send_begin(cs_session *session, cs_pg_job *job, const char *sql) {
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_BEGIN, .job = job}, sql, 0, NULL);
    session->begin.carried = true;
}

void cs_begin_send(cs_session *session, cs_pg_job *job) {
    send_begin(session, job, session->begin.sql);
    job->begins = true;
}

bool cs_begin_follow_up(cs_session *session, cs_pg_job *job) {
    if (!session->begin.carried)
        return false;
    session->begin.carried = false;
    /* Nothing else has run in the transaction, so both can be sent again. */
    if (job && job->again) {
        if (cs_session_in_transaction(session))
            cs_pipeline_send_alone(session, "rollback");
        session->begin.pending = true;
        return false;
    }
    if (!session->begin.pending)
        return false;
    send_begin(session, NULL, "begin");
    cs_pipeline_send(session, (cs_step){.kind = CS_STEP_TIDY}, FAIL, 0, NULL);
    cs_pipeline_sync(session, job, true);
    return session->unflushed = true;
}
