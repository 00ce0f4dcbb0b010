#include "pg/job.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "pg/comments.h"

enum {
    BYTEA_OID = 17
};

static size_t sql_length(const cistern_request *request) {
    return request->sql_length || !request->sql ? request->sql_length : strlen(request->sql);
}

static size_t row_count(const cistern_request *request) {
    return request->verb == CISTERN_BATCH ? request->rows : 1;
}

static bool check_shape(const cistern_request *request, cistern_error **error) {
    cistern_verb verb = request->verb;
    if (verb > CISTERN_PUT_END)
        return cs_fail(error, CISTERN_INVALID, "unknown kind of request (%d)", (int)verb);
    if (!request->sql && !cs_pg_continues(verb))
        return cs_fail(error, CISTERN_INVALID, "the request has no SQL");
    if (request->count > CISTERN_MAX_PARAMETERS)
        return cs_fail(error, CISTERN_INVALID, "%zu parameters: PostgreSQL takes at most %d", request->count,
                       CISTERN_MAX_PARAMETERS);
    if (request->count > 0 && !request->params)
        return cs_fail(error, CISTERN_INVALID, "the request has a count of parameters, but they are NULL");
    if (verb == CISTERN_SCRIPT && request->count > 0)
        return cs_fail(error, CISTERN_INVALID, "a script takes no parameters");
    if (verb == CISTERN_PUT && (request->count != 1 || !request->params[0].data))
        return cs_fail(error, CISTERN_INVALID, "COPY data is one parameter that is not NULL");
    if (verb == CISTERN_BATCH && (request->rows == 0 || request->rows > CS_MAX_MESSAGE))
        return cs_fail(error, CISTERN_INVALID, "a batch needs from 1 to %d rows", CS_MAX_MESSAGE);
    return true;
}

cistern_error *cs_pg_in_row(cistern_error *error, size_t index) {
    return cs_error_set_number(error, "row", (int64_t)index + 1);
}

cistern_error *cs_pg_in_step(cistern_error *error, size_t index) {
    return cs_error_set_number(error, "step", (int64_t)index + 1);
}

cistern_error *cistern_param_error(const cistern_request *request, size_t index, const char *problem) {
    cistern_error *error =
        cistern_error_new(CISTERN_INVALID, "parameter %zu %s", index % request->count + 1, problem);
    cs_error_set(error, "outcome", "not_sent");
    return request->verb == CISTERN_BATCH ? cs_pg_in_row(error, index / request->count) : error;
}

bool cs_pg_job_measure(const cistern_request *request, size_t *size, cistern_error **error) {
    if (!check_shape(request, error))
        return false;
    size_t length = sql_length(request), values = row_count(request) * request->count;
    if (request->sql && memchr(request->sql, '\0', length))
        return cs_fail(error, CISTERN_INVALID, "the SQL contains a zero byte");
    size_t bytes = length;
    for (size_t i = 0; i < values && bytes <= CS_MAX_MESSAGE; i++) {
        const cistern_param *param = &request->params[i];
        if (!param->data)
            continue;
        bytes += param->length < CS_MAX_MESSAGE ? param->length + 1 : CS_MAX_MESSAGE + 1;
        if (bytes <= CS_MAX_MESSAGE && !param->bytea && request->verb != CISTERN_PUT &&
            memchr(param->data, '\0', param->length))
            return cs_fail_with(error, cistern_param_error(request, i,
                                                           "contains a zero byte, which text "
                                                           "cannot hold: send it as bytea"));
    }
    if (bytes > CS_MAX_MESSAGE)
        return cs_fail(error, CISTERN_TOO_LARGE, "the statement and its parameters pass the limit of 1 GB");
    *size = values * (sizeof(char *) + 2 * sizeof(int)) + request->count * 2 * sizeof(unsigned) + bytes + 1;
    return true;
}

void cs_pg_job_set_key(cs_pg_job *job, const char *key, size_t key_length) {
    job->sql = key;
    job->key_length = key_length;
    job->traced = cs_sql_has_trace(key);
    job->hash = (job->traced ? cs_sql_hash_untraced : cs_text_hash)(key, key_length);
}

size_t cs_pg_job_init(cs_pg_job *job, const cistern_request *request, void *memory) {
    size_t count = request->count, values = row_count(request) * count, length = sql_length(request);
    *job = (cs_pg_job){.verb = request->verb,
                       .count = (int)count,
                       .rows = row_count(request),
                       .repeated = request->prepare,
                       .null_elements = request->flags & CISTERN_NULL_ELEMENTS,
                       .values = memory};
    job->lengths = (int *)(job->values + values);
    job->formats = job->lengths + values;
    unsigned *types = (unsigned *)(job->formats + values);
    char *sql = (char *)(types + count), *key_types = sql + length + 1,
         *data = key_types + count * sizeof *types;
    memset(types, 0, count * sizeof *types);
    sql[length] = '\0';

    for (size_t i = 0; i < values; i++) {
        const cistern_param *param = &request->params[i];
        job->values[i] = param->data ? data : NULL;
        job->lengths[i] = param->data ? (int)param->length : 0;
        job->formats[i] = param->bytea;
        if (param->data) {
            data = mempcpy(data, param->data, param->length);
            *data++ = '\0';
        }
        /* Left to inference, four raw bytes could be taken for an integer. */
        if (param->bytea || param->type) {
            job->types = types;
            types[i % count] = param->bytea ? BYTEA_OID : param->type;
        }
    }
    if (job->types)
        memcpy(key_types, types, count * sizeof *types);
    if (request->sql) {
        memcpy(sql, request->sql, length);
        cs_pg_job_set_key(job, sql, length + 1 + (job->types ? count * sizeof *types : 0));
    }
    return (size_t)(data - (char *)memory);
}

void cs_pg_job_init_text(cs_pg_job *job, cistern_verb verb, const char *sql) {
    *job = (cs_pg_job){.verb = verb, .rows = 1};
    cs_pg_job_set_key(job, sql, strlen(sql) + 1);
}

void cs_pg_job_reset(cs_pg_job *job) {
    cistern_result_free(job->result);
    cistern_error_free(job->error);
    job->result = job->last_part = NULL;
    job->error = NULL;
    job->again = job->committed = false;
}

void cs_pg_job_fail(cs_pg_job *job, cistern_error *error) {
    cs_fail_with(job->error ? NULL : &job->error, error);
}
