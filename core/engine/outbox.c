#include "engine/outbox.h"

#include "loop/poller.h"
#include "workers/item.h"

void cs_wake_call_locked(cistern_call *call) {
    cs_outbox *outbox = &call->pool->outbox;
    cs_loop *loop = cs_source_post(&call->source);
    if (loop && outbox->wake_count < CS_MAX_WAKES)
        outbox->wakes[outbox->wake_count++] = loop;
    else if (loop)
        cs_loop_wake(loop);
}

void cs_wake_calls_locked(cs_link *calls) {
    CS_EACH(link, calls)
        cs_wake_call_locked(cs_call_at(link));
}

/* Rung under the lock, because the manager closes the bell when the pool ends. */
void cs_wake_manager_locked(cistern_pool *pool, cs_time due) {
    if (due < pool->manager_due && pool->threads.bell >= 0) {
        pool->manager_due = due;
        cs_bell_ring(pool->threads.bell);
    }
}

void cs_add_chore_locked(cistern_pool *pool, cs_chore *chore, void (*run)(cs_chore *)) {
    chore->pool = pool;
    chore->run = run;
    cistern_pool_pin(pool);
    cs_list_push_back(&pool->outbox.chores, &chore->link);
}

cistern_workers *cs_outbox_take_locked(cistern_pool *pool, cs_outbox *taken) {
    cs_outbox *outbox = &pool->outbox;
    taken->wake_count = outbox->wake_count;
    for (size_t i = 0; i < outbox->wake_count; i++)
        taken->wakes[i] = outbox->wakes[i];
    outbox->wake_count = 0;
    cs_list_init(&taken->chores);
    cs_list_append(&taken->chores, &outbox->chores);
    cistern_workers *helpers = pool->threads.helpers;
    return helpers && !cs_list_empty(&taken->chores) ? cistern_workers_ref(helpers) : NULL;
}

static void run_chore(cs_work_item *item) {
    cs_chore *chore = CS_CONTAINER(item, cs_chore, item);
    cistern_pool *pool = chore->pool;
    chore->run(chore);
    cistern_pool_unpin(pool);
}

void cs_outbox_send(cs_outbox *taken, cistern_workers *helpers) {
    for (size_t i = 0; i < taken->wake_count; i++)
        cs_loop_wake(taken->wakes[i]);
    for (cs_link *link; (link = cs_list_pop_front(&taken->chores));) {
        cs_work_item *item = &CS_CONTAINER(link, cs_chore, link)->item;
        /* The helpers keep one thread, so posting to them does not fail. */
        if (!helpers || !cs_workers_post(helpers, item, run_chore, NULL))
            run_chore(item);
    }
    if (helpers)
        cistern_workers_unref(helpers);
}
