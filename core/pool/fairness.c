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
/* A connection that has been out for longer is more likely kept on purpose than stuck on a lock. */
#define LONGEST_STALL (60 * CS_SECOND)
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
    bool is_jammed;  /* it gives connections back too seldom for others to wait for them */
    bool is_stalled; /* its calls are taking far longer than they did, so more of them would only wait too */
    /* A lock can fill a pool sooner than any call is seen to be slow, so the rest need no proof of that. */
    bool is_piling_up; /* it takes the last connections, and has stopped giving any back */
    bool is_dominant;  /* it takes the last connections, and holds most of the others */
    bool is_suspect;   /* other work has stalled, and it has not run since: `pace` is theirs */
} taker;

/* The work that it should leave room for. */
typedef struct {
    int count;
    int64_t busy;
    double rate, load;        /* calls a second, and the connections that those keep busy */
    double shortfall;         /* of each one's load, with a margin, that it does not hold now; or its queue */
    double quicker_shortfall; /* with no margin, and only of work that is quicker */
    double variance; /* of the load, less for work so quick that it can wait for its own connections */
} others;

cs_time cs_bearable_wait(const cs_waiter *waiter) {
    return cs_earlier(STARVING, (waiter->deadline - waiter->arrived) / 2);
}

static int64_t quarter_of(int64_t open) {
    return cs_most(open / 4, 1);
}

/* The works that came last, but for `own`. */
static size_t list_recent(const cs_pool *pool, const cs_work *own, const cs_work *recent[MOST_WEIGHED]) {
    size_t count = 0;
    const cs_link *all = &pool->works.table.all;
    for (const cs_link *link = all->prev; link != all && count < MOST_WEIGHED; link = link->prev)
        if (CS_ENTRY_OF(link, cs_work) != own)
            recent[count++] = CS_ENTRY_OF(link, cs_work);
    return count;
}

/* ---- The waiter's work ---- */

static bool is_jammed(const cs_work *work, cs_time pace) {
    return pace >= CS_SLOW && pace >= PROMPT_TURNOVER * work->busy;
}

static bool is_overdue(const cs_work *work, cs_time pace) {
    return pace >= CS_SLOW + QUICKER * work->hold;
}

/* Weaker evidence, for when there is no time to wait for better. */
static bool is_late(const cs_work *work, cs_time pace) {
    return pace >= PROMPT_TURNOVER / 2 + work->hold + work->hold / 2;
}

/* How long two other works have been stalled since this one last ran, or 0. One may be stuck by itself, but
 * two point to a lock that stops more. Hot keys count as one, since their rows explain them. Work that never
 * ran may merely be slow, which says something only of other such work. */
static cs_time stall_elsewhere(const cs_pool *pool, const cs_work *work, bool is_urgent) {
    cs_time silence = pool->now - work->released_at, first = 0;
    if (silence < PROMPT_TURNOVER / 2)
        return 0;
    const cs_work *recent[MOST_WEIGHED];
    bool first_is_key = false;
    for (size_t i = 0, count = list_recent(pool, work, recent); i < count; i++) {
        const cs_work *other = recent[i];
        cs_time pace = cs_work_pace(pool, other);
        if (!(is_urgent ? is_late : is_overdue)(other, pace) || pace > cs_earlier(silence, LONGEST_STALL) ||
            (work->released_at && !other->released_at) || (first_is_key && other->of_key && !work->of_key))
            continue;
        if (first)
            return cs_earlier(first, pace);
        first = pace;
        first_is_key = other->of_key;
    }
    return 0;
}

static taker judge(const cs_pool *pool, const cs_waiter *waiter, int64_t open, int64_t free) {
    const cs_work *work = waiter->account.work;
    taker self = {.work = work,
                  .pace = cs_work_pace(pool, work),
                  .patience = cs_bearable_wait(waiter),
                  .priority = waiter->account.lane->rule->priority};
    self.is_stalled = work->released_at && is_overdue(work, self.pace);
    if (free <= quarter_of(open)) {
        self.is_piling_up = 2 * work->taken >= open && (work->taken >= 2 || self.pace > QUICKER * work->hold);
        self.is_dominant = 2 * work->busy >= open && (open >= ROOMY || self.pace >= CS_SLOW);
    }
    cs_time stall =
        !self.is_stalled && 2 * free <= open ? stall_elsewhere(pool, work, free <= quarter_of(open)) : 0;
    self.is_suspect = stall > 0;
    self.pace = cs_most(self.pace, stall);
    self.is_jammed = self.is_suspect || is_jammed(work, self.pace);
    return self;
}

/* Behind leases that last, slow work that holds nothing would wait for ever. */
static bool is_starving(const cs_pool *pool, const cs_waiter *waiter, const taker *self) {
    return self->work->busy == 0 && !self->is_suspect && !self->work->of_key &&
           pool->now - cs_most(waiter->arrived, pool->works.slow_release_at) >= self->patience;
}

/* ---- The others ---- */

static bool deserves_room(const cs_pool *pool, const taker *self, const cs_work *work, cs_time pace,
                          double load) {
    /* Of two that have not run since a stall began, the more frequent is tried first. */
    bool is_in_doubt = self->is_suspect && pool->now - work->released_at > self->pace &&
                       cs_work_rate(work, pool->now) <= cs_work_rate(self->work, pool->now);
    /* No room would be enough for that, and it has had its share. */
    bool is_overloaded =
        work->busy > self->work->busy && is_jammed(work, pace) && 4 * load > 3 * (double)cs_open(pool);
    return work->priority >= self->priority && !is_in_doubt && !is_overloaded &&
           cs_work_is_expected(work, self->patience, pool->now);
}

static void weigh(const cs_pool *pool, const taker *self, const cs_work *work, others *sum) {
    cs_time pace = cs_work_pace(pool, work);
    double rate = cs_work_rate(work, pool->now), load = rate * cs_to_seconds(pace);
    if (!deserves_room(pool, self, work, pace, load))
        return;
    bool may_stall = self->is_piling_up || self->is_suspect || (self->work->of_key && !work->of_key);
    bool is_quicker = (self->pace >= CS_SLOW && QUICKER * pace <= self->pace) ||
                      (may_stall && (work->hold < CS_SLOW || self->is_suspect) && !is_overdue(work, pace));
    bool is_lighter = work->busy < self->work->busy && 2 * load <= (double)self->work->busy;
    if (!is_quicker && !is_lighter)
        return;
    double deviations = fmin(2, (double)pace / (double)CS_SLOW);
    sum->count++;
    sum->busy += work->busy;
    sum->rate += rate;
    sum->load += load;
    double queued = is_quicker && work->lines.root ? (double)cs_work_first_line(work)->waiting : 0;
    sum->shortfall += fmax(LOAD_MARGIN * load - (double)work->busy, queued);
    sum->quicker_shortfall += is_quicker ? fmax(load - (double)work->busy, queued) : 0;
    sum->variance += load * deviations * deviations;
}

/* The free connections that they should have. */
static double need_of(const others *sum, const taker *self, int64_t open) {
    double quarter = (double)quarter_of(open), busy = (double)sum->busy, need = floor(sum->quicker_shortfall);
    bool are_frequent = sum->rate >= FREQUENT;
    if (self->is_jammed)
        need = fmax(ceil(sum->shortfall + sqrt(sum->variance)), 1 + (are_frequent && open >= 2 * ROOMY));
    if (self->is_dominant)
        need = fmax(need, fmin(floor(sum->load) + 1, quarter) - busy);
    if (self->is_piling_up)
        need = fmax(need, (are_frequent ? quarter : 1) - busy);
    if (self->is_stalled && are_frequent)
        need = fmax(need, floor((double)open / 2) - busy);
    /* A hot key gains little by one more, and the other keys may come to be stuck as it is. */
    if (self->work->of_key)
        need = fmax(need, fmin(sum->count, open >= 4 ? 2 : 1) - (self->is_jammed ? 0 : busy));
    return fmin(need, (double)open);
}

/* ---- The answer ---- */

static int64_t room_to_leave(const cs_pool *pool, const cs_waiter *waiter, int64_t open, int64_t free) {
    taker self = judge(pool, waiter, open, free);
    if (self.pace < CS_SLOW && !self.is_suspect && !self.is_piling_up && !self.is_dominant &&
        !(self.work->of_key && free <= 2))
        return 0;
    others sum = {0};
    const cs_work *recent[MOST_WEIGHED];
    for (size_t i = 0, count = list_recent(pool, self.work, recent); i < count; i++)
        weigh(pool, &self, recent[i], &sum);
    /* However much the others need, a quarter of the pool is for the rest. */
    if (sum.count == 0 || open - free - sum.busy < quarter_of(open) || is_starving(pool, waiter, &self))
        return 0;
    return (int64_t)need_of(&sum, &self, open);
}

int64_t cs_restraint(cs_pool *pool, const cs_waiter *waiter) {
    cs_work *work = waiter->account.work;
    if (pool->works.table.count < 2 || pool->closing || cs_lane_claims(waiter->account.lane))
        return 0;
    /* With none free, the question is whether it could have the next. */
    int64_t open = cs_open(pool) - cs_kept(pool), free = cs_most(open - pool->counts[CS_SLOT_BUSY], 1);
    cs_time soon = cs_bearable_wait(waiter) / 2;
    if (pool->now >= work->restraint.until || free > work->restraint.free) {
        int64_t room = room_to_leave(pool, waiter, open, free);
        if (free > room) {
            work->restraint.room = work->restraint.until = 0;
            return 0;
        }
        work->restraint.free = free;
        work->restraint.room = room;
        work->restraint.until = pool->now + cs_earlier(ANSWER_LASTS, soon);
    }
    cs_wake_at(pool, pool->now + cs_most(cs_earlier(LOOK_AGAIN, soon), CS_MILLISECOND));
    return work->restraint.room;
}
