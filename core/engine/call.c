/* What every call has in common, and the blocking functions made of calls. */
#include <stdlib.h>

#include "base/error.h"
#include "base/process.h"
#include "engine/engine.h"

bool cs_call_init(cistern_call *call, void (*run)(cs_task *, unsigned), void (*abandon)(cistern_call *),
                  cistern_error **error) {
    cs_loop *loop = cs_loop_current(error);
    if (!loop)
        return false;
    cs_task_add(loop, &call->task, run);
    call->epoch = cs_fork_epoch();
    call->abandon = abandon;
    call->deadline = CS_NEVER;
    cs_list_init(&call->link);
    return true;
}

cistern_call *cs_call_new(size_t extra, void (*run)(cs_task *, unsigned), void (*abandon)(cistern_call *),
                          cistern_error **error) {
    cistern_call *call = malloc(sizeof *call + extra);
    if (!call) {
        cs_fail_memory(error);
        return NULL;
    }
    *call = (cistern_call){0};
    if (cs_call_init(call, run, abandon, error))
        return call;
    free(call);
    return NULL;
}

void cs_call_finish(cistern_call *call, cistern_error *error) {
    cs_task_remove(&call->task);
    call->error = error;
    call->done = true;
    if (call->notify)
        call->notify(call->notify_context);
}

/* One that was under way at a fork goes on in the parent. */
static bool is_inherited(const cistern_call *call) {
    return !call->done && call->epoch != cs_fork_epoch();
}

bool cistern_call_done(const cistern_call *call) {
    return call->done || is_inherited(call);
}

void cistern_call_notify(cistern_call *call, void (*notify)(void *context), void *context) {
    call->notify = notify;
    call->notify_context = context;
}

void cistern_call_wait(cistern_call *call) {
    while (!cistern_call_done(call))
        cs_loop_turn(call->task.loop, true);
}

cistern_error *cistern_call_take_error(cistern_call *call) {
    if (is_inherited(call))
        return cistern_error_new(CISTERN_CANCELLED, "the call belongs to the parent process");
    cistern_error *error = call->error;
    call->error = NULL;
    return error;
}

cistern_result *cistern_call_take_result(cistern_call *call) {
    cistern_result *result = call->done ? call->job.result : NULL;
    if (result)
        call->job.result = NULL;
    return result;
}

cistern_conn *cistern_call_take_conn(cistern_call *call) {
    cistern_conn *lease = call->done && call->acquiring ? call->lease : NULL;
    if (lease)
        call->lease = NULL;
    return lease;
}

void cistern_call_free(cistern_call *call) {
    if (!call || is_inherited(call))
        return;
    if (!call->done) {
        call->notify = NULL;
        call->abandon(call);
        cs_loop_run_ready();
    }
    if (call->lingers && call->epoch == cs_fork_epoch()) {
        cs_lock(call->pool);
        call->pool->lingerers--;
        call->pool->pins--;
        cs_unlock_and_settle(call->pool);
    }
    cistern_release(cistern_call_take_conn(call));
    cistern_error_free(call->error);
    cs_pg_job_reset(&call->job);
    free(call);
}

void cistern_call_time_out(cistern_call *call) {
    if (cistern_call_done(call) || !(call->has_job || call->acquiring))
        return;
    cs_lock(call->pool);
    call->deadline = call->waiter.deadline = cs_now();
    cs_unlock(call->pool);
    cs_task_expire_at(&call->task, call->deadline);
}

bool cs_await(cistern_call *call, cistern_result **result, cistern_error **error) {
    if (!call)
        return false;
    cistern_call_wait(call);
    cistern_error *failure = cistern_call_take_error(call);
    if (result)
        *result = cistern_call_take_result(call);
    cistern_call_free(call);
    return !failure || cs_fail_with(error, failure);
}

cistern_result *cistern_query(cistern_pool *pool, const cistern_view *view, const char *sql,
                              const cistern_param *params, size_t count, cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .sql = sql, .params = params, .count = count);
    cistern_result *result = NULL;
    cs_await(cistern_call_pool(pool, view, &request, error), &result, error);
    return result;
}

cistern_result *cistern_conn_query(cistern_conn *conn, const cistern_view *view, const char *sql,
                                   const cistern_param *params, size_t count, cistern_error **error) {
    cistern_request request = CISTERN_INIT(cistern_request, .sql = sql, .params = params, .count = count);
    cistern_result *result = NULL;
    cs_await(cistern_call_conn(conn, view, &request, error), &result, error);
    return result;
}

bool cistern_pool_wait_ready(cistern_pool *pool, double timeout, cistern_error **error) {
    return cs_await(cistern_call_ready(pool, timeout, error), NULL, error);
}

bool cistern_pool_close(cistern_pool *pool, double timeout, cistern_error **error) {
    return cs_await(cistern_call_close(pool, timeout, error), NULL, error);
}
