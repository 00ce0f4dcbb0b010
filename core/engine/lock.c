/* Leaving a pool's lock: the one place where the logic's decisions turn into wake-ups and chores. */
#include "engine/engine.h"
#include "loop/poller.h"

void cs_post_locked(cistern_pool *pool, cistern_call *call) {
    cs_loop *loop = cs_task_post(&call->task);
    if (loop && pool->wake_count < CS_MAX_WAKES)
        pool->wakes[pool->wake_count++] = loop;
    else if (loop)
        cs_loop_wake(loop);
}

void cs_assign_locked(cs_connection *connection, cs_chore chore) {
    connection->chore = chore;
    connection->pool->pins++;
    cs_list_push_back(&connection->pool->chores, &connection->chore_link);
}

/* Rung under the lock, because the manager closes the bell when the pool ends. */
void cs_wake_manager_locked(cistern_pool *pool, cs_time due) {
    if (due < pool->manager_due && pool->bell >= 0) {
        pool->manager_due = due;
        cs_bell_ring(pool->bell);
    }
}

size_t cs_slot_count_locked(const cistern_pool *pool) {
    size_t count = 0;
    for (cs_slot_state state = 0; state < CS_SLOT_STATES; state++)
        count += cs_pool_count(pool->logic, state);
    return count;
}

static void carry_out_locked(cistern_pool *pool, const cs_effect *effect) {
    cs_connection *connection = cs_connection_of(effect->slot);
    switch (effect->kind) {
    case CS_EFFECT_ANSWER: {
        cistern_call *call = CS_CONTAINER(effect->waiter, cistern_call, waiter);
        cs_take_answer_locked(call);
        cs_post_locked(pool, call);
        break;
    }
    case CS_EFFECT_CONNECT:
        connection->pool = pool;
        cs_list_init(&connection->calls);
        cs_list_init(&connection->shelf);
        cs_assign_locked(connection, CS_CHORE_CONNECT);
        break;
    case CS_EFFECT_CHECK:
        cs_assign_locked(connection, CS_CHORE_CHECK);
        break;
    case CS_EFFECT_CLOSE:
        cs_assign_locked(connection, CS_CHORE_CLOSE);
        break;
    case CS_EFFECT_REVOKE:
        cs_revoke_locked(connection, (cs_revocation){effect->reason, CISTERN_CANCELLED, false}, cs_now());
        break;
    }
}

/* A budget's member and the types of a last result still need a connection after the callers have gone. */
static bool lingers_locked(const cistern_pool *pool) {
    return !pool->forced && (pool->member || pool->lingerers > 0);
}

void cs_follow_lingering_locked(cistern_pool *pool) {
    cs_pool_linger(pool->logic, lingers_locked(pool), cs_now());
}

static void follow_closing_locked(cistern_pool *pool) {
    bool serves =
        cs_pool_waiting(pool->logic) > 0 || (cs_pool_count(pool->logic, CS_SLOT_BUSY) > 0 && !pool->forced);
    if (pool->ended || serves || lingers_locked(pool))
        return;
    if (!pool->stopping && pool->stop >= 0)
        cs_bell_ring(pool->stop);
    pool->stopping = true;
    pool->ended = cs_slot_count_locked(pool) == 0 && cs_list_empty(&pool->listeners);
    if (pool->ended)
        cs_wake_manager_locked(pool, 0);
}

static void send_off(cs_link *chores, cistern_workers *helpers) {
    for (cs_link *link; (link = cs_list_pop_front(chores));) {
        cs_job *job = &CS_CONTAINER(link, cs_connection, chore_link)->job;
        /* The helpers keep one thread, so posting fails only for a pool that was never started. */
        if (!helpers || !cs_workers_post(helpers, job, cs_run_chore, NULL))
            cs_run_chore(job);
    }
    if (helpers)
        cistern_workers_unref(helpers);
}

void cs_unlock(cistern_pool *pool) {
    if (pool->closing && !pool->ended)
        cs_follow_lingering_locked(pool);
    for (cs_effect effect; cs_pool_next_effect(pool->logic, &effect);)
        carry_out_locked(pool, &effect);
    if (pool->closing)
        follow_closing_locked(pool);
    if (!cs_list_empty(&pool->watchers)) {
        CS_EACH(link, &pool->watchers) {
            cistern_call *call = CS_CONTAINER(link, cistern_call, link);
            if (cs_watcher_is_answered_locked(call)) {
                cs_list_remove(link);
                cs_post_locked(pool, call);
            }
        }
    }
    cs_wake_manager_locked(pool, cs_pool_next_tick(pool->logic));

    cs_loop *wakes[CS_MAX_WAKES];
    size_t wake_count = pool->wake_count;
    for (size_t i = 0; i < wake_count; i++)
        wakes[i] = pool->wakes[i];
    pool->wake_count = 0;
    cs_link chores;
    cs_list_init(&chores);
    for (cs_link *link; (link = cs_list_pop_front(&pool->chores));)
        cs_list_push_back(&chores, link);
    bool has_chores = !cs_list_empty(&chores), unpinned = pool->pins == 0;
    cistern_workers *helpers = has_chores && pool->helpers ? cistern_workers_ref(pool->helpers) : NULL;
    pthread_mutex_unlock(&pool->lock);

    for (size_t i = 0; i < wake_count; i++)
        cs_loop_wake(wakes[i]);
    if (has_chores)
        send_off(&chores, helpers);
    if (unpinned)
        cs_destroy(pool);
}

void cs_unlock_and_settle(cistern_pool *pool) {
    cs_unlock(pool);
    cs_loop_run_ready();
}
