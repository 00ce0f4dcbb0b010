#include "engine/statement.h"

#include "base/error.h"
#include "engine/completion.h"
#include "engine/lease.h"
#include "engine/sending.h"
#include "engine/upload.h"
#include "pg/atomic.h"
#include "pg/lift.h"

static bool check_settings(const cs_lease *lease, const cistern_view *view, size_t *size,
                           cistern_error **error) {
    if (!cs_overrides_measure(view, size, error))
        return false;
    if (lease && view->read_only && !lease->read_only)
        return cs_fail(error, CISTERN_INVALID, "a lease is read_only only if it was acquired so");
    if (!lease || *size == 0)
        return true;
    *size = 0;
    return (lease->overrides && lease->overrides->hash == cs_overrides_hash(view)) ||
           cs_fail(error, CISTERN_INVALID, "a lease keeps the settings that it was acquired with");
}

cs_statement *cs_statement_new(const cs_call_type *type, cistern_pool *pool, cs_lease *lease,
                               const cistern_view *view, const cistern_request *request,
                               cistern_error **error) {
    cs_lifted lifted;
    const cistern_request *given = request;
    bool only_plain = !lease && (request->flags & CISTERN_ONLY_PLAIN);
    if (only_plain && request->verb == CISTERN_SCRIPT && request->sql && cs_lift_literals(given, &lifted))
        request = &lifted.request;
    size_t job_size, settings_size;
    cistern_error *failure = NULL;
    bool atomic = request->verb == CISTERN_ATOMIC;
    if (!(atomic ? cs_atomic_measure : cs_pg_job_measure)(request, &job_size, &failure) ||
        !check_settings(lease, view, &settings_size, &failure)) {
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    cs_statement *statement =
        cs_call_new(type, pool, sizeof *statement, settings_size + job_size + cs_caller_measure(view), error);
    if (!statement)
        return NULL;
    char *memory = (char *)(statement + 1) + settings_size;
    cs_caller_init(&statement->caller, view, memory + job_size);
    if (!atomic) {
        cs_pg_job_init(&statement->job, request, memory);
    } else if ((failure = cs_atomic_init(&statement->job, request, memory))) {
        cs_call_finish(&statement->caller.call, NULL);
        cistern_call_free(&statement->caller.call);
        cs_fail_with(error, cs_error_set(failure, "outcome", "not_sent"));
        return NULL;
    }
    const cs_pg_job *job = &statement->job;
    if (job->sql) {
        const cs_shape *shape =
            request != given
                ? cs_shape_of(given->sql, ~job->hash)
                : cs_shape_of(job->atomic ? cs_part_sql(job->atomic->parts) : job->sql, job->hash);
        cs_caller_name_statement(&statement->caller, shape);
        statement->shape = shape->hash;
        statement->has_whole_shape = shape->is_whole;
    }
    statement->job.overrides = lease ? lease->overrides : cs_overrides_init(view, statement + 1);
    statement->job.on_lease = lease != NULL;
    statement->job.read_only = lease ? lease->read_only : view->read_only;
    statement->is_bulky = job_size >= CS_BULKY;
    /* A cached statement may have to be sent twice. */
    statement->job.uncached = view->no_cache || statement->is_bulky;
    statement->lease = lease;
    statement->group_size = 1;
    statement->patient = request->flags & CISTERN_PATIENT;
    statement->only_plain = only_plain;
    statement->is_lifted = request != given;
    statement->all_notices = request->flags & CISTERN_ALL_NOTICES;
    statement->query_timeout = cs_from_seconds(view->query_timeout);
    return statement;
}

static cistern_error *timeout_error(const cs_statement *statement) {
    cs_time allowed = cs_earlier(statement->query_timeout, statement->caller.deadline - statement->sent_at);
    return cistern_error_new(CISTERN_QUERY_TIMEOUT, "the statement timed out after %.3g s, at its %s",
                             cs_to_seconds(allowed),
                             allowed < statement->query_timeout ? "deadline" : "query_timeout");
}

static bool renew_timeout(cs_statement *statement) {
    cs_caller *caller = &statement->caller;
    if (caller->connection->upload && statement->patient && cs_upload_has_moved(caller->connection))
        caller->connection->stirred_at = cs_now();
    cs_time due =
        cs_earlier(cs_after(caller->connection->stirred_at, statement->query_timeout), caller->deadline);
    if (!statement->patient || due <= cs_now())
        return false;
    cs_source_expire_at(&caller->call.source, due);
    return true;
}

static void expire(cs_statement *statement) {
    cs_time due = cs_statement_due(statement);
    if (statement->boarded)
        cs_statement_stop_late(statement);
    else if (cs_now() >= due && !renew_timeout(statement))
        cs_statement_stop(statement, timeout_error(statement));
    else if (statement->group_size > 1 && !cs_statement_ask_again(statement))
        cs_source_expire_at(&statement->caller.call.source, due);
}

void cs_statement_wake(cs_statement *statement, unsigned causes) {
    cs_caller *caller = &statement->caller;
    cs_lock(caller->call.pool);
    cs_revocation revoked = caller->connection->revoked;
    cs_unlock(caller->call.pool);
    if (revoked.reason)
        cs_statement_stop(
            statement, cistern_error_new(revoked.code, "the connection was taken back: %s", revoked.reason));
    else if (caller->connection->upload && cs_upload_is_over(caller->connection))
        cs_statement_follow_upload(statement);
    else if (causes & CS_SOURCE_EXPIRED)
        expire(statement);
}
