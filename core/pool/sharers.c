/* Statements that share a busy slot. The slot has the account of the one that the server is at, so that a
 * statement which sticks is charged for it. Those behind keep their own. */
#include "pool/symptoms.h"

/* With no line's turn to come, one may still add to a connection that its cap or its work has already. */
static const cs_line *oldest_line_for(const cs_slot *slot) {
    const cs_lane *lane = slot->account.lane;
    const cs_line *oldest = NULL;
    CS_EACH(link, &lane->lines) {
        const cs_line *line = CS_CONTAINER(link, cs_line, link);
        if ((cs_lane_capped(lane) || line->work == slot->account.work) &&
            (!oldest || cs_line_head(line)->ticket < cs_line_head(oldest)->ticket))
            oldest = line;
    }
    return oldest;
}

/* One that has been at a statement for long would hold up other work too. */
static bool suits(const cs_pool *pool, const cs_slot *slot, const cs_waiter *waiter) {
    const cs_account *theirs = &slot->account, *own = &waiter->account;
    return waiter->share_key == slot->share_key && own->lane == theirs->lane &&
           own->client == theirs->client &&
           (own->work == theirs->work || !cs_is_overdue(theirs->work, pool->now - slot->since));
}

cs_waiter *cs_pool_next_sharer(cs_pool *pool, cs_slot *slot, cs_time now) {
    cs_advance(pool, now);
    if (pool->queue.waiting == 0 || pool->queue.internal_waiting > 0 || pool->paused || slot->internal ||
        !slot->share_key || slot->revoked)
        return NULL;
    const cs_line *next = cs_queue_next(pool, true), *line = next ? next : oldest_line_for(slot);
    cs_waiter *waiter = line ? cs_line_head(line) : NULL;
    if (!waiter || !suits(pool, slot, waiter))
        return NULL;
    bool may_get_its_own =
        next && !cs_restraint(pool, waiter) && !cs_lane_crowded(pool, slot->account.lane) &&
        (pool->counts[CS_SLOT_IDLE] > 0 || (cs_total(pool) < pool->settings.max && !pool->growth.failing));
    if (may_get_its_own || cs_open(pool) > pool->settings.max || cs_slot_spent(pool, slot))
        return NULL;
    cs_queue_remove(pool, waiter, true);
    cs_count_grant(pool, waiter, slot);
    cs_list_push_back(&slot->sharers, &waiter->line_link);
    pool->stats.shared++;
    return waiter;
}

/* The first sharer has the same client and lane. */
static void hand_over(cs_pool *pool, cs_slot *slot, cs_time since) {
    cs_waiter *next = CS_CONTAINER(cs_list_pop_front(&slot->sharers), cs_waiter, line_link);
    cs_lane *lane = slot->account.lane;
    cs_work_return(slot->account.work, slot);
    cs_kind_add_busy(slot->account.kind, -1, pool->now);
    cs_account_close(pool, &slot->account);
    slot->account = next->account;
    slot->account.lane = lane; /* the rules may have changed since it joined */
    slot->since = since;
    cs_kind_add_busy(slot->account.kind, 1, pool->now);
    cs_work_take(slot->account.work, slot);
}

void cs_pool_unshare(cs_pool *pool, cs_waiter *waiter, cs_time held, cs_time now) {
    cs_advance(pool, now);
    cs_slot *slot = waiter->slot;
    if (cs_list_empty(&waiter->line_link)) {
        cs_count_release(pool, &slot->account, held);
        /* Or the last caller would be charged for the whole time that the slot was shared. */
        hand_over(pool, slot, cs_most(slot->since, pool->now - held));
    } else {
        cs_list_remove(&waiter->line_link);
        cs_count_release(pool, &waiter->account, held);
        cs_account_close(pool, &waiter->account);
    }
}
