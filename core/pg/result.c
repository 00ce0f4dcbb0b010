#include "pg/result.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

void cs_result_append(cs_pg_job *job, PGresult *pg, const char *data, size_t length) {
    cistern_result *part = malloc(sizeof *part + length);
    if (!part) {
        PQclear(pg);
        cs_pg_job_fail(job, cs_error_memory());
        return;
    }
    *part = (cistern_result){.pg = pg, .rows = PQntuples(pg), .columns = PQnfields(pg), .length = length};
    if (data)
        memcpy(part->data, data, length);
    *(job->result ? &job->last_part->next : &job->result) = part;
    job->last_part = part;
}

void cs_result_hide_count(cistern_result *part, bool has_rows) {
    part->columns -= part->columns > 0;
    part->rows = has_rows ? part->rows : 0;
}

cistern_error *cs_libpq_error(const char *message, cistern_code code, const char *prefix) {
    char line[1024];
    size_t length = 0;
    for (; *message && length < sizeof line - 1; message++) {
        if (!strchr("\n\t ", *message))
            line[length++] = *message;
        else if (length > 0 && line[length - 1] != ' ')
            line[length++] = ' ';
    }
    length -= length > 0 && line[length - 1] == ' ';
    return cistern_error_new(code, "%s%.*s", prefix, (int)length, line);
}

cistern_error *cs_result_error(const PGresult *pg, cistern_code code, const char *prefix) {
    static const struct {
        const char *key;
        int field;
    } details[] = {
        {"sqlstate", PG_DIAG_SQLSTATE},           {"severity", PG_DIAG_SEVERITY_NONLOCALIZED},
        {"detail", PG_DIAG_MESSAGE_DETAIL},       {"hint", PG_DIAG_MESSAGE_HINT},
        {"position", PG_DIAG_STATEMENT_POSITION}, {"context", PG_DIAG_CONTEXT},
        {"schema", PG_DIAG_SCHEMA_NAME},          {"table", PG_DIAG_TABLE_NAME},
        {"column", PG_DIAG_COLUMN_NAME},          {"datatype", PG_DIAG_DATATYPE_NAME},
        {"constraint", PG_DIAG_CONSTRAINT_NAME},  {"routine", PG_DIAG_SOURCE_FUNCTION},
    };
    const char *message = PQresultErrorField(pg, PG_DIAG_MESSAGE_PRIMARY);
    cistern_error *error = message ? cistern_error_new(code, "%s%s", prefix, message)
                                   : cs_libpq_error(PQresultErrorMessage(pg), code, prefix);
    for (size_t i = 0; i < CS_COUNT(details); i++)
        cs_error_set(error, details[i].key, PQresultErrorField(pg, details[i].field));
    return error;
}

bool cs_result_is_fatal(const PGresult *pg) {
    const char *severity = PQresultErrorField(pg, PG_DIAG_SEVERITY_NONLOCALIZED);
    if (!severity) /* PgBouncer sends only this one */
        severity = PQresultErrorField(pg, PG_DIAG_SEVERITY);
    /* An error with no SQLSTATE is libpq's own: it has lost the connection or its place in the reply. */
    if (PQresultStatus(pg) == PGRES_FATAL_ERROR && !PQresultErrorField(pg, PG_DIAG_SQLSTATE))
        return true;
    return severity && (strcmp(severity, "FATAL") == 0 || strcmp(severity, "PANIC") == 0);
}

bool cs_result_commits(PGresult *pg) {
    return strcmp(PQcmdStatus(pg), "COMMIT") == 0 || strcmp(PQcmdStatus(pg), "PREPARE TRANSACTION") == 0;
}

bool cs_pg_job_has_commit(const cs_pg_job *job) {
    for (const cistern_result *part = job->result; part; part = part->next) {
        if (part->pg && cs_result_commits(part->pg))
            return true;
    }
    return false;
}

static bool is_common(Oid type) {
    switch (type) {
    case 16:   /* bool */
    case 20:   /* int8 */
    case 21:   /* int2 */
    case 23:   /* int4 */
    case 25:   /* text */
    case 701:  /* float8 */
    case 1043: /* varchar */
    case 1184: /* timestamptz */
    case 1700: /* numeric */
    case 2950: /* uuid */
    case 3802: /* jsonb */
        return true;
    default:
        return false;
    }
}

bool cs_pg_job_has_rare_type(const cs_pg_job *job) {
    for (const cistern_result *part = job->result; part; part = part->next) {
        for (int column = part->columns - 1; column >= 0; column--) {
            if (!is_common(PQftype(part->pg, column)))
                return true;
        }
    }
    return false;
}

bool cs_result_exceeds(const cistern_result *part, int64_t bytes) {
    if (!part->pg || (int64_t)PQresultMemorySize(part->pg) <= bytes)
        return false;
    for (int row = 0; row < part->rows; row++) {
        for (int column = 0; column < part->columns; column++)
            bytes -= PQgetlength(part->pg, row, column);
    }
    return bytes < 0;
}

void cistern_result_free(cistern_result *result) {
    while (result) {
        cistern_result *next = result->next;
        PQclear(result->pg);
        free(result);
        result = next;
    }
}

int cistern_result_rows(const cistern_result *result) {
    return result->rows;
}

int cistern_result_columns(const cistern_result *result) {
    return result->columns;
}

const char *cistern_result_column_name(const cistern_result *result, int column) {
    return column < result->columns ? PQfname(result->pg, column) : NULL;
}

uint32_t cistern_result_column_type(const cistern_result *result, int column) {
    return column < result->columns ? PQftype(result->pg, column) : InvalidOid;
}

const char *cistern_result_value(const cistern_result *result, int row, int column, size_t *length) {
    const char *text = column < result->columns ? PQgetvalue(result->pg, row, column) : NULL;
    if (length)
        *length = text ? (size_t)PQgetlength(result->pg, row, column) : 0;
    return text && !*text && PQgetisnull(result->pg, row, column) ? NULL : text;
}

int64_t cistern_result_affected(const cistern_result *result) {
    return strtoll(PQcmdTuples(result->pg), NULL, 10);
}

const char *cistern_result_tag(const cistern_result *result) {
    return result->pg ? PQcmdStatus(result->pg) : "";
}

const cistern_result *cistern_result_next(const cistern_result *result) {
    return result->next;
}

const char *cistern_result_data(const cistern_result *result, size_t *length) {
    *length = result->length;
    return result->pg ? NULL : result->data;
}

int cistern_result_parameters(const cistern_result *result) {
    return PQnparams(result->pg);
}

uint32_t cistern_result_parameter_type(const cistern_result *result, int parameter) {
    return PQparamtype(result->pg, parameter);
}

uint32_t cistern_result_origin(const cistern_result *result) {
    return result->origin;
}
