/* A new session's first steps: finding out what it is connected to, and what each cleaning must bring back.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "pg/blocking.h"
#include "pg/internal.h"

#define WITNESS_PAUSE (100 * CS_MILLISECOND)

enum {
    WITNESS_ROUNDS = 8
};

/* The last column finds a user who may not clean, now and not when a borrower is waiting. */
#define GREETING                                                                                             \
    "select pg_catalog.pg_backend_pid(), pg_catalog.current_setting('extra_float_digits')::int < 1, "        \
    "current_user <> session_user, pg_catalog.pg_advisory_unlock_all()"

#define BACKEND "select pg_catalog.pg_backend_pid()"

/* The same on a physical standby, whose types have the same numbers. */
#define ORIGIN                                                                                               \
    "select system_identifier || ' ' || oid from pg_catalog.pg_control_system(), pg_catalog.pg_database "    \
    "where datname = pg_catalog.current_database()"

/* A pooler gives a client its start-up settings, and runs its connect_query, with SET. Each row has a
 * statement that restores one, and unless PgBouncer tracks it, another that fails where it differs. The
 * encoding comes first, since the text of the others is in it. */
#define SET_BY_POOLER                                                                                        \
    "select pg_catalog.format('select pg_catalog.set_config(%L, %L, false)', name, value), case when name "  \
    "not in "                                                                                                \
    "('client_encoding', 'DateStyle', 'TimeZone', 'standard_conforming_strings', 'application_name') then "  \
    "pg_catalog.format('select 1 / (pg_catalog.current_setting(%L) = %L)::int', name, value) end as doubt "  \
    "from (select name from pg_catalog.pg_settings where source = 'session' and name not like "              \
    "'transaction%' "                                                                                        \
    "union all select 'role' where current_user <> session_user) s, pg_catalog.current_setting(name) value " \
    "order by name <> 'client_encoding', name = 'role', doubt nulls first"

static bool append(cs_script *script, size_t *size, const char *text, size_t length) {
    char *longer = realloc(*script, *size + length + 2);
    if (!longer)
        return false;
    memcpy(mempcpy(longer + *size, text, length), "\0", 2);
    *script = longer;
    *size += length + 1;
    return true;
}

/* Its first value, or 0. */
static long number_in(const cistern_result *result) {
    const char *text = result ? cistern_result_value(result, 0, 0, NULL) : NULL;
    return text ? strtol(text, NULL, 10) : 0;
}

static bool number_at(cs_session *session, const char *sql, cs_patience patience, long *number,
                      cistern_error **error) {
    cistern_result *result = cs_session_ask(session, sql, patience, error);
    *number = number_in(result);
    bool answered = result != NULL;
    cistern_result_free(result);
    return answered;
}

bool cs_session_is_direct(cs_session *session, cs_patience patience) {
    long pid;
    return number_at(session, BACKEND, patience, &pid, NULL) && pid == session->backend_pid;
}

/* ---- The pooler's mode ---- */

/* The backend that answers the witness, or 0 if it has to wait for one although `session` need not. */
static bool ask_witness(cs_session *session, cs_session *witness, cs_patience patience, long *pid) {
    cs_pg_job job;
    cs_pg_job_init_text(&job, CISTERN_SCRIPT, BACKEND);
    job.raw = true;
    bool sent = cs_session_submit(witness, &job, &witness->limits, cs_now()), ok = sent;
    cs_patience pause = {cs_now() + WITNESS_PAUSE + 4 * session->round_trip, patience.stop};
    if (sent && !cs_session_await(witness, pause)) {
        /* In transaction mode clients are served in turn, so ours cannot pass the witness. */
        ok = number_at(session, BACKEND, patience, pid, NULL);
        pause.deadline = cs_now() + WITNESS_PAUSE + 4 * session->round_trip;
        if (!cs_session_await(witness, pause))
            cs_session_abandon(witness, &job);
    }
    *pid = number_in(job.result);
    ok = ok && !job.error;
    cs_pg_job_reset(&job);
    return ok;
}

/* No client is told the mode. But in session mode two of them each keep a backend of their own, which in
 * transaction mode, where the one used last is handed out first, is all but impossible. */
static cs_pooling find_pooling(cs_session *session, cs_patience patience) {
    cs_session *witness = cs_session_connect(session->target, session->login, patience, NULL);
    cs_pooling found = witness ? CS_POOLING_SESSION : CS_POOLING_UNKNOWN;
    long own = session->pooler.backend_pid, its_first = 0, pid = -1;
    for (int turn = 0; turn < 4 * WITNESS_ROUNDS && found == CS_POOLING_SESSION && pid != 0; turn++) {
        /* Twice each, or backends that are handed out in rotation could pass for kept ones. */
        bool its_turn = turn % 4 < 2;
        if (!(its_turn ? ask_witness(session, witness, patience, &pid)
                       : number_at(session, BACKEND, patience, &pid, NULL)))
            found = CS_POOLING_UNKNOWN;
        else if (its_turn ? pid == own || (its_first && pid != its_first) : pid != own)
            found = CS_POOLING_TRANSACTION;
        its_first = its_first ? its_first : pid;
    }
    if (witness)
        cs_session_close(witness, (cs_patience){cs_now() + WITNESS_PAUSE, patience.stop});
    return found;
}

/* What is not known takes the safe way, which is right in either mode. */
static void meet_pooler(cs_session *session, cs_patience patience) {
    _Atomic cs_pooling *pooling = &session->target->pooling;
    cs_pooling found = *pooling == CS_POOLING_UNKNOWN ? find_pooling(session, patience) : *pooling;
    if (found == CS_POOLING_TRANSACTION)
        *pooling = found;
    else
        atomic_compare_exchange_strong(pooling, &(cs_pooling){CS_POOLING_UNKNOWN}, found);
    session->pooler.per_transaction = *pooling != CS_POOLING_SESSION;
}

/* ---- What RESET ALL loses ---- */

static bool note_pooler_settings(cs_session *session, size_t *size, cs_patience patience,
                                 cistern_error **error) {
    cistern_result *result = cs_session_ask(session, SET_BY_POOLER, patience, error);
    bool ok = result != NULL;
    size_t checks_size = 0;
    for (int row = 0; ok && row < cistern_result_rows(result); row++) {
        size_t length, check_length;
        const char *sql = cistern_result_value(result, row, 0, &length);
        const char *check = cistern_result_value(result, row, 1, &check_length);
        if (check && !session->baseline.checks)
            session->baseline.checked_from = *size;
        ok = (append(&session->baseline.restore, size, sql, length) &&
              (!check || append(&session->baseline.checks, &checks_size, check, check_length))) ||
             cs_fail_memory(error);
    }
    cistern_result_free(result);
    return ok;
}

static bool insist(cs_session *session, size_t *size, const char *sql, cs_patience patience,
                   cistern_error **error) {
    return (append(&session->baseline.restore, size, sql, strlen(sql)) || cs_fail_memory(error)) &&
           cs_session_execute(session, sql, patience, error);
}

/* A server that will not say has its types told apart by the pool's settings alone. */
static void find_origin(cs_session *session, cs_patience patience) {
    cistern_result *result = cs_session_ask(session, ORIGIN, patience, NULL);
    size_t length = 0;
    const char *text = result ? cistern_result_value(result, 0, 0, &length) : NULL;
    session->database = (uint32_t)cs_text_hash(text ? text : "", length);
    session->origin = session->database + session->target->serial;
    cistern_result_free(result);
}

/* ---- init_sql ---- */

/* Its statements run again inside a cleaning's transaction, so they must neither end that nor undo it. */
static bool split_init(cs_session *session, const char *init_sql, size_t *prepares, cistern_error **error) {
    size_t whole_size = 0, size = 0;
    cs_scanner scanner = cs_session_scanner(session, init_sql);
    for (cs_sql sql; cs_sql_next(&scanner, &sql);) {
        size_t length = (size_t)(sql.end - sql.start);
        if (sql.traits & (CS_SQL_BEGIN | CS_SQL_ENDS | CS_SQL_SETS_MODE | CS_SQL_DISCARDS))
            continue;
        session->baseline.unproven |=
            !cs_token_is(cs_peek((cs_scanner){.at = sql.start}), "set reset prepare ");
        *prepares += (sql.traits & CS_SQL_PREPARES) != 0;
        if (!append(&session->baseline.whole_init, &whole_size, sql.start, length) ||
            !((sql.traits & CS_SQL_PREPARES) || append(&session->baseline.init, &size, sql.start, length)))
            return cs_fail_memory(error);
    }
    return true;
}

static bool init_failed(cistern_error *failure, cistern_error **error) {
    cs_fail(error, CISTERN_UNAVAILABLE, "init_sql failed: %s", cistern_error_message(failure));
    cistern_error_free(failure);
    return false;
}

/* There it runs at the start of each transaction, so an empty one tries it. */
static bool try_pooled_init(cs_session *session, const char *init_sql, cs_patience patience,
                            cistern_error **error) {
    if ((cs_sql_summarise(cs_session_scanner(session, init_sql)).any & (CS_SQL_HOLDS | CS_SQL_PREPARES)) ||
        strcasestr(init_sql, "default_transaction_") || strcasestr(init_sql, "characteristics"))
        return cs_fail(
            error, CISTERN_UNAVAILABLE,
            "init_sql cannot hold behind PgBouncer in transaction mode: it may change settings and "
            "the role, but not a transaction's defaults, and may keep no lock, channel, temporary "
            "object or prepared statement");
    cs_pg_job job;
    cs_pg_job_init_text(&job, CISTERN_QUERY, "select");
    cs_session_run(session, &job, &session->limits, patience);
    cistern_result_free(job.result);
    return !job.error || init_failed(job.error, error);
}

static bool run_init(cs_session *session, const char *init_sql, cs_patience patience, cistern_error **error) {
    size_t prepares = 0;
    if (!split_init(session, init_sql, &prepares, error))
        return false;
    if (session->pooler.per_transaction)
        return try_pooled_init(session, init_sql, patience, error);
    cistern_error *failure = NULL;
    if (!cs_session_execute(session, init_sql, patience, &failure))
        return init_failed(failure, error);
    if (cs_session_status(session) != CISTERN_CONN_IDLE)
        return cs_fail(error, CISTERN_UNAVAILABLE, "init_sql left a transaction open");
    long prepared;
    if (!number_at(session,
                   "select pg_catalog.count(*) from pg_catalog.pg_prepared_statement() where from_sql",
                   patience, &prepared, error))
        return false;
    snprintf(session->baseline.prepared_count, sizeof session->baseline.prepared_count, "%ld", prepared);
    session->baseline.needs_discard = (size_t)prepared != prepares;
    return true;
}

static bool is_true(const cistern_result *result, int column) {
    const char *value = cistern_result_value(result, 0, column, NULL);
    return value && *value == 't';
}

bool cs_session_initialise(cs_session *session, const char *init_sql, cs_patience patience,
                           cistern_error **error) {
    cs_time start = cs_now();
    cistern_result *greeting = cs_session_ask(session, GREETING, patience, error);
    if (!greeting)
        return false;
    session->round_trip = cs_now() - start;
    int backend_pid = (int)number_in(greeting);
    bool rounds_floats = is_true(greeting, 1), has_role = is_true(greeting, 2);
    cistern_result_free(greeting);
    strcpy(session->baseline.prepared_count, "0");

    size_t size = 0;
    if (backend_pid != session->backend_pid) {
        session->pooler.backend_pid = backend_pid;
        meet_pooler(session, patience);
        if (!note_pooler_settings(session, &size, patience, error))
            return false;
    } else if (has_role && !insist(session, &size, "reset role", patience, error)) {
        /* Before 15.9, a return to the session's own user drops the role that it started with. */
        return false;
    }
    /* Such a database holds bytes in any encoding, which the server would refuse to pass off as UTF-8. */
    bool holds_bytes =
        cs_reports(session->conn, "server_encoding", "SQL_ASCII") && session->target->default_encoding;
    find_origin(session, patience);
    return (!holds_bytes || insist(session, &size, "set client_encoding = 'SQL_ASCII'", patience, error)) &&
           (!rounds_floats || insist(session, &size, "set extra_float_digits = 3", patience, error)) &&
           (!init_sql || run_init(session, init_sql, patience, error));
}
