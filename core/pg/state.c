/* Noticing what a borrower leaves in a session. This is best effort: what a function does inside is seen only
 * if it changes a setting that the server reports. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "pg/internal.h"
#include "pg/sql.h"

static const char *const reported[CS_REPORTED_SETTINGS] = {
    "client_encoding",
    "DateStyle",
    "IntervalStyle",
    "TimeZone",
    "application_name",
    "search_path",
    "session_authorization",
    "standard_conforming_strings",
    "default_transaction_read_only",
    "in_hot_standby",
};

void cs_session_mark_clean(cs_session *session) {
    session->dirty = session->has_own_statements = false;
    for (size_t i = 0; i < CS_REPORTED_SETTINGS; i++) {
        const char *value = PQparameterStatus(session->conn, reported[i]);
        free(session->baseline[i]);
        session->baseline[i] = value ? strdup(value) : NULL;
    }
}

bool cs_session_is_dirty(const cs_session *session) {
    if (session->dirty)
        return true;
    for (size_t i = 0; i < CS_REPORTED_SETTINGS; i++) {
        const char *before = session->baseline[i];
        const char *now = before ? PQparameterStatus(session->conn, reported[i]) : NULL;
        if (now && strcmp(now, before) != 0)
            return true;
    }
    return false;
}

static bool is_on(const cs_session *session, const char *setting) {
    const char *value = PQparameterStatus(session->conn, setting);
    return value && strcmp(value, "on") == 0;
}

bool cs_session_has_role(const cs_session *session) {
    if (session->role == CS_ROLE_ANY || !PQparameterStatus(session->conn, "in_hot_standby"))
        return true;
    bool standby = is_on(session, "in_hot_standby");
    bool read_only = standby || is_on(session, "default_transaction_read_only");
    switch (session->role) {
    case CS_ROLE_READ_WRITE:
        return !read_only;
    case CS_ROLE_READ_ONLY:
        return read_only;
    case CS_ROLE_PRIMARY:
        return !standby;
    default:
        return standby;
    }
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool tag_leaves_state(const char *tag, unsigned traits) {
    static const char *const tags[] = {"RESET", "DISCARD", "PREPARE", "LISTEN", "DECLARE CURSOR", "LOAD"};
    if (starts_with(tag, "SET"))
        return !(traits & CS_SQL_LOCAL_SET);
    /* CREATE TABLE AS and SELECT INTO have the tag SELECT, on a result with no rows. */
    if (starts_with(tag, "CREATE") || starts_with(tag, "SELECT"))
        return traits & CS_SQL_SAYS_TEMP;
    for (size_t i = 0; i < CS_COUNT(tags); i++) {
        if (starts_with(tag, tags[i]))
            return true;
    }
    return strcmp(tag, "DO") == 0;
}

cistern_error *cs_session_accept(cs_session *session, PGresult *result, unsigned traits, cs_pg_job *job) {
    if (PQresultStatus(result) != PGRES_COMMAND_OK)
        return NULL;
    const char *tag = PQcmdStatus(result);
    if (tag_leaves_state(tag, traits)) {
        session->dirty = true;
        session->has_own_statements |= strcmp(tag, "PREPARE") == 0;
        if (job)
            job->left_state = true;
    }
    if (strcmp(tag, "DISCARD ALL") == 0 || strcmp(tag, "DEALLOCATE ALL") == 0)
        cs_cache_clear(&session->cache);
    if (!(traits & CS_SQL_COMMIT) || strcmp(tag, "ROLLBACK") != 0)
        return NULL;
    cistern_error *error = cistern_error_new(
        CISTERN_ROLLED_BACK, "the transaction was rolled back, because one of its statements had failed");
    return cs_error_set(error, "outcome", "rolled_back");
}
