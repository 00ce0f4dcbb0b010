/* Acquiring and releasing. With nobody waiting, neither allocates, loops or touches a heap. */
#include "base/error.h"
#include "metrics/histogram.h"
#include "pool/state.h"

static void count_grant(cs_pool *pool, cs_waiter *waiter, cs_slot *slot) {
    waiter->slot = slot;
    slot->uses++;
    if (waiter->retried)
        return;
    cs_time waited = pool->now - waiter->arrived;
    pool->stats.acquired++;
    cs_histogram_add(&pool->stats.wait, waited);
    slot->client->figures->acquired++;
    slot->client->figures->wait_seconds += (double)waited * 1e-9;
}

static void count_release(cs_pool *pool, const cs_slot *slot, cs_time held) {
    pool->stats.released++;
    cs_histogram_add(&pool->stats.hold, held);
    slot->client->figures->hold_seconds += (double)held * 1e-9;
}

/* The slot keeps the reference to `client`. */
static void lend(cs_pool *pool, cs_slot *slot, cs_waiter *waiter, cs_client *client) {
    cs_slot_move(pool, slot, CS_SLOT_BUSY);
    slot->since = pool->now;
    slot->client = client;
    slot->share_key = waiter->share_key;
    slot->internal = waiter->internal;
    slot->revoked = false;
    if (waiter->internal) {
        pool->internal_busy++;
        waiter->slot = slot;
        return;
    }
    count_grant(pool, waiter, slot);
    client->figures->busy++;
    client->lane->busy++;
    cs_lane_update(&pool->queue, client->lane);
}

/* Returns the slot's reference to its client. */
static cs_client *end_lease(cs_pool *pool, cs_slot *slot) {
    cs_client *client = slot->client;
    slot->client = NULL;
    pool->internal_busy -= slot->internal;
    if (!slot->internal) {
        slot->rested = pool->now;
        client->figures->busy--;
        client->lane->busy--;
        cs_lane_update(&pool->queue, client->lane);
    }
    slot->since = slot->rested;
    return client;
}

static bool serve_one(cs_pool *pool, cs_waiter *waiter) {
    cs_slot *slot = cs_slots_lendable(pool);
    if (!slot)
        return false;
    lend(pool, slot, waiter, cs_queue_remove(pool, waiter, true));
    cs_list_push_back(&pool->answers, &waiter->link);
    return true;
}

void cs_serve_internal(cs_pool *pool) {
    while (pool->queue.internal_waiting > 0 && serve_one(pool, CS_WAITER_OF(pool->queue.internal.next)))
        continue;
}

void cs_serve(cs_pool *pool) {
    while (!pool->paused && pool->counts[CS_SLOT_IDLE] > 0) {
        const cs_lane *lane = cs_queue_next(pool);
        if (!lane || cs_lane_crowded(pool, lane) || !serve_one(pool, cs_lane_head(lane)))
            return;
    }
}

/* Queues the waiter, and tells whether that got it an answer, which is then not an effect as well. */
static bool join(cs_pool *pool, cs_waiter *waiter, cs_client *client) {
    cs_queue_add(pool, waiter, client);
    cs_note_peak(pool);
    cs_serve_internal(pool);
    cs_serve(pool);
    if (waiter->owner && cs_growth_fails_fast(pool))
        cs_refuse(pool, waiter, cs_error_unavailable(pool));
    else if (waiter->owner && !waiter->internal && !waiter->retried)
        cs_admit_waiter(pool, waiter);
    cs_rebalance(pool);
    if (waiter->owner)
        return false;
    cs_list_remove(&waiter->link);
    return true;
}

bool cs_pool_acquire(cs_pool *pool, cs_waiter *waiter, cs_time now) {
    cs_advance(pool, now);
    waiter->arrived = pool->now;
    waiter->slot = NULL;
    waiter->error = NULL;
    waiter->owner = NULL;
    waiter->retried = false;
    waiter->ticket = pool->queue.tickets++;
    pool->stats.arrivals += !waiter->internal;

    cistern_error *error = NULL;
    cs_client *client = cs_client_find(pool, waiter->internal ? NULL : waiter->client, &error);
    if (client && pool->closing && !(waiter->internal && pool->lingering))
        error = cs_error_closed(pool);
    else if (client && !waiter->internal)
        error = cs_admit_client(pool, client);
    if (!client || error) {
        cs_note_refusal(pool, waiter, client, error);
        if (client)
            cs_client_drop(pool, client);
        return true;
    }

    cs_time timeout = waiter->timeout ? waiter->timeout : client->lane->rule->acquire_timeout;
    if (timeout < 0 || (waiter->internal && !waiter->timeout))
        timeout = pool->settings.acquire_timeout;
    waiter->deadline = cs_earlier(waiter->deadline, cs_after(pool->now, timeout));

    bool unhindered = pool->queue.demand + pool->queue.internal_waiting == 0 && !pool->paused &&
                      !cs_lane_capped(client->lane) && !cs_lane_crowded(pool, client->lane);
    cs_slot *slot = unhindered ? cs_slots_lendable(pool) : NULL;
    if (!slot)
        return join(pool, waiter, client);
    lend(pool, slot, waiter, client);
    cs_note_peak(pool);
    if (cs_kept(pool) > pool->counts[CS_SLOT_IDLE])
        cs_rebalance(pool);
    return true;
}

void cs_pool_withdraw(cs_pool *pool, cs_waiter *waiter, bool timed_out, cs_time now) {
    cs_advance(pool, now);
    if (!waiter->owner)
        return;
    if (timed_out)
        waiter->error = cs_error_set(cs_error_timeout(pool, waiter), "outcome", "not_sent");
    cs_client *client = cs_queue_remove(pool, waiter, false);
    pool->stats.released += waiter->retried && !waiter->internal;
    if (timed_out && !waiter->internal) {
        pool->stats.timeouts++;
        client->figures->timeouts++;
        CS_EMIT(pool, CISTERN_EVENT_TIMEOUT, CS_TEXT("code", cistern_error_name(waiter->error)),
                CS_TEXT("reason", cistern_error_message(waiter->error)), CS_TEXT("client", client->name),
                CS_NUMBER("waited", cs_to_seconds(pool->now - waiter->arrived)),
                CS_NUMBER("waiting", pool->queue.waiting));
    }
    cs_client_drop(pool, client);
    cs_rebalance(pool);
}

bool cs_pool_retry(cs_pool *pool, cs_waiter *waiter, cs_time now) {
    cs_advance(pool, now);
    cs_slot *slot = waiter->slot;
    cs_client *client = end_lease(pool, slot);
    cs_slots_doubt(pool, slot);
    cs_slot_close(pool, slot, slot->condemned ? slot->close_reason : CISTERN_CLOSE_BROKEN);
    waiter->slot = NULL;
    waiter->retried = true;
    return join(pool, waiter, client);
}

/* Whether one more idle slot would change nothing. */
static bool is_calm(const cs_pool *pool) {
    return cs_demand(pool) == 0 && cs_open(pool) <= pool->settings.max && !pool->closing &&
           !pool->transient && !pool->growth.failing && !pool->growth.probe_wanted;
}

void cs_pool_release(cs_pool *pool, cs_slot *slot, bool clean, cs_time now) {
    cs_advance(pool, now);
    if (!slot->internal)
        count_release(pool, slot, pool->now - slot->since);
    cs_client_drop(pool, end_lease(pool, slot));
    if (clean)
        cs_slot_rest(pool, slot);
    else
        cs_slot_move(pool, slot, CS_SLOT_CLEANING);
    if (slot->state != CS_SLOT_IDLE || !is_calm(pool))
        cs_rebalance(pool);
}

cs_waiter *cs_pool_next_sharer(cs_pool *pool, cs_slot *slot, cs_time now) {
    cs_advance(pool, now);
    if (pool->queue.waiting == 0 || pool->queue.internal_waiting > 0 || pool->paused || slot->internal ||
        !slot->share_key || slot->revoked)
        return NULL;
    cs_lane *lane = slot->client->lane;
    const cs_lane *next = cs_queue_next(pool);
    if (lane->waiting == 0 || (next && next != lane))
        return NULL;
    cs_waiter *waiter = cs_lane_head(lane);
    if (waiter->share_key != slot->share_key || waiter->owner != slot->client)
        return NULL;
    bool may_get_its_own =
        !cs_lane_capped(lane) && !cs_lane_crowded(pool, lane) &&
        (pool->counts[CS_SLOT_IDLE] > 0 || (cs_total(pool) < pool->settings.max && !pool->growth.failing));
    if (may_get_its_own || cs_open(pool) > pool->settings.max || cs_slot_spent(pool, slot))
        return NULL;
    cs_client_drop(pool, cs_queue_remove(pool, waiter, true));
    count_grant(pool, waiter, slot);
    pool->stats.shared++;
    return waiter;
}

void cs_pool_unshare(cs_pool *pool, cs_slot *slot, cs_time held, cs_time now) {
    cs_advance(pool, now);
    count_release(pool, slot, held);
    /* Or the last caller would be charged for the whole time that the slot was shared. */
    slot->since = cs_most(slot->since, pool->now - held);
}

cs_time cs_pool_hold_limit(const cs_pool *pool, const cs_slot *slot, cs_time by_default) {
    const cs_settings *settings = &pool->settings;
    if (slot->internal || !slot->client)
        return by_default;
    cs_time own = slot->client->lane->rule->max_hold;
    cs_time limit = own ? own : by_default;
    /* A budget's cut is no pressure, or a member that joins could cost this one a transaction. */
    int64_t max = pool->layers.budgeted ? cs_least(pool->layers.asked_max, settings->limit) : settings->max;
    bool pressed =
        (double)(pool->counts[CS_SLOT_BUSY] - pool->internal_busy) > settings->warn_at * (double)max;
    return pressed ? cs_earlier(limit, settings->reclaim_after) : limit;
}
