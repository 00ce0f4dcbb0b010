#include "engine/dispatch.h"

#include "engine/closing.h"
#include "engine/lease.h"
#include "engine/outbox.h"

static void carry_out_locked(cistern_pool *pool, const cs_effect *effect) {
    cs_connection *connection = cs_connection_of(effect->slot);
    switch (effect->kind) {
    case CS_EFFECT_ANSWER: {
        cs_caller *caller = CS_CONTAINER(effect->waiter, cs_caller, waiter);
        cs_take_answer_locked(caller);
        cs_wake_call_locked(&caller->call);
        break;
    }
    case CS_EFFECT_CONNECT:
        connection->pool = pool;
        cs_list_init(&connection->callers);
        cs_list_init(&connection->shareable);
        cs_assign_chore_locked(connection, CS_CHORE_CONNECT);
        break;
    case CS_EFFECT_CHECK:
        cs_assign_chore_locked(connection, CS_CHORE_CHECK);
        break;
    case CS_EFFECT_CLOSE:
        cs_assign_chore_locked(connection, CS_CHORE_CLOSE);
        break;
    case CS_EFFECT_REVOKE:
        cs_revoke_locked(connection, (cs_revocation){effect->reason, CISTERN_CANCELLED, false}, cs_now());
        break;
    }
}

static void check_conditions_locked(cistern_pool *pool) {
    CS_EACH(link, &pool->conditions) {
        cistern_call *call = cs_call_at(link);
        if (((const cs_condition *)call->type)->holds_locked(call)) {
            cs_list_remove(link);
            cs_wake_call_locked(call);
        }
    }
}

void cs_unlock_and_dispatch(cistern_pool *pool) {
    for (cs_effect effect; cs_pool_next_effect(pool->logic, &effect);)
        carry_out_locked(pool, &effect);
    if (pool->closing)
        cs_follow_close_locked(pool);
    check_conditions_locked(pool);
    cs_wake_manager_locked(pool, cs_pool_next_tick(pool->logic));

    cs_outbox outbox;
    cistern_workers *helpers = cs_outbox_take_locked(pool, &outbox);
    cs_unlock(pool);
    cs_outbox_send(&outbox, helpers);
}
