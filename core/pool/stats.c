/* Readings of a pool, and what happened between two of them. */
#include <math.h>
#include <string.h>

#include "base/sized.h"
#include "pool/state.h"

static const char *const close_reasons[] = {
    [CISTERN_CLOSE_IDLE] = "idle",
    [CISTERN_CLOSE_LIFETIME] = "lifetime",
    [CISTERN_CLOSE_USES] = "uses",
    [CISTERN_CLOSE_RESIZE] = "resize",
    [CISTERN_CLOSE_BROKEN] = "broken",
    [CISTERN_CLOSE_CHECK_FAILED] = "check_failed",
    [CISTERN_CLOSE_CLEANUP_FAILED] = "cleanup_failed",
    [CISTERN_CLOSE_RECONFIGURED] = "reconfigured",
    [CISTERN_CLOSE_WRONG_ROLE] = "wrong_role",
    [CISTERN_CLOSE_KILLED] = "killed",
    [CISTERN_CLOSE_BUDGET] = "budget",
    [CISTERN_CLOSE_POOL_CLOSED] = "pool_closed",
};

const char *cistern_close_reason_name(int reason) {
    return reason >= 0 && (size_t)reason < CS_COUNT(close_reasons) ? close_reasons[reason] : NULL;
}

cs_link *cs_pool_slots(cs_pool *pool, cs_slot_state state) {
    return &pool->slots[state];
}

size_t cs_pool_count(const cs_pool *pool, cs_slot_state state) {
    return (size_t)pool->counts[state];
}

size_t cs_pool_total(const cs_pool *pool) {
    return (size_t)cs_total(pool);
}

size_t cs_pool_waiting(const cs_pool *pool) {
    return (size_t)(pool->queue.waiting + pool->queue.internal_waiting);
}

bool cs_pool_ready(const cs_pool *pool) {
    bool awaits_share = pool->layers.budgeted && pool->layers.fleet.share == 0;
    return !awaits_share && cs_open(pool) >= pool->settings.min;
}

cistern_stats *cs_pool_counters(cs_pool *pool) {
    return &pool->stats;
}

void cs_pool_stats(cs_pool *pool, cistern_stats *stats, cs_time now) {
    cs_advance(pool, now);
    const cs_layers *layers = &pool->layers;
    *stats = pool->stats;
    stats->size = sizeof *stats;
    stats->min = pool->settings.min;
    stats->max = pool->settings.max;
    stats->limit = pool->settings.limit;
    stats->max_waiting = pool->settings.max_waiting;
    stats->total = cs_total(pool);
    stats->idle = pool->counts[CS_SLOT_IDLE];
    stats->busy = cs_open(pool) - stats->idle;
    stats->connecting = pool->counts[CS_SLOT_CONNECTING];
    stats->closing = pool->counts[CS_SLOT_CLOSING];
    stats->waiting = pool->queue.waiting;
    stats->asked_max = layers->asked_max;
    stats->reserved = cs_kept(pool);
    stats->room = pool->queue.demand > 0 ? pool->queue.room : 0;
    stats->waiting_at_cap = pool->queue.capped;
    stats->waiting_for_key = pool->queue.waiting - pool->queue.demand - pool->queue.capped;
    stats->paused = pool->paused;
    stats->down = pool->growth.down;
    stats->is_closed = pool->closing;
    stats->at = cs_to_seconds(pool->now);
    if (pool->queue.waiting > 0)
        stats->oldest_wait = cs_to_seconds(pool->now - CS_WAITER_OF(pool->queue.arrivals.next)->arrived);
    if (layers->override)
        stats->override_left = cs_to_seconds(cs_most(layers->override_end - pool->now, 1));
    if (!*stats->last_error)
        memcpy(stats->last_error, layers->fleet.problem, sizeof stats->last_error);
    stats->fleet_members = layers->fleet.members;
    stats->fleet_total = layers->fleet.total;
    stats->fleet_share = layers->fleet.share;
}

static double ratio(double amount, double whole) {
    return whole > 0 ? amount / whole : 0;
}

void cistern_sample_between(const cistern_stats *before, const cistern_stats *after, cistern_sample *sample) {
    /* Either may be an earlier release's. */
    cistern_stats spares[2] = {{0}};
    before = before->size ? cs_sized_read(before, &spares[0], sizeof *before) : before;
    after = after->size ? cs_sized_read(after, &spares[1], sizeof *after) : after;
    double interval = after->at - before->at;
    cistern_sample whole = {
        .size = sample->size && sample->size < sizeof whole ? sample->size : sizeof whole,
        .interval = interval,
        .arrival_rate = ratio((double)(after->arrivals - before->arrivals), interval),
        .throughput = ratio((double)(after->released - before->released), interval),
        /* Leases outlast a lowered `max`, which must not read as more than full. */
        .utilization = fmin(
            ratio(after->busy_seconds - before->busy_seconds, after->max_seconds - before->max_seconds), 1),
        .hold_mean =
            ratio(after->hold.sum - before->hold.sum, (double)(after->hold.count - before->hold.count)),
        .wait_p50 = cistern_histogram_quantile_between(&before->wait, &after->wait, 0.5),
        .wait_p99 = cistern_histogram_quantile_between(&before->wait, &after->wait, 0.99),
        .oldest_wait = after->oldest_wait,
        .timeouts = after->timeouts - before->timeouts,
        .rejected = after->rejected - before->rejected,
        .errors = after->errors - before->errors,
    };
    memcpy(sample, &whole, whole.size);
}

double cs_pool_load(const cs_pool *pool) {
    int64_t callers = cs_in_use(pool) - pool->internal_busy + pool->queue.waiting;
    return (double)callers / (double)cs_most(pool->settings.max, 1);
}

bool cs_pool_is_paused(const cs_pool *pool) {
    return pool->paused;
}

bool cs_pool_is_down(const cs_pool *pool) {
    return pool->growth.down;
}

const cs_fleet *cs_pool_fleet(const cs_pool *pool) {
    return &pool->layers.fleet;
}
