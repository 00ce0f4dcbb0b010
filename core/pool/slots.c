/* A connection's states, its checks and its retirement. Only cs_slot_move changes a state. */
#include <stdlib.h>

#include "pool/state.h"

/* A check or a cleanup that takes longer than this is no longer counted on. */
#define SLOW_CHECK (200 * CS_MILLISECOND)
#define SLOW_CLEANUP (100 * CS_MILLISECOND)
/* However many connections break, the idle ones are checked together no more often than this. */
#define SWEEP_GAP (250 * CS_MILLISECOND)
#define LIFETIME_JITTER 0.25
#define OVERDUE_GAP CS_SECOND
#define REPLACE_WITHIN (5 * CS_SECOND)
#define LONGEST_REPLACE_GAP (250 * CS_MILLISECOND)

/* ---- States ---- */

void cs_slot_move(cs_pool *pool, cs_slot *slot, cs_slot_state state) {
    cs_link *list = &pool->slots[state], *before = list;
    cs_list_remove(&slot->link);
    if (!cs_list_empty(&slot->effect))
        cs_list_remove(&slot->effect);
    if (state == CS_SLOT_IDLE)
        for (before = list->next; before != list && CS_SLOT_OF(before)->since > slot->since;)
            before = before->next;
    cs_list_push_back(before, &slot->link);
    pool->counts[slot->state]--;
    pool->counts[state]++;
    slot->state = state;
    slot->entered = pool->now;
    if (state == CS_SLOT_CONNECTING || state == CS_SLOT_CHECKING || state == CS_SLOT_CLOSING)
        cs_list_push_back(&pool->effects, &slot->effect);
}

cs_slot *cs_slot_open(cs_pool *pool) {
    cs_slot *slot = calloc(1, pool->slot_size);
    if (!slot)
        return NULL;
    cs_list_init(&slot->link);
    cs_list_init(&slot->effect);
    cs_list_init(&slot->sharers);
    slot->id = ++pool->last_id;
    slot->born = slot->since = pool->now;
    slot->lifetime_share = 1 - LIFETIME_JITTER * cs_random(pool);
    pool->counts[slot->state]++;
    cs_slot_move(pool, slot, CS_SLOT_CONNECTING);
    return slot;
}

void cs_slot_free(cs_pool *pool, cs_slot *slot) {
    cs_list_remove(&slot->link);
    cs_list_remove(&slot->effect);
    pool->counts[slot->state]--;
    free(slot);
}

void cs_slot_close(cs_pool *pool, cs_slot *slot, cistern_close_reason reason) {
    slot->close_reason = reason;
    cs_slot_move(pool, slot, CS_SLOT_CLOSING);
}

void cs_pool_closed(cs_pool *pool, cs_slot *slot, cs_time now) {
    cs_advance(pool, now);
    pool->stats.closed++;
    pool->stats.closed_by[slot->close_reason]++;
    cs_slot_free(pool, slot);
    cs_rebalance(pool);
}

/* ---- Retirement ---- */

/* While connects fail, an old connection is better than none. */
static cs_time end_of_life(const cs_pool *pool, const cs_slot *slot) {
    cs_time lifetime = pool->settings.max_lifetime;
    if (lifetime == CS_NEVER || pool->growth.failing || pool->growth.keeps_old)
        return CS_NEVER;
    return cs_most(slot->born + (cs_time)((double)lifetime * slot->lifetime_share), slot->spared_until);
}

void cs_slots_resume_lifetimes(cs_pool *pool) {
    cs_time turn = pool->now;
    for (int state = 0; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, &pool->slots[state]) {
            cs_slot *slot = CS_SLOT_OF(link);
            slot->spared_until = 0;
            if (pool->now >= end_of_life(pool, slot))
                slot->spared_until = turn += OVERDUE_GAP;
        }
    cs_wake_at(pool, pool->now);
}

static cs_time dismissal(const cs_slot *slot) {
    return slot->leaves_at ? slot->leaves_at : CS_NEVER;
}

static void wake_at_its_end(cs_pool *pool, const cs_slot *slot) {
    cs_wake_at(pool, end_of_life(pool, slot));
    if (dismissal(slot) > pool->now)
        cs_wake_at(pool, dismissal(slot));
}

void cs_pool_dismiss(cs_pool *pool, cs_slot *slot, cs_time at) {
    slot->leaves_at = at;
    cs_wake_at(pool, at);
}

bool cs_slot_spent(const cs_pool *pool, cs_slot *slot) {
    if (slot->condemned)
        return true;
    if (slot->uses >= (uint64_t)pool->settings.max_uses)
        slot->close_reason = CISTERN_CLOSE_USES;
    else if (pool->now >= end_of_life(pool, slot))
        slot->close_reason = CISTERN_CLOSE_LIFETIME;
    else if (pool->now >= dismissal(slot) && cs_demand(pool) == 0)
        slot->close_reason = CISTERN_CLOSE_IDLE;
    else
        return false;
    return true;
}

void cs_slot_rest(cs_pool *pool, cs_slot *slot) {
    if (cs_slot_spent(pool, slot)) {
        cs_slot_close(pool, slot, slot->close_reason);
        return;
    }
    slot->verified = pool->now;
    cs_slot_move(pool, slot, CS_SLOT_IDLE);
    wake_at_its_end(pool, slot);
    if (cs_open(pool) > cs_pool_floor(pool))
        cs_wake_at(pool,
                   cs_after(CS_SLOT_OF(pool->slots[CS_SLOT_IDLE].prev)->since, pool->settings.idle_timeout));
}

static cs_slot *longest_idle(cs_pool *pool) {
    return pool->counts[CS_SLOT_IDLE] > 0 ? CS_SLOT_OF(pool->slots[CS_SLOT_IDLE].prev) : NULL;
}

void cs_slots_trim(cs_pool *pool) {
    const cs_layers *layers = &pool->layers;
    int64_t keep = cs_growth_most(pool);
    cistern_close_reason reason = CISTERN_CLOSE_RESIZE;
    if (layers->budgeted && keep < cs_least(layers->asked_max, pool->settings.limit - layers->outside))
        reason = CISTERN_CLOSE_BUDGET;
    if (pool->growth.probe_wanted && !pool->growth.held && keep == layers->ceiling && keep > 0) {
        keep--;
        reason = CISTERN_CLOSE_RECONFIGURED;
    }
    if ((pool->closing || pool->transient) && cs_demand(pool) == 0) {
        keep = cs_least(keep, pool->lingering);
        reason = pool->closing ? CISTERN_CLOSE_POOL_CLOSED : CISTERN_CLOSE_IDLE;
    }
    while (cs_open(pool) > keep && longest_idle(pool))
        cs_slot_close(pool, longest_idle(pool), reason);
}

static void condemn(cs_pool *pool, cs_slot *slot, cistern_close_reason reason) {
    if (slot->state == CS_SLOT_CLOSING || slot->condemned)
        return;
    slot->condemned = true;
    slot->close_reason = reason;
    if (slot->state == CS_SLOT_IDLE)
        cs_slot_close(pool, slot, reason);
}

void cs_pool_condemn(cs_pool *pool, cs_slot *slot, cistern_close_reason reason, cs_time now) {
    cs_advance(pool, now);
    if (slot->state != CS_SLOT_CLOSING &&
        (reason == CISTERN_CLOSE_BROKEN || reason == CISTERN_CLOSE_WRONG_ROLE))
        cs_slots_doubt(pool, slot);
    condemn(pool, slot, reason);
    cs_rebalance(pool);
}

bool cs_pool_close_dismissed(cs_pool *pool, cs_time born_by, cs_time now) {
    cs_advance(pool, now);
    bool found = false;
    for (int state = 0; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, &pool->slots[state]) {
            cs_slot *slot = CS_SLOT_OF(link);
            if (slot->leaves_at && slot->born <= born_by) {
                condemn(pool, slot, CISTERN_CLOSE_IDLE);
                found = true;
            }
        }
    cs_rebalance(pool);
    return found;
}

void cs_pool_replace(cs_pool *pool, bool (*chosen)(const cs_slot *slot, const void *context),
                     const void *context, cs_time within, cs_time now) {
    cs_advance(pool, now);
    for (int state = 0; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, &pool->slots[state]) {
            cs_slot *slot = CS_SLOT_OF(link);
            if (!chosen(slot, context))
                continue;
            slot->outdated = true;
            if (within <= 0)
                condemn(pool, slot, CISTERN_CLOSE_RECONFIGURED);
        }
    cs_time gap = cs_earlier(within, REPLACE_WITHIN) / cs_most(cs_total(pool), 1);
    pool->replace_gap = cs_earlier(cs_most(gap, CS_MILLISECOND), LONGEST_REPLACE_GAP);
    pool->replace_at = pool->now;
    cs_wake_at(pool, pool->now);
    cs_growth_retry(pool);
    cs_rebalance(pool);
}

static bool is_other_than(const cs_slot *slot, const void *kept) {
    return slot != kept;
}

void cs_pool_replace_all(cs_pool *pool, cs_slot *keep, cs_time now) {
    if (keep)
        keep->outdated = false;
    cs_pool_replace(pool, is_other_than, keep, REPLACE_WITHIN, now);
}

static cs_slot *next_outdated(cs_pool *pool) {
    static const cs_slot_state order[] = {CS_SLOT_IDLE, CS_SLOT_CHECKING, CS_SLOT_CLEANING, CS_SLOT_BUSY,
                                          CS_SLOT_CONNECTING};
    for (size_t i = 0; i < CS_COUNT(order); i++)
        CS_EACH(link, &pool->slots[order[i]])
            if (CS_SLOT_OF(link)->outdated && !CS_SLOT_OF(link)->condemned)
                return CS_SLOT_OF(link);
    return NULL;
}

/* It stands still while the replacements cannot connect. */
static void replace_one(cs_pool *pool) {
    if (pool->now >= pool->replace_at) {
        cs_slot *slot = next_outdated(pool);
        if (slot && !pool->growth.failing && !pool->growth.held)
            condemn(pool, slot, CISTERN_CLOSE_RECONFIGURED);
        pool->replace_at = slot ? pool->now + pool->replace_gap : CS_NEVER;
    }
    cs_wake_at(pool, pool->replace_at);
}

void cs_slots_tick(cs_pool *pool) {
    CS_EACH(link, &pool->slots[CS_SLOT_IDLE]) {
        cs_slot *slot = CS_SLOT_OF(link);
        if (cs_slot_spent(pool, slot))
            cs_slot_close(pool, slot, slot->close_reason);
        else
            wake_at_its_end(pool, slot);
    }
    while (cs_open(pool) > cs_pool_floor(pool) && longest_idle(pool)) {
        cs_time expiry = cs_after(longest_idle(pool)->since, pool->settings.idle_timeout);
        if (expiry > pool->now) {
            cs_wake_at(pool, expiry);
            break;
        }
        cs_slot_close(pool, longest_idle(pool), CISTERN_CLOSE_IDLE);
    }
    replace_one(pool);
}

/* ---- Checks ---- */

static bool needs_check(const cs_pool *pool, const cs_slot *slot) {
    return slot->trust != pool->trust || pool->now - slot->verified > pool->settings.check_after;
}

cs_slot *cs_slots_lendable(cs_pool *pool) {
    cs_link *idle = &pool->slots[CS_SLOT_IDLE];
    for (cs_link *link = idle->next; link != idle; link = link->next)
        if (!needs_check(pool, CS_SLOT_OF(link)))
            return CS_SLOT_OF(link);
    return NULL;
}

/* One that was in doubt already tells nothing new, so a dead server costs one round of checks. */
void cs_slots_doubt(cs_pool *pool, const cs_slot *culprit) {
    if (culprit->trust != pool->trust)
        return;
    pool->trust++;
    pool->doubted_at = pool->now;
    pool->sweep_at = cs_most(pool->now, pool->swept_at + SWEEP_GAP);
}

int64_t cs_slots_prompt(cs_pool *pool, cs_slot_state state, cs_time patience) {
    int64_t count = pool->counts[state];
    CS_EACH(link, &pool->slots[state]) {
        cs_time slow_at = CS_SLOT_OF(link)->entered + patience;
        if (slow_at > pool->now) {
            cs_wake_at(pool, slow_at);
            break;
        }
        count--;
    }
    return count;
}

static void start_checks(cs_pool *pool, int64_t most) {
    CS_EACH(link, &pool->slots[CS_SLOT_IDLE]) {
        if (most <= 0)
            return;
        if (needs_check(pool, CS_SLOT_OF(link))) {
            cs_slot_move(pool, CS_SLOT_OF(link), CS_SLOT_CHECKING);
            most--;
        }
    }
}

int64_t cs_slots_check(cs_pool *pool) {
    int64_t prompt = cs_slots_prompt(pool, CS_SLOT_CHECKING, SLOW_CHECK);
    if (prompt < pool->counts[CS_SLOT_CHECKING])
        cs_slots_doubt(pool, CS_SLOT_OF(pool->slots[CS_SLOT_CHECKING].next));
    if (pool->now >= pool->sweep_at) {
        pool->swept_at = pool->now;
        pool->sweep_at = CS_NEVER;
        start_checks(pool, INT64_MAX);
    } else {
        cs_wake_at(pool, pool->sweep_at);
        /* With a lendable one left, the waiters are held by a reserve and a check would not help them. */
        if (cs_demand(pool) > prompt && !cs_slots_lendable(pool)) {
            const cs_line *next = cs_queue_next(pool, false);
            bool held = !next || cs_lane_crowded(pool, cs_line_head(next)->account.lane);
            start_checks(pool, (held ? pool->queue.internal_waiting : cs_demand(pool)) - prompt);
        }
    }
    int64_t cleaning = cs_demand(pool) > 0 ? cs_slots_prompt(pool, CS_SLOT_CLEANING, SLOW_CLEANUP) : 0;
    return pool->counts[CS_SLOT_IDLE] + cs_slots_prompt(pool, CS_SLOT_CHECKING, SLOW_CHECK) + cleaning;
}

void cs_pool_restored(cs_pool *pool, cs_slot *slot, bool ok, cs_time now) {
    cs_advance(pool, now);
    bool checked = slot->state == CS_SLOT_CHECKING;
    if (ok) {
        if (checked)
            slot->trust = pool->trust;
        cs_slot_rest(pool, slot);
    } else {
        cistern_close_reason reason = checked ? CISTERN_CLOSE_CHECK_FAILED : CISTERN_CLOSE_CLEANUP_FAILED;
        cs_slots_doubt(pool, slot);
        cs_slot_close(pool, slot, slot->condemned ? slot->close_reason : reason);
    }
    cs_rebalance(pool);
}
