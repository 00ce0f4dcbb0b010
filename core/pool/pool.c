/* Making a pool, handing out its effects, and the order in which it rebalances after a change. */
#include <stdlib.h>

#include "base/error.h"
#include "pool/state.h"

/* SplitMix64. */
double cs_random(cs_pool *pool) {
    uint64_t bits = pool->random += 0x9E3779B97F4A7C15U;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return (double)((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

static void start_afresh(cs_pool *pool, uint64_t seed, cs_time now) {
    for (int state = 0; state < CS_SLOT_STATES; state++) {
        cs_list_init(&pool->slots[state]);
        pool->counts[state] = 0;
    }
    cs_list_init(&pool->effects);
    cs_list_init(&pool->answers);
    cs_queue_init(&pool->queue);
    cs_kinds_init(&pool->kinds);
    cs_works_init(&pool->works);
    cs_keys_init(&pool->keys);
    cs_clients_init(pool);
    pool->growth = (cs_growth){0};
    pool->stats = (cistern_stats){0};
    pool->random = seed;
    pool->now = pool->due = now;
    pool->doubted_at = pool->swept_at = -CS_NEVER;
    pool->sweep_at = pool->replace_at = CS_NEVER;
    pool->started = pool->lingering = false;
    pool->peak = pool->internal_busy = 0;
}

cs_pool *cs_pool_new(const cistern_options *options, size_t slot_size, const cs_event_sink *sink,
                     uint64_t seed, cs_time now, cistern_error **error) {
    cs_pool *pool = cs_allocate(sizeof *pool, error);
    if (!pool)
        return NULL;
    pool->slot_size = slot_size > sizeof(cs_slot) ? slot_size : sizeof(cs_slot);
    if (sink)
        pool->sink = *sink;
    start_afresh(pool, seed, now);
    if (cs_pool_configure(pool, options, now, error))
        return pool;
    cs_pool_free(pool);
    return NULL;
}

/* It touches no waiter or slot, since those of a forked child are the parent's. */
static void free_accounts(cs_pool *pool) {
    cs_lines_free(&pool->queue);
    cs_table_free(&pool->clients.table);
    cs_tallies_free(&pool->kinds);
    cs_table_free(&pool->kinds.table);
    cs_table_free(&pool->works.table);
    cs_table_free(&pool->keys.table);
}

void cs_pool_free(cs_pool *pool) {
    if (!pool)
        return;
    for (int state = 0; state < CS_SLOT_STATES; state++)
        CS_EACH(link, &pool->slots[state])
            free(CS_SLOT_OF(link));
    free_accounts(pool);
    cs_rulebook_free(&pool->clients.book);
    cs_layers_free(&pool->layers);
    free(pool);
}

void cs_pool_forget(cs_pool *pool, uint64_t seed, cs_time now) {
    free_accounts(pool);
    start_afresh(pool, seed, now);
    pool->layers.outside = 0;
    pool->layers.budgeted = false; /* the share was the parent's */
    pool->layers.fleet = (cs_fleet){0};
    pool->settings.limit = 0;
    cs_layers_apply(pool, "configure", NULL, false);
}

void cs_rebalance(cs_pool *pool) {
    cs_serve_internal(pool);
    cs_slots_trim(pool);
    cs_serve(pool);
    if (pool->closing || pool->transient)
        cs_slots_trim(pool); /* the last waiter may just have gone */
    int64_t soon_free = cs_slots_check(pool);
    if (pool->started || cs_demand(pool) > 0 || pool->growth.probe_wanted)
        cs_growth_plan(pool, soon_free);
    pool->stats.warmed |= pool->started && cs_pool_ready(pool);
}

void cs_pool_tick(cs_pool *pool, cs_time now) {
    cs_advance(pool, now);
    pool->started = true;
    pool->due = CS_NEVER;
    cs_layers_tick(pool);
    cs_slots_tick(pool);
    cs_growth_tick(pool);
    cs_rebalance(pool);
}

cs_time cs_pool_next_tick(const cs_pool *pool) {
    return pool->due;
}

bool cs_pool_next_effect(cs_pool *pool, cs_effect *effect) {
    cs_link *link = cs_list_pop_front(&pool->answers);
    if (link) {
        *effect = (cs_effect){
            .kind = CS_EFFECT_ANSWER, .waiter = CS_WAITER_OF(link), .slot = CS_WAITER_OF(link)->slot};
        return true;
    }
    link = cs_list_pop_front(&pool->effects);
    if (!link)
        return false;
    static const cs_effect_kind implied[CS_SLOT_STATES] = {
        [CS_SLOT_CONNECTING] = CS_EFFECT_CONNECT,
        [CS_SLOT_BUSY] = CS_EFFECT_REVOKE,
        [CS_SLOT_CHECKING] = CS_EFFECT_CHECK,
        [CS_SLOT_CLOSING] = CS_EFFECT_CLOSE,
    };
    cs_slot *slot = CS_CONTAINER(link, cs_slot, effect);
    *effect = (cs_effect){.kind = implied[slot->state], .slot = slot};
    if (effect->kind == CS_EFFECT_REVOKE)
        effect->reason = "its client broke a rule that says to revoke";
    return true;
}

void cs_pool_set_transient(cs_pool *pool, bool transient, cs_time now) {
    cs_advance(pool, now);
    pool->transient = transient;
    cs_rebalance(pool);
}

void cs_pool_pause(cs_pool *pool, bool paused, cs_time now) {
    cs_advance(pool, now);
    if (pool->paused && !paused) {
        /* What happened during the pause says nothing about what follows it. */
        cs_growth_retry(pool);
        CS_EACH(link, &pool->queue.arrivals)
            cs_line_restart_clock(CS_WAITER_OF(link)->line, pool->now);
    }
    pool->paused = paused && !pool->closing;
    cs_rebalance(pool);
}

void cs_pool_linger(cs_pool *pool, bool linger, cs_time now) {
    cs_advance(pool, now);
    pool->lingering = linger;
    cs_rebalance(pool);
}

void cs_pool_hasten(cs_pool *pool, cs_time now) {
    cs_advance(pool, now);
    pool->hasty = true;
    cs_rebalance(pool);
}

void cs_pool_close(cs_pool *pool, bool force, cs_time now) {
    cs_advance(pool, now);
    pool->closing = true;
    pool->paused = false;
    pool->lingering &= !force;
    if (force)
        cs_refuse_all(pool, cs_error_closed);
    cs_rebalance(pool);
}
