/* When to connect, how to back off, and whether the database is down.
 *
 * Connects start slowly, as TCP does: FIRST_WINDOW at once, and each that ends with callers still in need
 * makes room for three. A burst that is over within one connect time therefore costs FIRST_WINDOW
 * connections, while lasting demand has 2, 8, 26 and 58 after one to four connect times.
 */
#include "base/text.h"
#include "metrics/histogram.h"
#include "pool/state.h"

#define FIRST_BACKOFF (50 * CS_MILLISECOND)
#define LONGEST_BACKOFF CS_SECOND
#define FAIL_FAST_AFTER (2 * CS_SECOND)
/* Nobody is left waiting on a connect that has taken this long and three times as long as is usual. */
#define STALLED CS_SECOND
/* How long a lent connection that is in doubt still counts as a sign of life. */
#define BENEFIT_OF_DOUBT CS_SECOND
#define SLOW_LEASE (250 * CS_MILLISECOND)
#define SPARE_AFTER (500 * CS_MILLISECOND)
enum {
    FIRST_WINDOW = 2,
    REFILL_WINDOW = 8, /* `min` is no guess, so it starts faster */
    WIDEST_WINDOW = 32
};

int64_t cs_pool_floor(const cs_pool *pool) {
    if (pool->closing || pool->transient)
        return 0;
    int64_t with_reserves = cs_kept(pool) > 0 ? pool->counts[CS_SLOT_BUSY] + cs_kept(pool) : 0;
    int64_t min = cs_most(pool->settings.min, pool->layers.budgeted); /* a claim is renewed on a connection */
    return cs_least(cs_most(min, with_reserves), pool->settings.max);
}

/* ---- Health ---- */

static bool shows_life(cs_pool *pool) {
    if (cs_open(pool) == 0)
        return false;
    if (pool->now < pool->doubted_at + BENEFIT_OF_DOUBT) {
        cs_wake_at(pool, pool->doubted_at + BENEFIT_OF_DOUBT);
        return true;
    }
    for (int state = CS_SLOT_IDLE; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, &pool->slots[state])
            if (CS_SLOT_OF(link)->trust == pool->trust)
                return true;
    return false;
}

static void judge_health(cs_pool *pool) {
    cs_growth *growth = &pool->growth;
    bool down = growth->failing && !shows_life(pool);
    if (down && !growth->down) {
        growth->down_since = pool->now;
        CS_EMIT(pool, CISTERN_EVENT_DOWN, CS_TEXT("reason", pool->stats.last_error),
                CS_TEXT("message", pool->stats.last_error));
    } else if (!down && growth->down) {
        CS_EMIT(pool, CISTERN_EVENT_UP, CS_NUMBER("down_for", cs_to_seconds(pool->now - growth->down_since)));
    }
    growth->down = down;
    if (cs_growth_fails_fast(pool))
        cs_refuse_all(pool, cs_error_unavailable);
    else if (down && !pool->paused)
        cs_wake_at(pool, growth->failing_since + FAIL_FAST_AFTER);
}

/* A pause is for a planned outage, so it holds callers through one. */
bool cs_growth_fails_fast(const cs_pool *pool) {
    return pool->growth.down && !pool->paused && pool->now >= pool->growth.failing_since + FAIL_FAST_AFTER;
}

void cs_growth_retry(cs_pool *pool) {
    pool->growth.failing_since = pool->growth.retry_at = pool->now;
    pool->growth.backoff = 0;
}

static void stop_failing(cs_pool *pool) {
    bool was_failing = pool->growth.failing;
    pool->growth.failing = false;
    pool->growth.backoff = pool->growth.retry_at = 0;
    if (was_failing)
        cs_slots_resume_lifetimes(pool);
}

static void note_failure(cs_pool *pool, const char *failure, bool probe) {
    cs_growth *growth = &pool->growth;
    pool->stats.connect_errors++;
    cs_text_copy(pool->stats.last_error, sizeof pool->stats.last_error, failure);
    CS_EMIT(pool, CISTERN_EVENT_CONNECT_ERROR, CS_TEXT("message", failure));
    if (pool->transient) { /* there is no thread to try again later */
        cs_refuse_all(pool, cs_error_unavailable);
        return;
    }
    if (probe)
        return;
    if (growth->tries_once && cs_open(pool) == 0 && !pool->paused) {
        cs_refuse_all(pool, cs_error_unavailable);
        /* Nobody is left to try again for. */
        if (!growth->failing && !growth->held && cs_pool_floor(pool) == 0)
            return;
    }
    if (!growth->failing)
        growth->failing_since = pool->now;
    growth->failing = true;
    growth->window = 0;
    if (pool->now >= growth->retry_at) { /* connects that fail together are one attempt */
        growth->backoff = cs_earlier(cs_most(2 * growth->backoff, FIRST_BACKOFF), LONGEST_BACKOFF);
        growth->retry_at = pool->now + (cs_time)((double)growth->backoff * (1 + cs_random(pool)) / 2);
    }
}

/* ---- Opening ---- */

static cs_slot *open_one(cs_pool *pool) {
    cs_slot *slot = cs_slot_open(pool);
    if (!slot) {
        note_failure(pool, "out of memory", false);
        cs_wake_at(pool, cs_most(pool->growth.retry_at, pool->now + FIRST_BACKOFF));
    }
    return slot;
}

static void open_probe(cs_pool *pool) {
    if (pool->closing)
        pool->growth.probe_wanted = false;
    if (!pool->growth.probe_wanted || pool->growth.held || cs_total(pool) >= cs_most(pool->layers.ceiling, 1))
        return;
    cs_slot *slot = open_one(pool);
    if (slot) {
        slot->probe = true;
        pool->growth.probe_wanted = false;
    }
}

static bool has_member(const cs_pool *pool) {
    return pool->layers.budgeted || pool->lingering;
}

static bool is_overdue(cs_pool *pool, cs_time since) {
    if (pool->now < since + SPARE_AFTER)
        cs_wake_at(pool, since + SPARE_AFTER);
    return pool->now >= since + SPARE_AFTER;
}

int64_t cs_growth_allowance(cs_pool *pool) {
    cs_layers *layers = &pool->layers;
    int64_t max = pool->settings.max, slow = 0;
    if (layers->cut_from <= max)
        return max;
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        const cs_slot *slot = CS_SLOT_OF(link);
        slow += !slot->internal && slot->entered < layers->cut_at &&
                (slot->entered < layers->cut_at - SLOW_LEASE ||
                 cs_work_pace(pool, slot->account.work) >= CS_SLOW);
    }
    int64_t uncut = cs_least(layers->asked_max, pool->settings.limit - layers->outside);
    layers->cut_from = slow > 0 ? cs_least(cs_least(layers->cut_from, slow + 1), uncut) : 0;
    return cs_most(layers->cut_from, max);
}

int64_t cs_growth_most(cs_pool *pool) {
    int64_t allowance = cs_growth_allowance(pool);
    if (pool->internal_busy > 0 && has_member(pool) && allowance > 0)
        CS_EACH(link, &pool->slots[CS_SLOT_BUSY])
            if (CS_SLOT_OF(link)->internal)
                return allowance + is_overdue(pool, CS_SLOT_OF(link)->since);
    return allowance;
}

/* A budget's member must be able to renew whatever its callers hold, so it may open one more than there are.
 * That one is surplus, and closes when it is released. */
static int64_t room_for_housekeeping(cs_pool *pool, bool seeking) {
    if (pool->queue.internal_waiting == 0 && !seeking)
        return 0;
    bool is_stuck =
        has_member(pool) && pool->internal_busy == 0 &&
        (seeking || pool->hasty || is_overdue(pool, CS_WAITER_OF(pool->queue.internal.next)->arrived));
    return is_stuck ? cs_open(pool) + 1 : 1;
}

void cs_growth_plan(cs_pool *pool, int64_t soon_free) {
    cs_growth *growth = &pool->growth;
    if (growth->failing || growth->down)
        judge_health(pool);
    open_probe(pool);

    /* While it is down the pool keeps trying, since callers that fail fast never wait long enough to ask. */
    bool seeking = growth->down && (!pool->closing || pool->lingering);
    int64_t connecting = pool->counts[CS_SLOT_CONNECTING];
    int64_t for_others = cs_most(cs_kept(pool) - pool->queue.claiming, 0) + pool->queue.room;
    int64_t wanted = cs_demand(pool) > 0 ? cs_demand(pool) + for_others : 0;
    int64_t for_callers = seeking ? cs_most(wanted - soon_free, 1) : wanted - soon_free;
    int64_t for_floor = cs_pool_floor(pool) - cs_open(pool);
    bool lapsed = pool->layers.fleet.until && pool->now >= pool->layers.fleet.until;
    int64_t max = cs_most(lapsed ? 0 : cs_growth_most(pool), room_for_housekeeping(pool, seeking));
    if (cs_most(for_callers, for_floor) <= 0 || cs_open(pool) >= max) {
        growth->window = 0;
        if (growth->failing && !growth->down && connecting == 0 &&
            pool->now >= growth->retry_at + LONGEST_BACKOFF)
            stop_failing(pool); /* nothing has needed a connect since, so the failures say nothing of now */
        return;
    }
    if (cs_total(pool) >= max || growth->held)
        return;
    if (pool->now < growth->retry_at) {
        cs_wake_at(pool, growth->retry_at);
        return;
    }
    cs_time patience = cs_most(STALLED, 3 * growth->connect_time);
    int64_t prompt = cs_slots_prompt(pool, CS_SLOT_CONNECTING, patience);
    growth->window = cs_most(growth->window, for_floor > FIRST_WINDOW ? REFILL_WINDOW : FIRST_WINDOW);
    int64_t window = growth->failing ? 1 : growth->window;
    if (for_floor > 0)
        window = cs_least(window, for_floor + FIRST_WINDOW);
    int64_t count = cs_least(cs_most(for_callers - prompt, for_floor - connecting),
                             cs_least(window - prompt, max - cs_total(pool)));
    for (; count > 0 && open_one(pool); count--)
        cs_wake_at(pool, pool->now + patience);
}

void cs_pool_connected(cs_pool *pool, cs_slot *slot, const char *failure, cs_time now) {
    cs_advance(pool, now);
    cs_growth *growth = &pool->growth;
    if (failure) {
        bool probe = slot->probe;
        cs_slot_free(pool, slot);
        /* A close cuts short the connects that nobody waits for, which says nothing of the server. */
        if (!pool->closing || pool->lingering || pool->queue.waiting + pool->queue.internal_waiting > 0)
            note_failure(pool, failure, probe);
    } else {
        cs_time took = pool->now - slot->born;
        pool->stats.opened++;
        growth->tries_once = false;
        pool->stats.last_error[0] = '\0';
        cs_histogram_add(&pool->stats.connect, took);
        growth->connect_time = growth->connect_time ? (3 * growth->connect_time + took) / 4 : took;
        /* Callers start with a window of their own: a refill says nothing of how long their need has lasted.
         */
        bool ends_refill = cs_open(pool) + 1 == cs_pool_floor(pool);
        growth->window = ends_refill ? 0 : cs_least(growth->window + 2, WIDEST_WINDOW);
        stop_failing(pool);
        slot->born = slot->since = slot->rested = pool->now;
        slot->trust = pool->trust;
        cs_slot_rest(pool, slot);
    }
    cs_rebalance(pool);
}

void cs_pool_put_off(cs_pool *pool, cs_slot *slot, cs_time now) {
    cs_advance(pool, now);
    pool->growth.probe_wanted |= slot->probe;
    cs_slot_free(pool, slot);
    cs_rebalance(pool);
}

void cs_pool_hold(cs_pool *pool, const char *reason, bool keep_old, cs_time now) {
    cs_growth *growth = &pool->growth;
    if (growth->held == reason && growth->keeps_old == (reason || keep_old))
        return;
    cs_advance(pool, now);
    growth->held = reason;
    growth->keeps_old = reason || keep_old;
    cs_slots_resume_lifetimes(pool);
    cs_rebalance(pool);
}

const char *cs_pool_held(const cs_pool *pool) {
    return pool->growth.held;
}

void cs_pool_cannot_connect(cs_pool *pool, const char *failure, cs_time now) {
    cs_advance(pool, now);
    note_failure(pool, failure, false);
    cs_rebalance(pool);
}

void cs_pool_try_again(cs_pool *pool, cs_time now) {
    cs_advance(pool, now);
    cs_growth_retry(pool);
    cs_rebalance(pool);
}

void cs_pool_try_once(cs_pool *pool, cs_time now) {
    pool->growth.tries_once = true;
    cs_pool_try_again(pool, now);
}

void cs_pool_give_up(cs_pool *pool, cs_time at) {
    if (!pool->growth.failing)
        return;
    pool->growth.gives_up.at = at;
    pool->growth.gives_up.opened = pool->stats.opened;
    cs_wake_at(pool, at);
}

/* A pool that is down connects until it succeeds, even to a database that was dropped for good. */
void cs_growth_tick(cs_pool *pool) {
    cs_growth *growth = &pool->growth;
    if (!growth->gives_up.at || growth->gives_up.opened != pool->stats.opened)
        return;
    if (pool->now < growth->gives_up.at) {
        cs_wake_at(pool, growth->gives_up.at);
    } else if (growth->down && cs_demand(pool) == 0 && cs_pool_floor(pool) == 0) {
        growth->failing = growth->down = false;
        cs_growth_retry(pool);
    }
}

bool cs_pool_is_connected(const cs_pool *pool) {
    return cs_open(pool) > 0 && !pool->growth.down;
}

void cs_pool_probe(cs_pool *pool, cs_time now) {
    cs_advance(pool, now);
    pool->growth.probe_wanted = true;
    cs_rebalance(pool);
}
