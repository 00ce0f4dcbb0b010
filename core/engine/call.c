#include "engine/call.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/process.h"

static void run(cs_source *source, unsigned causes) {
    cistern_call *call = CS_CONTAINER(source, cistern_call, source);
    call->type->run(call, causes);
}

static _Thread_local const cistern_pool *forbidden;

void cs_forbid_pool(const cistern_pool *pool) {
    forbidden = pool;
}

void *cs_call_new(const cs_call_type *type, cistern_pool *pool, size_t size, size_t extra,
                  cistern_error **error) {
    if (pool && pool == forbidden) {
        cs_fail(error, CISTERN_INVALID, "a pool cannot be used to fetch its own credentials");
        return NULL;
    }
    cs_loop *loop = cs_loop_current(error);
    if (!loop)
        return NULL;
    cistern_call *call = malloc(size + extra);
    if (!call) {
        cs_fail_memory(error);
        return NULL;
    }
    memset(call, 0, size);
    cs_source_add(loop, &call->source, run);
    call->type = type;
    call->pool = pool;
    call->epoch = cs_fork_epoch();
    cs_list_init(&call->link);
    if (pool)
        cistern_pool_pin(pool);
    return call;
}

void cs_call_finish(cistern_call *call, cistern_error *error) {
    cs_source_remove(&call->source);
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
        cs_loop_turn(call->source.loop, true);
}

cistern_error *cistern_call_take_error(cistern_call *call) {
    if (is_inherited(call))
        return cistern_error_new(CISTERN_CANCELLED, "the call belongs to the parent process");
    cistern_error *error = call->error;
    call->error = NULL;
    return error;
}

cistern_result *cistern_call_take_result(cistern_call *call) {
    cistern_result *result = call->result;
    call->result = NULL;
    return result;
}

void cistern_call_free(cistern_call *call) {
    if (!call || is_inherited(call))
        return;
    if (!call->done) {
        call->notify = NULL;
        call->type->abandon(call);
        cs_loop_run_ready();
    }
    if (call->type->dispose)
        call->type->dispose(call);
    if (call->pool)
        cistern_pool_unpin(call->pool);
    if (call->home)
        cistern_pool_unpin(call->home);
    cistern_error_free(call->error);
    cistern_result_free(call->result);
    free(call);
}

bool cs_await(cistern_call *call, cistern_result **result, cistern_error **error) {
    if (!call)
        return false;
    cistern_call_wait(call);
    cistern_error *failure = cistern_call_take_error(call);
    if (result && !failure)
        *result = cistern_call_take_result(call);
    cistern_call_free(call);
    return !failure || cs_fail_with(error, failure);
}
