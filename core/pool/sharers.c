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

static bool is_open_to_sharers(cs_pool *pool, cs_slot *slot) {
    return pool->queue.internal_waiting == 0 && !pool->paused && !slot->internal && slot->share_key &&
           !slot->revoked && cs_open(pool) <= pool->settings.max && !cs_slot_spent(pool, slot);
}

static cs_waiter *head_if_suited(const cs_pool *pool, const cs_slot *slot, const cs_line *line) {
    return line && suits(pool, slot, cs_line_head(line)) ? cs_line_head(line) : NULL;
}

cs_waiter *cs_pool_next_sharer(cs_pool *pool, cs_slot *slot, bool to_group, cs_time now) {
    cs_advance(pool, now);
    if (pool->queue.waiting == 0 || !is_open_to_sharers(pool, slot))
        return NULL;
    const cs_line *next = cs_queue_next(pool, true);
    cs_waiter *waiter = head_if_suited(pool, slot, next);
    if (!waiter)
        return !next || to_group ? head_if_suited(pool, slot, oldest_line_for(slot)) : NULL;
    bool may_get_its_own =
        !to_group && !cs_restraint(pool, waiter) && !cs_lane_crowded(pool, slot->account.lane) &&
        (pool->counts[CS_SLOT_IDLE] > 0 || (cs_total(pool) < pool->settings.max && !pool->growth.failing));
    return may_get_its_own ? NULL : waiter;
}

static void add_sharer(cs_pool *pool, cs_slot *slot, cs_waiter *waiter) {
    cs_count_grant(pool, waiter, slot);
    cs_list_push_back(&slot->sharers, &waiter->line_link);
    pool->stats.shared++;
}

void cs_pool_share(cs_pool *pool, cs_slot *slot, cs_waiter *waiter) {
    cs_queue_remove(pool, waiter, true);
    add_sharer(pool, slot, waiter);
}

bool cs_join_group(cs_pool *pool, cs_waiter *waiter) {
    bool joins = pool->queue.waiting == 0 && is_open_to_sharers(pool, waiter->group) &&
                 suits(pool, waiter->group, waiter);
    if (joins)
        add_sharer(pool, waiter->group, waiter);
    return joins;
}

/* The first sharer has the same client and lane. */
static void hand_over(cs_pool *pool, cs_slot *slot, cs_time since) {
    cs_waiter *next = CS_CONTAINER(cs_list_pop_front(&slot->sharers), cs_waiter, line_link);
    cs_lane *lane = slot->account.lane;
    cs_work_return(slot->account.work, slot);
    cs_kind_add_busy(slot->account.kind, -1, pool->now);
    slot->account = next->account;
    slot->account.lane = lane; /* the rules may have changed since it joined */
    slot->since = since;
    cs_kind_add_busy(slot->account.kind, 1, pool->now);
    cs_work_take(slot->account.work, slot);
}

void cs_leave_sharers(cs_pool *pool, cs_waiter *waiter, cs_time held) {
    cs_slot *slot = waiter->slot;
    if (!cs_list_empty(&waiter->line_link)) {
        cs_list_remove(&waiter->line_link);
        return;
    }
    waiter->account = slot->account;
    /* Or the last caller would be charged for the whole time that the slot was shared. */
    hand_over(pool, slot, cs_most(slot->since, pool->now - held));
}

void cs_pool_unshare(cs_pool *pool, cs_waiter *waiter, cs_time held, cs_time now) {
    cs_advance(pool, now);
    cs_leave_sharers(pool, waiter, held);
    cs_count_release(pool, &waiter->account, held);
    cs_account_close(pool, &waiter->account);
}
