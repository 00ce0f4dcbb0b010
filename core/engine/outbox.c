#include "engine/outbox.h"

#include <unistd.h>

#include "engine/upkeep.h"
#include "loop/poller.h"
#include "workers/item.h"

/* So that a stream of short chores does not open a bell for each. */
#define STOP_KEPT_FOR CS_SECOND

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

void cs_wake_manager_locked(cistern_pool *pool, cs_time due) {
    if (due < pool->manager_due && pool->threads.helpers) {
        pool->manager_due = due;
        cs_upkeep_schedule_locked(pool, due);
    }
}

void cs_open_stop_locked(cistern_pool *pool) {
    if (pool->threads.stop >= 0 || !pool->threads.helpers)
        return;
    pool->threads.stop = cs_bell_new();
    pool->stop_kept_until = cs_now() + STOP_KEPT_FOR;
    cs_wake_manager_locked(pool, pool->stop_kept_until);
}

/* An addon's end asks for no tick, so a pool that had one keeps the bell until its next. */
cs_time cs_close_unused_stop_locked(cistern_pool *pool, cs_time now) {
    if (pool->threads.stop < 0 || pool->closing || !cs_list_empty(&pool->addons))
        return CS_NEVER;
    if (now >= pool->stop_kept_until && pool->chores > 0)
        pool->stop_kept_until = now + STOP_KEPT_FOR;
    if (now < pool->stop_kept_until)
        return pool->stop_kept_until;
    close(pool->threads.stop);
    pool->threads.stop = -1;
    return CS_NEVER;
}

void cs_add_chore_locked(cistern_pool *pool, cs_chore *chore, void (*run)(cs_chore *)) {
    chore->pool = pool;
    chore->run = run;
    cistern_pool_pin(pool);
    pool->chores++;
    cs_open_stop_locked(pool);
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
    pool->chores--;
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
