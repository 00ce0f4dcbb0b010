/* Calls that wait for the whole pool: until it is ready, has closed, or has undone a lease's work. */
#include "base/error.h"
#include "engine/engine.h"

/* After its deadline, a close gives the connections that it stopped this long to go. */
#define CLOSE_GRACE (50 * CS_MILLISECOND)

static cistern_error *readiness_locked(cistern_pool *pool) {
    if (pool->closing)
        return cistern_error_new(CISTERN_CLOSED, "pool '%s' is closed", pool->name);
    if (cs_is_ready_locked(pool))
        return NULL;
    cistern_stats stats = {.size = sizeof stats};
    cs_pool_stats(pool->logic, &stats, cs_now());
    if (*stats.last_error)
        return cistern_error_new(CISTERN_UNAVAILABLE, "pool '%s' is not ready: %s", pool->name,
                                 stats.last_error);
    return cistern_error_new(CISTERN_TIMEOUT, "pool '%s' is not ready: %lld of %lld connections are open",
                             pool->name, (long long)stats.idle + stats.busy, (long long)stats.min);
}

static cistern_error *closure_locked(const cistern_pool *pool) {
    if (pool->interrupted == 0)
        return NULL;
    return cistern_error_new(CISTERN_TIMEOUT,
                             "pool '%s' is closed, but its timeout ran out: %zu callers were stopped",
                             pool->name, pool->interrupted);
}

static bool is_undoing_locked(const cistern_pool *pool, uint64_t id) {
    static const cs_slot_state states[] = {CS_SLOT_BUSY, CS_SLOT_CLEANING, CS_SLOT_CLOSING};
    for (size_t i = 0; i < CS_COUNT(states); i++) {
        CS_EACH(link, cs_pool_slots(pool->logic, states[i])) {
            const cs_connection *connection = cs_connection_at(link);
            if (connection->slot.id == id)
                return states[i] != CS_SLOT_BUSY || connection->recovering;
        }
    }
    return false;
}

bool cs_watcher_is_answered_locked(const cistern_call *call) {
    const cistern_pool *pool = call->pool;
    if (call->awaits_undoing)
        return !is_undoing_locked(pool, call->awaits_undoing);
    return call->awaits_ready ? pool->closing || cs_is_ready_locked(pool) : pool->ended;
}

static cistern_error *answer_locked(const cistern_call *call) {
    if (!call->awaits_undoing)
        return call->awaits_ready ? readiness_locked(call->pool) : closure_locked(call->pool);
    return cs_list_empty(&call->link) ? NULL : cistern_error_new(CISTERN_PENDING, "the rollback is not over");
}

static void end_watch(cistern_call *call) {
    cistern_pool *pool = call->pool;
    cs_lock(pool);
    cistern_error *error = answer_locked(call);
    cs_list_remove(&call->link);
    pool->pins--;
    cs_unlock(pool);
    cs_call_finish(call, error);
}

static void run(cs_task *task, unsigned causes) {
    cistern_call *call = CS_CONTAINER(task, cistern_call, task);
    if (call->awaits_ready || call->awaits_undoing || (causes & CS_TASK_POSTED) || call->retried) {
        end_watch(call);
        return;
    }
    cs_time now = cs_now();
    call->retried = true;
    cs_task_expire_at(task, now + CLOSE_GRACE);
    cs_lock(call->pool);
    cs_force_close_locked(call->pool, now);
    cs_unlock(call->pool);
}

static cistern_call *watch(cistern_pool *pool, bool ready, uint64_t undoing, cs_time deadline,
                           cistern_error **error) {
    cistern_call *call = cs_call_new(0, run, end_watch, error);
    if (!call)
        return NULL;
    call->pool = pool;
    call->awaits_ready = ready;
    call->awaits_undoing = undoing;
    cs_task_expire_at(&call->task, deadline);
    cs_lock(pool);
    pool->pins++;
    cs_list_push_back(&pool->watchers, &call->link);
    cs_unlock_and_settle(pool);
    return call;
}

cistern_call *cistern_call_ready(cistern_pool *pool, double timeout, cistern_error **error) {
    if (!cs_ensure_started(pool, error))
        return NULL;
    if (pool->started)
        return watch(pool, true, 0, cs_after(cs_now(), cs_from_seconds(timeout)), error);
    /* With no threads it keeps no connection, so being able to open one is all that there is to know. */
    cistern_view view = CISTERN_INIT(cistern_view, .acquire_timeout = timeout, .internal = true);
    return cistern_call_pool(pool, &view, &CISTERN_INIT(cistern_request, .sql = ""), error);
}

cistern_call *cistern_call_close(cistern_pool *pool, double timeout, cistern_error **error) {
    cs_time deadline = cs_after(cs_now(), cs_from_seconds(timeout));
    cs_begin_close(pool, deadline);
    return watch(pool, false, 0, deadline, error);
}

cistern_call *cistern_call_undone(cistern_pool *pool, uint64_t id, double timeout, cistern_error **error) {
    return watch(pool, false, id ? id : UINT64_MAX, cs_after(cs_now(), cs_from_seconds(timeout)), error);
}
