#include "pg/atomic.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sized.h"

/* ---- Its copy ---- */

static const char *const isolations[] = {
    [CISTERN_DEFAULT_ISOLATION] = "",
    [CISTERN_READ_UNCOMMITTED] = " isolation level read uncommitted",
    [CISTERN_READ_COMMITTED] = " isolation level read committed",
    [CISTERN_REPEATABLE_READ] = " isolation level repeatable read",
    [CISTERN_SERIALIZABLE] = " isolation level serializable",
};
static const char *const accesses[] = {
    [CISTERN_DEFAULT_ACCESS] = "",
    [CISTERN_READ_ONLY] = " read only",
    [CISTERN_READ_WRITE] = " read write",
};

static cistern_transaction options_of(const cistern_request *request) {
    cistern_transaction spare = {0};
    return *(const cistern_transaction *)cs_sized_read(request->transaction, &spare, sizeof spare);
}

static cistern_step step_at(const cistern_request *request, size_t index) {
    cistern_step spare = {0};
    const char *given = (const char *)request->steps + index * request->steps->size;
    cistern_step step = *(const cistern_step *)cs_sized_read(given, &spare, sizeof spare);
    step.sql_length = step.sql_length || !step.sql ? step.sql_length : strlen(step.sql);
    step.has_expect |= step.expect != 0;
    return step;
}

static cistern_request request_of(const cistern_step *step) {
    return CISTERN_INIT(cistern_request, .sql = step->sql, .sql_length = step->sql_length,
                        .params = step->params, .count = step->count, .flags = step->flags);
}

/* A part's memory has its job's, and then any room for counting. */
static size_t counting_size(const cistern_step *step) {
    return step->has_expect ? step->sql_length + CS_COUNTING_ROOM + step->count * sizeof(unsigned) : 0;
}

static size_t aligned(size_t size) {
    return (size + alignof(char *) - 1) / alignof(char *) * alignof(char *);
}

cistern_error *cistern_step_error(cistern_error *error, size_t index) {
    cs_error_reword(error, "step %zu: %s", index + 1, cistern_error_message(error));
    return cs_pg_in_step(error, index);
}

static bool check_shape(const cistern_request *request, cistern_error **error) {
    cistern_transaction options = options_of(request);
    if (request->step_count == 0 || !request->steps)
        return cs_fail(error, CISTERN_INVALID, "an atomic needs at least one step");
    if (request->step_count > CISTERN_MAX_STEPS)
        return cs_fail(error, CISTERN_INVALID, "%zu steps: an atomic takes at most %d", request->step_count,
                       CISTERN_MAX_STEPS);
    if (request->steps->size == 0)
        return cs_fail(error, CISTERN_INVALID, "a step has no size: make it with CISTERN_INIT");
    if ((size_t)options.isolation >= CS_COUNT(isolations) || (size_t)options.access >= CS_COUNT(accesses))
        return cs_fail(error, CISTERN_INVALID, "unknown isolation level or access mode");
    return true;
}

bool cs_atomic_measure(const cistern_request *request, size_t *size, cistern_error **error) {
    if (!check_shape(request, error))
        return false;
    size_t parameters = 0, bytes = 0;
    *size = sizeof(cs_atomic) + request->step_count * sizeof(cs_part) + sizeof((cs_atomic){0}.begin) +
            sizeof "; commit";
    for (size_t i = 0; i < request->step_count; i++) {
        cistern_step step = step_at(request, i);
        cistern_request part = request_of(&step);
        cistern_error *failure = NULL;
        size_t job_size = 0;
        if (step.expect < 0)
            cs_fail(&failure, CISTERN_INVALID, "expect must be a count of rows, not %lld",
                    (long long)step.expect);
        if (failure || !cs_pg_job_measure(&part, &job_size, &failure))
            return cs_fail_with(error, cistern_step_error(failure, i));
        if ((parameters += step.count) > CISTERN_MAX_PARAMETERS)
            return cs_fail(error, CISTERN_INVALID, "an atomic takes at most %d parameters in all",
                           CISTERN_MAX_PARAMETERS);
        if ((bytes += job_size) > CS_MAX_MESSAGE)
            return cs_fail(error, CISTERN_TOO_LARGE, "the steps and their parameters pass the limit of 1 GB");
        *size += aligned(job_size + counting_size(&step)) + step.sql_length + strlen("; ");
    }
    return true;
}

static void write_script(cs_pg_job *job, char *room) {
    const cs_atomic *atomic = job->atomic;
    char *end = stpcpy(room, atomic->begin);
    for (const cs_part *part = atomic->parts; part < atomic->parts + atomic->text.count; part++)
        end = mempcpy(stpcpy(end, "; "), part->read.start, (size_t)(part->read.end - part->read.start));
    end = stpcpy(end, "; commit");
    cs_pg_job_set_key(job, room, (size_t)(end - room) + 1);
}

cistern_error *cs_atomic_init(cs_pg_job *job, const cistern_request *request, void *memory) {
    cistern_transaction options = options_of(request);
    cs_atomic *atomic = memory;
    *job = (cs_pg_job){.verb = CISTERN_ATOMIC, .rows = 1, .repeated = request->prepare, .atomic = atomic};
    *atomic = (cs_atomic){.isolates = options.isolation >= CISTERN_REPEATABLE_READ,
                          .retries = options.retries,
                          .text.count = request->step_count};
    snprintf(atomic->begin, sizeof atomic->begin, "begin%s%s%s", isolations[options.isolation],
             accesses[options.access], options.deferrable ? " deferrable" : "");
    char *room = (char *)(atomic->parts + request->step_count);
    for (size_t i = 0; i < request->step_count; i++) {
        cistern_step step = step_at(request, i);
        cistern_request own = request_of(&step);
        cs_part *part = &atomic->parts[i];
        size_t job_size = cs_pg_job_init(&part->job, &own, room);
        part->job.whole = job;
        part->job.number = i + 1;
        part->counting = step.has_expect ? room + job_size : NULL;
        part->expect = step.expect;
        room += aligned(job_size + counting_size(&step));
    }
    cistern_error *refusal = cs_atomic_read(atomic, (cs_scanner){0});
    if (!refusal)
        write_script(job, room);
    return refusal;
}

/* ---- Its statements ---- */

static bool has_word(cs_scanner rest, const char *words) {
    cs_token token = cs_scan(&rest);
    while (token.kind != CISTERN_TOKEN_END && !cs_token_is(token, words))
        token = cs_scan(&rest);
    return token.kind != CISTERN_TOKEN_END;
}

/* CS_SQL_ALONE says only that it may be so. What depends on the catalog is left for the server to refuse. */
static bool runs_only_alone(cs_scanner rest) {
    cs_token command = cs_scan(&rest), object = cs_scan(&rest);
    if (cs_token_is(command, "vacuum discard commit rollback "))
        return true;
    if (cs_token_is(command, "cluster ")) {
        cs_token table = cs_token_is(object, "verbose ") ? cs_scan(&rest) : object;
        return table.kind == CISTERN_TOKEN_END || cs_token_is_symbol(table, ";");
    }
    if (cs_token_is(command, "reindex ")) {
        bool concurrently = has_word(rest, "concurrently ");
        while (object.kind != CISTERN_TOKEN_END &&
               !cs_token_is(object, "index table schema database system "))
            object = cs_scan(&rest);
        return concurrently || cs_token_is(object, "schema database system ");
    }
    if (cs_token_is(command, "create drop "))
        return cs_token_is(object, "database tablespace ") ||
               (cs_token_is(object, "unique index ") && has_word(rest, "concurrently "));
    if (cs_token_is(command, "alter ") && cs_token_is(object, "database ")) {
        cs_scan(&rest);
        cs_token action = cs_scan(&rest);
        return cs_token_is(cs_token_is(action, "set with ") ? cs_scan(&rest) : action, "tablespace ");
    }
    return cs_token_is(command, "alter ") &&
           (cs_token_is(object, "system ") ||
            (cs_token_is(object, "table ") && has_word(rest, "concurrently ")));
}

static const char *problem_with(const cs_sql *sql, cs_scanner scanner) {
    scanner.at = sql->start;
    cs_token command = cs_peek(scanner);
    if ((sql->traits & CS_SQL_ALONE) && runs_only_alone(scanner))
        return "this statement cannot run inside a transaction: send it with query";
    if ((sql->traits & (CS_SQL_BEGIN | CS_SQL_ENDS)) ||
        cs_token_is(command, "savepoint release rollback abort "))
        return "an atomic is one whole transaction, so a step cannot begin, end or split it";
    if (cs_token_is(command, "copy "))
        return "COPY cannot run in an atomic: use copy_in or copy_out in a transaction";
    return sql->traits & CS_SQL_SORTS_BY_PARAMETER ? CS_SORTS_BY_PARAMETER : NULL;
}

/* The job's key has the types after the text. */
static void use_counting_form(cs_part *part) {
    cs_pg_job *job = &part->job;
    size_t types_size = job->types ? (size_t)job->count * sizeof *job->types : 0;
    size_t text_size = strlen(part->counting) + 1;
    if (job->types)
        memcpy(part->counting + text_size, job->types, types_size);
    job->own_sql = cs_part_sql(part);
    cs_pg_job_set_key(job, part->counting, text_size + types_size);
    job->traits &= ~(unsigned)CS_SQL_HARMLESS;
}

static cistern_error *read_part(cs_part *part, cs_scanner scanner) {
    cs_sql *sql = &part->read;
    scanner.at = cs_part_sql(part);
    cs_scanner rest = scanner;
    if (!cs_sql_next(&rest, sql))
        return cistern_error_new(CISTERN_INVALID, "it has no statement");
    if (cs_sql_next(&rest, &(cs_sql){0}))
        return cistern_error_new(CISTERN_INVALID, "it has several statements: give each a step of its own");
    const char *problem = problem_with(sql, scanner);
    if (problem)
        return cistern_error_new(CISTERN_INVALID, "%s", problem);
    if ((sql->traits & CS_SQL_ROWS) && sql->last_parameter != (size_t)part->job.count)
        return cistern_error_new(CISTERN_INVALID, "wrong number of parameters: it takes %zu, and has %d%s",
                                 sql->last_parameter, part->job.count,
                                 sql->last_parameter > (size_t)part->job.count
                                     ? " (in Lua, write a last NULL as cistern.null)"
                                     : "");
    part->job.traits = sql->traits;
    if (!part->counting)
        return NULL;
    if ((problem = cs_counting_write(part->counting, scanner, sql, &part->counted)))
        return cistern_error_new(CISTERN_INVALID, "it has an expect, but %s", problem);
    use_counting_form(part);
    return NULL;
}

cistern_error *cs_atomic_read(cs_atomic *atomic, cs_scanner scanner) {
    cs_sql_summary text = {.count = atomic->text.count, .any = CS_SQL_COMMIT, .all = ~0U};
    for (size_t i = 0; i < text.count; i++) {
        cistern_error *refusal = read_part(&atomic->parts[i], scanner);
        if (refusal)
            return cistern_step_error(refusal, i);
        text.any |= atomic->parts[i].job.traits;
        text.all &= atomic->parts[i].job.traits;
    }
    atomic->text = text;
    atomic->scanner = scanner;
    return NULL;
}

bool cs_atomic_conflicted(const cs_pg_job *job) {
    const char *sqlstate = job->error ? cistern_error_detail(job->error, "sqlstate") : NULL;
    const char *outcome = sqlstate ? cistern_error_detail(job->error, "outcome") : NULL;
    return outcome && strcmp(outcome, "rolled_back") == 0 &&
           (strcmp(sqlstate, "40001") == 0 || strcmp(sqlstate, "40P01") == 0);
}
