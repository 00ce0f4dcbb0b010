/* Acquiring and releasing. With nobody waiting, neither touches a heap, and only a new name allocates. */
#include "base/error.h"
#include "metrics/histogram.h"
#include "pool/state.h"

void cs_count_grant(cs_pool *pool, cs_waiter *waiter, cs_slot *slot) {
    const cs_account *account = &waiter->account;
    waiter->slot = slot;
    slot->uses++;
    if (waiter->retried)
        return;
    cs_time waited = pool->now - waiter->arrived;
    pool->stats.acquired++;
    cs_histogram_add(&pool->stats.wait, waited);
    account->client->figures->acquired++;
    account->client->figures->wait_seconds += (double)waited * 1e-9;
    account->kind->figures.acquired++;
    cs_histogram_add(&account->kind->figures.wait, waited);
    cs_tally_wait(&account->kind->tally, waited);
    if (account->key)
        account->key->acquired++;
}

void cs_count_release(cs_pool *pool, const cs_account *account, cs_time held) {
    double seconds = (double)held * 1e-9;
    pool->stats.released++;
    cs_histogram_add(&pool->stats.hold, held);
    account->client->figures->hold_seconds += seconds;
    account->kind->figures.released++;
    account->kind->figures.hold_seconds += seconds;
    cs_tally_hold(&account->kind->tally, held, account);
    cs_work_note_hold(pool, account->work, held);
    if (account->key) {
        account->key->released++;
        account->key->hold_seconds += seconds;
    }
}

static void count_busy(cs_pool *pool, const cs_account *account, int change) {
    account->client->figures->busy += change;
    cs_kind_add_busy(account->kind, change, pool->now);
    if (account->key)
        account->key->busy += change;
    account->lane->busy += change;
    cs_lane_update(&pool->queue, account->lane);
}

/* The slot takes the waiter's account over. */
static void lend(cs_pool *pool, cs_slot *slot, cs_waiter *waiter) {
    cs_slot_move(pool, slot, CS_SLOT_BUSY);
    slot->since = pool->now;
    slot->account = waiter->account;
    slot->share_key = waiter->share_key;
    slot->internal = waiter->internal;
    slot->revoked = false;
    slot->leaves_at = waiter->internal ? slot->leaves_at : 0;
    if (waiter->internal) {
        pool->internal_busy++;
        waiter->slot = slot;
        return;
    }
    cs_count_grant(pool, waiter, slot);
    cs_work_take(slot->account.work, slot);
    cs_pool_note_tables(slot, waiter->tables);
    slot->account.company = slot->account.key ? slot->account.key->busy : slot->account.kind->figures.busy;
    count_busy(pool, &slot->account, 1);
    cs_queue_admit_next(pool, slot->account.key);
}

/* Gives the slot's account up. */
static cs_account end_lease(cs_pool *pool, cs_slot *slot) {
    cs_account account = slot->account;
    slot->account = (cs_account){0};
    pool->internal_busy -= slot->internal;
    if (!slot->internal) {
        slot->rested = pool->now;
        cs_work_return(account.work, slot);
        count_busy(pool, &account, -1);
    }
    slot->since = slot->rested;
    return account;
}

static bool serve_one(cs_pool *pool, cs_waiter *waiter) {
    cs_slot *slot = cs_slots_lendable(pool);
    if (!slot)
        return false;
    cs_queue_remove(pool, waiter, true);
    lend(pool, slot, waiter);
    cs_list_push_back(&pool->answers, &waiter->link);
    return true;
}

void cs_serve_internal(cs_pool *pool) {
    while (pool->queue.internal_waiting > 0 && serve_one(pool, CS_WAITER_OF(pool->queue.internal.next)))
        continue;
}

void cs_serve(cs_pool *pool) {
    pool->queue.room = 0;
    while (!pool->paused && pool->counts[CS_SLOT_IDLE] > 0) {
        const cs_line *line = cs_queue_next(pool, false);
        cs_waiter *head = line ? cs_line_head(line) : NULL;
        if (!head || cs_lane_crowded(pool, head->account.lane))
            return;
        if (!cs_queue_send_back(pool, head) && !serve_one(pool, head))
            return;
    }
}

/* Queues the waiter, and tells whether that got it an answer, which is then not an effect as well. */
static bool join(cs_pool *pool, cs_waiter *waiter, bool admitted) {
    if (!waiter->internal && !cs_lines_reserve(&pool->queue)) {
        cistern_error *error = NULL;
        cs_fail_memory(&error);
        cs_queue_admit_next(pool, waiter->account.key);
        cs_note_refusal(pool, waiter, error);
        cs_rebalance(pool);
        return true;
    }
    cs_queue_add(pool, waiter, admitted);
    cs_note_peak(pool);
    cs_serve_internal(pool);
    cs_serve(pool);
    if (waiter->queued && cs_growth_fails_fast(pool))
        cs_refuse(pool, waiter, cs_error_unavailable(pool));
    else if (waiter->queued && !waiter->internal && !waiter->retried)
        cs_admit_waiter(pool, waiter);
    cs_rebalance(pool);
    if (waiter->queued)
        return false;
    cs_list_remove(&waiter->link);
    return true;
}

/* NULL, or the refusal. */
static cistern_error *receive(cs_pool *pool, cs_waiter *waiter) {
    cistern_error *error = NULL;
    bool is_open = cs_account_open(pool, waiter, &error);
    if (pool->kinds.tallies && !waiter->internal)
        cs_tally_arrival(pool, waiter);
    if (!is_open)
        return error;
    if (pool->closing && !(waiter->internal && pool->lingering))
        return cs_error_closed(pool);
    return waiter->internal ? NULL : cs_admit_client(pool, &waiter->account);
}

static cs_time timeout_of(const cs_pool *pool, const cs_waiter *waiter) {
    const cs_lane *lane = waiter->account.lane;
    if (waiter->timeout)
        return waiter->timeout;
    return lane && lane->rule->acquire_timeout >= 0 ? lane->rule->acquire_timeout
                                                    : pool->settings.acquire_timeout;
}

/* Whether it may take an idle connection without a look at the queue. */
static bool is_unhindered(cs_pool *pool, const cs_waiter *waiter) {
    const cs_lane *lane = waiter->account.lane;
    if (pool->queue.demand + pool->queue.internal_waiting > 0 || pool->counts[CS_SLOT_IDLE] == 0)
        return false;
    return waiter->internal || (!pool->paused && !cs_lane_capped(lane) && !cs_lane_crowded(pool, lane) &&
                                !cs_restraint(pool, waiter));
}

bool cs_pool_acquire(cs_pool *pool, cs_waiter *waiter, cs_time now) {
    cs_advance(pool, now);
    waiter->arrived = pool->now;
    waiter->slot = NULL;
    waiter->error = NULL;
    waiter->line = NULL;
    cs_list_init(&waiter->line_link);
    waiter->queued = waiter->retried = waiter->holds_place = false;
    waiter->ticket = pool->queue.tickets++;
    pool->stats.arrivals += !waiter->internal;

    cistern_error *error = receive(pool, waiter);
    if (error) {
        cs_note_refusal(pool, waiter, error);
        return true;
    }
    waiter->deadline = cs_earlier(waiter->deadline, cs_after(pool->now, timeout_of(pool, waiter)));
    if (!cs_queue_key_is_open(pool, waiter->account.key))
        return join(pool, waiter, false);
    if (!waiter->internal)
        cs_queue_note_arrival(pool, &waiter->account);
    if (waiter->group && cs_join_group(pool, waiter))
        return true;
    cs_slot *slot = is_unhindered(pool, waiter) ? cs_slots_lendable(pool) : NULL;
    if (!slot)
        return join(pool, waiter, true);
    lend(pool, slot, waiter);
    cs_note_peak(pool);
    if (cs_kept(pool) > pool->counts[CS_SLOT_IDLE])
        cs_rebalance(pool);
    return true;
}

static void count_timeout(cs_pool *pool, const cs_waiter *waiter) {
    const cs_account *account = &waiter->account;
    pool->stats.timeouts++;
    account->client->figures->timeouts++;
    account->kind->figures.timeouts++;
    account->kind->tally.timeouts++;
    if (account->key)
        account->key->refused++;
    CS_EMIT(pool, CISTERN_EVENT_TIMEOUT, CS_TEXT("code", cistern_error_name(waiter->error)),
            CS_TEXT("reason", cistern_error_message(waiter->error)),
            CS_TEXT("client", account->client->entry.name.text),
            CS_NUMBER("waited", cs_to_seconds(pool->now - waiter->arrived)),
            CS_NUMBER("waiting", pool->queue.waiting));
}

void cs_pool_withdraw(cs_pool *pool, cs_waiter *waiter, bool timed_out, cs_time now) {
    cs_advance(pool, now);
    if (!waiter->queued)
        return;
    if (timed_out)
        waiter->error = cs_error_set(cs_error_timeout(pool, waiter), "outcome", "not_sent");
    cs_queue_remove(pool, waiter, false);
    pool->stats.released += waiter->retried && !waiter->internal;
    if (timed_out && !waiter->internal)
        count_timeout(pool, waiter);
    cs_account_close(pool, &waiter->account);
    cs_rebalance(pool);
}

bool cs_pool_retry(cs_pool *pool, cs_waiter *waiter, bool is_dead, cs_time now) {
    cs_advance(pool, now);
    cs_slot *slot = waiter->slot;
    if (!cs_list_empty(&slot->sharers)) {
        cs_leave_sharers(pool, waiter, pool->now - slot->since);
        cs_account_bind(&waiter->account);
    } else if (is_dead) {
        waiter->account = end_lease(pool, slot);
        cs_slots_doubt(pool, slot);
        cs_slot_close(pool, slot, slot->condemned ? slot->close_reason : CISTERN_CLOSE_BROKEN);
    } else {
        waiter->account = end_lease(pool, slot);
        cs_slot_move(pool, slot, CS_SLOT_CLEANING);
    }
    waiter->slot = NULL;
    waiter->retried = true;
    return join(pool, waiter, true);
}

/* Whether one more idle slot would change nothing. */
static bool is_calm(const cs_pool *pool) {
    return cs_demand(pool) == 0 && cs_open(pool) <= pool->settings.max && !pool->closing &&
           !pool->transient && !pool->growth.failing && !pool->growth.probe_wanted;
}

void cs_pool_release(cs_pool *pool, cs_slot *slot, bool clean, cs_time now) {
    cs_advance(pool, now);
    if (!slot->internal)
        cs_count_release(pool, &slot->account, pool->now - slot->since);
    cs_account account = end_lease(pool, slot);
    cs_queue_admit_next(pool, account.key);
    cs_account_close(pool, &account);
    if (clean)
        cs_slot_rest(pool, slot);
    else
        cs_slot_move(pool, slot, CS_SLOT_CLEANING);
    if (slot->state != CS_SLOT_IDLE || !is_calm(pool))
        cs_rebalance(pool);
}

void cs_pool_note_tables(cs_slot *slot, uint64_t tables) {
    if (slot->account.work && tables) {
        slot->account.work->tables |= tables;
        slot->account.work->latest_tables = tables;
    }
}

cs_time cs_pool_hold_limit(const cs_pool *pool, const cs_slot *slot, cs_time by_default) {
    const cs_settings *settings = &pool->settings;
    if (!slot->account.lane)
        return by_default;
    cs_time own = slot->account.lane->rule->max_hold;
    cs_time limit = own ? own : by_default;
    /* A budget's cut is no pressure, or a member that joins could cost this one a transaction. */
    int64_t max = pool->layers.budgeted ? cs_least(pool->layers.asked_max, settings->limit) : settings->max;
    bool pressed =
        (double)(pool->counts[CS_SLOT_BUSY] - pool->internal_busy) > settings->warn_at * (double)max;
    return pressed ? cs_earlier(limit, settings->reclaim_after) : limit;
}
