#include "engine/checkout.h"

#include "engine/dispatch.h"

/* A pool with no manager has its ticks from the caller. */
#define INLINE_TICK (50 * CS_MILLISECOND)

static void ask_locked(cs_caller *caller, cs_time now) {
    cistern_pool *pool = caller->call.pool;
    caller->waiter.deadline = caller->deadline;
    caller->state = CS_CALLER_QUEUED;
    if (cs_pool_acquire(pool->logic, &caller->waiter, now))
        cs_take_answer_locked(caller);
    else if (caller->past_max && cs_pool_count(pool->logic, CS_SLOT_CONNECTING) == 0)
        cs_pool_probe(pool->logic, now);
}

static void withdraw_locked(cs_caller *caller, bool timed_out, cs_time now) {
    cs_pool_withdraw(caller->call.pool->logic, &caller->waiter, timed_out, now);
    caller->state = CS_CALLER_REFUSED;
}

cs_caller_state cs_check_out_locked(cs_caller *caller, cs_time now) {
    cistern_pool *pool = caller->call.pool;
    if (caller->state == CS_CALLER_NEW)
        ask_locked(caller, now);
    else if (caller->state == CS_CALLER_QUEUED && now >= caller->waiter.deadline)
        withdraw_locked(caller, true, now);
    else if (!pool->started)
        cs_pool_tick(pool->logic, now);
    if (caller->state == CS_CALLER_QUEUED)
        cs_source_expire_at(&caller->call.source, cs_earlier(caller->waiter.deadline,
                                                             pool->started ? CS_NEVER : now + INLINE_TICK));
    return caller->state;
}

/* Nothing was sent, so the caller can have another connection and be none the wiser. */
bool cs_replace_if_dead(cs_caller *caller, cs_time now) {
    cistern_pool *pool = caller->call.pool;
    if (cs_looks_alive(caller->connection, now))
        return false;
    cs_lock(pool);
    cs_unhold_locked(caller);
    caller->state = CS_CALLER_QUEUED;
    if (cs_pool_retry(pool->logic, &caller->waiter, true, now))
        cs_take_answer_locked(caller);
    cs_unlock_and_dispatch(pool);
    return true;
}

bool cs_withdraw(cs_caller *caller) {
    cs_lock(caller->call.pool);
    if (caller->state == CS_CALLER_QUEUED)
        withdraw_locked(caller, false, cs_now());
    caller->state = caller->state == CS_CALLER_NEW ? CS_CALLER_REFUSED : caller->state;
    bool refused = caller->state == CS_CALLER_REFUSED;
    cs_unlock_and_dispatch(caller->call.pool);
    return refused;
}
