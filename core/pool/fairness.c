/* How many open connections a waiter must leave to other work.
 *
 * Serving the kind that holds least is enough while connections keep coming back. Work that is slow or stuck
 * gives none back in time, so it leaves room beforehand: what quicker or lighter work is expected to need.
 * With no such work there is none to leave, and a reserve or a higher priority is not asked to.
 */
#include <math.h>

#include "pool/state.h"

/* Work that gives a connection back this often keeps nobody waiting for long. */
#define PROMPT_TURNOVER (10 * CS_MILLISECOND)
#define STARVING CS_SECOND
/* An answer stands this long unless more come free, and is looked at again this soon if nothing happens. */
#define ANSWER_LASTS (5 * CS_MILLISECOND)
#define LOOK_AGAIN (50 * CS_MILLISECOND)
#define LOAD_MARGIN 1.3
#define FREQUENT 2.0 /* calls a second */
enum {
    QUICKER = 3,       /* times */
    MOST_WEIGHED = 64, /* of the work that came last */
    ROOMY = 8          /* a pool of this size can spare one for a jam that has not begun */
};

/* The waiter's own work, as it is judged. */
typedef struct {
    const cs_work *work;
    cs_time pace, patience;
    int64_t priority;
    bool is_jammed;
} taker;

/* The work that it should leave room for. */
typedef struct {
    bool any;
    int64_t busy;
    double rate;
    double shortfall; /* the connections that it needs on average, and does not hold now */
    double variance;  /* of its need, less for work so quick that it can wait for its own */
} others;

cs_time cs_bearable_wait(const cs_waiter *waiter) {
    return cs_earlier(STARVING, (waiter->deadline - waiter->arrived) / 2);
}

static bool is_jammed(const cs_work *work, cs_time pace) {
    return pace >= CS_SLOW && pace >= PROMPT_TURNOVER * work->busy;
}

static void weigh(const cs_pool *pool, const taker *self, const cs_work *work, others *sum) {
    if (work == self->work || work->priority < self->priority ||
        !cs_work_is_expected(work, self->patience, pool->now))
        return;
    cs_time pace = cs_work_pace(pool, work);
    double rate = cs_work_rate(work, pool->now), load = rate * cs_to_seconds(pace);
    bool is_quicker = self->pace >= CS_SLOW && QUICKER * pace <= self->pace;
    bool is_lighter = work->busy < self->work->busy && 2 * load <= (double)self->work->busy;
    if (!(is_quicker || is_lighter) || (work->busy > self->work->busy && is_jammed(work, pace)))
        return;
    sum->any = true;
    sum->busy += work->busy;
    sum->rate += rate;
    if (self->is_jammed) {
        double deviations = fmin(2, (double)pace / (double)CS_SLOW);
        sum->shortfall += fmax(LOAD_MARGIN * load - (double)work->busy, 0);
        sum->variance += load * deviations * deviations;
    } else if (is_quicker) {
        sum->shortfall += fmax(load - (double)work->busy, 0);
    }
}

/* How long the same statement has been stuck for `count` other clients or keys while this work finished none,
 * or 0. One client may be stuck by itself, but for two it is likely to be the statement. */
static cs_time stuck_elsewhere(const cs_pool *pool, const cs_work *work, int count, bool for_keys) {
    const cs_link *all = &pool->works.table.all, *link = all->prev;
    cs_time shortest = CS_NEVER;
    for (int left = MOST_WEIGHED; link != all && left > 0; link = link->prev, left--) {
        const cs_work *other = CS_ENTRY_OF(link, cs_work);
        if (other == work || other->statement != work->statement || (other->of_key && !for_keys))
            continue;
        cs_time pace = cs_work_pace(pool, other);
        if (pace < cs_most(CS_SLOW, QUICKER * other->hold) || pool->now - work->released_at < pace)
            continue;
        shortest = cs_earlier(shortest, pace);
        if (--count == 0)
            return shortest;
    }
    return 0;
}

/* Behind leases that last, work that holds nothing would wait for ever. */
static bool is_starving(const cs_pool *pool, const cs_waiter *waiter, const taker *self) {
    return self->work->busy == 0 &&
           pool->now - cs_most(waiter->arrived, pool->works.slow_release_at) >= self->patience &&
           !stuck_elsewhere(pool, self->work, 1, true);
}

static int64_t room_to_leave(const cs_pool *pool, const cs_waiter *waiter, int64_t open, int64_t free) {
    const cs_work *work = waiter->account.work;
    int64_t quarter = cs_most(open / 4, 1);
    taker self = {work, cs_work_pace(pool, work), cs_bearable_wait(waiter),
                  waiter->account.lane->rule->priority, false};
    if (work->of_client && free <= quarter && pool->counts[CS_SLOT_IDLE] > 0)
        self.pace = cs_most(self.pace, stuck_elsewhere(pool, work, 2, false));
    self.is_jammed = is_jammed(work, self.pace);
    /* A lock can fill a pool sooner than any call is seen to be slow, so these two go by counts. */
    bool is_piling_up = work->taken >= 2 && 2 * work->taken >= open && free <= quarter;
    bool would_take_last = open >= ROOMY && 2 * work->busy >= open && free == 1;
    if (self.pace < CS_SLOW && !is_piling_up && !would_take_last)
        return 0;

    others sum = {0};
    const cs_link *all = &pool->works.table.all, *link = all->prev;
    for (int left = MOST_WEIGHED; link != all && left > 0; link = link->prev, left--)
        weigh(pool, &self, CS_ENTRY_OF(link, cs_work), &sum);
    /* However much the others need, a quarter of the pool is for the rest. */
    if (!sum.any || open - free - sum.busy < quarter || is_starving(pool, waiter, &self))
        return 0;
    double need = self.is_jammed ? ceil(sum.shortfall + sqrt(sum.variance)) : floor(sum.shortfall);
    int64_t least = self.is_jammed || is_piling_up || would_take_last;
    if (sum.rate >= FREQUENT)
        least = is_piling_up ? quarter : least + (self.is_jammed && open >= 2 * ROOMY);
    return cs_most((int64_t)fmin(need, (double)open), least - (self.is_jammed ? 0 : sum.busy));
}

int64_t cs_restraint(cs_pool *pool, const cs_waiter *waiter) {
    cs_work *work = waiter->account.work;
    if (pool->works.table.count < 2 || pool->closing || cs_lane_claims(waiter->account.lane))
        return 0;
    /* With none free, the question is whether it could have the next. */
    int64_t open = cs_open(pool) - cs_kept(pool), free = cs_most(open - pool->counts[CS_SLOT_BUSY], 1);
    if (pool->now >= work->restraint.until || free > work->restraint.free) {
        int64_t room = room_to_leave(pool, waiter, open, free);
        if (free > room) {
            work->restraint.room = work->restraint.until = 0;
            return 0;
        }
        work->restraint.free = free;
        work->restraint.room = room;
        work->restraint.until = pool->now + cs_earlier(ANSWER_LASTS, cs_bearable_wait(waiter) / 2);
    }
    cs_wake_at(pool,
               pool->now + cs_most(cs_earlier(LOOK_AGAIN, cs_bearable_wait(waiter) / 2), CS_MILLISECOND));
    return work->restraint.room;
}
