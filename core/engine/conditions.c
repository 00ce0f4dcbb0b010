/* Three types of call, which wait until the pool is ready, has closed, or has undone a lease's work. */
#include "engine/closing.h"
#include "engine/connection.h"
#include "engine/dispatch.h"
#include "engine/lifecycle.h"
#include "engine/routing.h"

/* After its deadline, a close gives the connections that it stopped this long to go. */
#define CLOSE_GRACE (50 * CS_MILLISECOND)

typedef struct {
    cistern_call call;
    uint64_t id;   /* of the connection whose work is being undone */
    bool in_grace; /* of a close */
} pool_call;

/* What held when the call was woken may have changed by the time that it runs. */
static bool has_held_locked(const cistern_call *call) {
    return cs_list_empty(&call->link);
}

static void end(cistern_call *call) {
    cs_lock(call->pool);
    cistern_error *error = ((const cs_condition *)call->type)->outcome_locked(call);
    cs_list_remove(&call->link);
    cs_unlock(call->pool);
    cs_call_finish(call, error);
}

static void run(cistern_call *call, unsigned causes) {
    (void)causes;
    end(call);
}

static cistern_call *begin(const cs_condition *type, cistern_pool *pool, uint64_t id, double timeout,
                           cistern_error **error) {
    pool_call *self = cs_call_new(&type->call, pool, sizeof *self, 0, error);
    if (!self)
        return NULL;
    cistern_call *call = &self->call;
    self->id = id;
    cs_source_expire_at(&call->source, cs_after(cs_now(), cs_from_seconds(timeout)));
    cs_lock(pool);
    cs_list_push_back(&pool->conditions, &call->link);
    cs_unlock_and_dispatch(pool);
    cs_loop_run_ready();
    return call;
}

/* ---- Ready ---- */

static bool is_ready_or_closing_locked(const cistern_call *call) {
    return call->pool->closing ||
           (cs_pool_ready(call->pool->logic) && cs_replicas_are_known_locked(call->pool));
}

static cistern_error *readiness_locked(const cistern_call *call) {
    const cistern_pool *pool = call->pool;
    if (pool->closing)
        return cistern_error_new(CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    if (has_held_locked(call) || cs_pool_ready(pool->logic))
        return NULL;
    cistern_stats stats = {.size = sizeof stats};
    cs_pool_stats(pool->logic, &stats, cs_now());
    const char *cause = *stats.last_error ? stats.last_error : cs_pool_held(pool->logic);
    if (cause)
        return cistern_error_new(CISTERN_UNAVAILABLE, "pool '%s' is not ready: %s", pool->name, cause);
    return cistern_error_new(CISTERN_TIMEOUT, "pool '%s' is not ready: %lld of %lld connections are open",
                             pool->name, (long long)stats.idle + stats.busy, (long long)stats.min);
}

static const cs_condition ready_type = {
    {CS_EXTENDS_CALL, run, end, NULL}, is_ready_or_closing_locked, readiness_locked};

cistern_call *cistern_call_ready(cistern_pool *pool, double timeout, cistern_error **error) {
    if (!cistern_pool_start(pool, error))
        return NULL;
    if (pool->started)
        return begin(&ready_type, pool, 0, timeout, error);
    /* With no threads it keeps no connection, so being able to open one is all that there is to know. */
    cistern_view view = CISTERN_INIT(cistern_view, .acquire_timeout = timeout, .internal = true);
    return cistern_call_pool(pool, &view, &CISTERN_INIT(cistern_request, .sql = ""), error);
}

bool cistern_pool_wait_ready(cistern_pool *pool, double timeout, cistern_error **error) {
    return cs_await(cistern_call_ready(pool, timeout, error), NULL, error);
}

/* ---- Closed ---- */

static bool has_ended_locked(const cistern_call *call) {
    return call->pool->close.ended;
}

static cistern_error *closure_locked(const cistern_call *call) {
    const cistern_pool *pool = call->pool;
    if (pool->close.interrupted == 0)
        return NULL;
    return cistern_error_new(CISTERN_TIMEOUT,
                             "pool '%s' is closed, but its timeout ran out: %zu callers were stopped",
                             pool->name, pool->close.interrupted);
}

static void run_close(cistern_call *call, unsigned causes) {
    pool_call *self = (pool_call *)call;
    if ((causes & CS_SOURCE_POSTED) || self->in_grace) {
        end(call);
        return;
    }
    cs_time now = cs_now();
    self->in_grace = true;
    cs_source_expire_at(&call->source, now + CLOSE_GRACE);
    cs_lock(call->pool);
    cs_force_close_locked(call->pool, now);
    cs_unlock_and_dispatch(call->pool);
}

static const cs_condition close_type = {
    {CS_EXTENDS_CALL, run_close, end, NULL}, has_ended_locked, closure_locked};

cistern_call *cistern_call_close(cistern_pool *pool, double timeout, cistern_error **error) {
    cs_begin_close(pool, cs_after(cs_now(), cs_from_seconds(timeout)));
    return begin(&close_type, pool, 0, timeout, error);
}

bool cistern_pool_close(cistern_pool *pool, double timeout, cistern_error **error) {
    return cs_await(cistern_call_close(pool, timeout, error), NULL, error);
}

/* ---- Undone ---- */

static bool is_undone_locked(const cistern_call *call) {
    const cs_connection *connection = cs_find_connection_locked(call->pool, ((const pool_call *)call)->id);
    return !connection || !(connection->recovering || connection->slot.state == CS_SLOT_CLEANING ||
                            connection->slot.state == CS_SLOT_CLOSING);
}

static cistern_error *undoing_locked(const cistern_call *call) {
    return has_held_locked(call) ? NULL : cistern_error_new(CISTERN_PENDING, "the rollback is not over");
}

static const cs_condition undone_type = {{CS_EXTENDS_CALL, run, end, NULL}, is_undone_locked, undoing_locked};

cistern_call *cistern_call_undone(cistern_pool *pool, uint64_t id, double timeout, cistern_error **error) {
    return begin(&undone_type, pool, id, timeout, error);
}
