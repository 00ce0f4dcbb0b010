/* How many open connections a waiter must leave to other work.
 *
 * Serving the kind that holds least is enough while connections keep coming back. Work that is slow or stuck
 * gives none back in time, so it leaves room beforehand: what quicker or lighter work is expected to need.
 * With no such work there is none to leave, and a reserve or a higher priority is not asked to.
 *
 * An answer has three steps: symptoms.c judges the waiter's work, a survey adds up the work that it should
 * leave room for, and each symptom then asks for so much room, of which the most counts.
 */
#include <math.h>

#include "pool/symptoms.h"

#define STARVING CS_SECOND
/* An answer stands this long unless more come free, and is looked at again this soon if nothing happens. */
#define ANSWER_LASTS (5 * CS_MILLISECOND)
#define LOOK_AGAIN (50 * CS_MILLISECOND)
#define LOAD_MARGIN 1.3
#define FREQUENT 2.0 /* calls a second */
/* Work is overloaded while the whole load is past this share of `max`, and for a while after. */
#define OVERLOAD 1.1
#define STAYS_OVERLOADED (2 * CS_SECOND)
/* The longest that frequent work should wait for a release, if sound work leaves it no room. */
#define TOLERABLE_GAP (50 * CS_MILLISECOND)

/* A waiter that asks for one of `free` connections, out of `open`. */
typedef struct {
    cs_work *work;
    cs_symptoms shows;
    const cs_lane *within; /* if those are the places under its cap, and not the pool's */
    int64_t open, free, most, priority;
    cs_time arrived, patience;
} request;

typedef struct {
    /* The work that it should leave room for. */
    int count;
    int64_t busy;
    int64_t moving;           /* connections of any work that is on time, and is not piling up too */
    double rate, load;        /* calls a second, and the connections that those keep busy */
    double shortfall;         /* of each one's load, with a margin, that it does not hold now; or its queue */
    double quicker_shortfall; /* with no margin, and only of work that is quicker */
    double variance; /* of the load, less for work so quick that it can wait for its own connections */
    /* The rest, its own work included. */
    double rest_load;
    double turnover; /* connections given back a second */
} survey;

cs_time cs_bearable_wait(const cs_waiter *waiter) {
    return cs_earlier(STARVING, (waiter->deadline - waiter->arrived) / 2);
}

/* ---- Who needs room ---- */

static bool may_have_room(const cs_pool *pool, const request *self, const cs_work *work, cs_time pace,
                          double load) {
    /* Of two that have not run since a stall began, the more frequent is tried first. */
    bool is_in_doubt = self->shows.is_suspect && pool->now - work->released_at > self->shows.pace &&
                       cs_work_rate(work, pool->now) <= cs_work_rate(self->work, pool->now);
    bool is_waiting_its_turn = work->restraint.as_suspect && work->lines.root && !self->shows.is_stalled;
    /* No room would be enough for that, and it has had its share. */
    bool is_overloaded =
        work->busy > self->work->busy && cs_is_jammed(work, pace) && 4 * load > 3 * (double)self->open;
    return work->priority >= self->priority && !is_in_doubt && !is_waiting_its_turn && !is_overloaded &&
           cs_work_is_expected(work, self->patience, pool->now);
}

/* Until the waiter's work is seen to be slow, any work that is on time may prove to be the quicker. A hot
 * key's is taken to be slower than that of the other keys. */
static bool is_quicker(const request *self, const cs_work *work, cs_time pace) {
    if (self->shows.pace >= CS_SLOW && CS_FAR * pace <= self->shows.pace)
        return true;
    bool is_hotter = self->work->of_key && !work->of_key;
    if (is_hotter && work->statement == self->work->statement)
        return !cs_is_overdue(work, pace);
    bool may_stall = self->shows.is_piling_up || is_hotter;
    return (self->shows.is_suspect || (may_stall && work->hold < CS_SLOW)) && !cs_is_late(work, pace);
}

/* How many of its calls one connection serves at once. */
static double depth_of(const cs_pool *pool, const cs_work *work) {
    return work->shares ? (double)pool->settings.pipeline : 1;
}

static double load_of(const cs_pool *pool, const cs_work *work, cs_time pace) {
    return cs_work_rate(work, pool->now) * cs_to_seconds(pace) / depth_of(pool, work);
}

static void add_to_rest(survey *sum, const cs_work *work, cs_time pace, double load) {
    sum->rest_load += load;
    if (work->released_at && !cs_is_overdue(work, pace))
        sum->turnover += (double)work->busy / cs_to_seconds(pace + 1);
}

static void weigh(const cs_pool *pool, const request *self, const cs_work *work, survey *sum) {
    cs_time pace = cs_work_pace(pool, work);
    double load = load_of(pool, work, pace), busy = (double)work->busy;
    bool quicker = is_quicker(self, work, pace);
    bool lighter = work->busy < self->work->busy && 2 * load <= (double)self->work->busy;
    bool moving = self->shows.is_piling_up && !cs_is_late(work, pace) && !work->lines.root;
    bool has_room = (quicker || lighter || moving) && may_have_room(pool, self, work, pace, load);
    if (has_room) {
        sum->count++;
        sum->rate += cs_work_rate(work, pool->now);
        sum->moving += work->taken < 2 ? work->busy : 0;
    }
    if (!has_room || !(quicker || lighter)) {
        add_to_rest(sum, work, pace, load);
        return;
    }
    double deviations = fmin(2, (double)pace / (double)CS_SLOW);
    double queued =
        quicker && work->lines.root ? (double)cs_work_first_line(work)->waiting / depth_of(pool, work) : 0;
    /* Where both may be piling up, it is no proof that the others have their part. */
    sum->busy += self->shows.is_piling_up && self->shows.pace < CS_SLOW && work->taken >= 2 ? 0 : work->busy;
    sum->load += load;
    sum->shortfall += fmax(LOAD_MARGIN * load - busy, queued);
    sum->quicker_shortfall += quicker ? fmax(load - busy, queued) : 0;
    sum->variance += load * deviations * deviations;
}

static survey survey_for(const cs_pool *pool, const request *self) {
    survey sum = {0};
    add_to_rest(&sum, self->work, self->shows.pace, load_of(pool, self->work, self->shows.pace));
    const cs_work *recent[CS_MOST_WEIGHED];
    for (size_t i = 0, count = cs_list_recent(pool, self->work, recent); i < count; i++)
        if (!self->within || recent[i]->lane == self->within)
            weigh(pool, self, recent[i], &sum);
    return sum;
}

/* ---- How much ---- */

/* How long others would wait for a release, were the waiter to take the last connection. */
static cs_time release_gap(const survey *sum, const request *self) {
    return cs_from_seconds(1 / (sum->turnover + 1 / cs_to_seconds(self->shows.pace + 1)));
}

static int64_t need_of(const survey *sum, const request *self) {
    const cs_symptoms *shows = &self->shows;
    double quarter = (double)cs_quarter_of(self->open), busy = (double)sum->busy;
    bool are_frequent = sum->rate >= FREQUENT;
    /* Other slow work may be giving connections back often enough for both. */
    cs_time prompt = shows->is_sound ? TOLERABLE_GAP : CS_PROMPT_TURNOVER;
    bool is_jammed =
        shows->is_jammed && (shows->is_suspect || shows->is_stalled || release_gap(sum, self) > prompt);
    double need = floor(sum->quicker_shortfall);
    if (is_jammed)
        need = fmax(ceil(sum->shortfall + sqrt(sum->variance)),
                    1 + (are_frequent && self->open >= 2 * (int64_t)CS_ROOMY));
    if (shows->is_dominant || (shows->is_jammed && !shows->is_sound))
        need = fmax(need, fmin(floor(sum->load) + 1, quarter) - busy);
    if (shows->is_piling_up || shows->is_suspect)
        need = fmax(need, (are_frequent ? quarter : 1) - (double)sum->moving);
    if (shows->is_stalled && are_frequent)
        need = fmax(need, floor((double)self->open / 2) - busy);
    /* A hot key gains little by one more, and the other keys may come to be stuck as it is. */
    if (self->work->of_key)
        need = fmax(need, fmin(sum->count, self->open >= 4 ? 2 : 1) - (is_jammed ? 0 : busy));
    return (int64_t)fmin(need, (double)self->open);
}

/* Behind leases that last, slow work that holds nothing would wait for ever. */
static bool is_starving(const cs_pool *pool, const request *self, const survey *sum) {
    return sum->turnover == 0 && self->work->busy == 0 && !self->shows.is_suspect && !self->work->of_key &&
           pool->now - cs_most(self->arrived, pool->works.slow_release_at) >= self->patience;
}

/* Work that is slow by nature, in a pool that has enough for all, must not be refused for the sake of room.
 * It gives way for a few releases, and no longer. */
static bool has_given_way_enough(const cs_pool *pool, const request *self, const survey *sum) {
    cs_work *work = self->work;
    cs_time waited = pool->now - self->arrived, pace = self->shows.pace;
    bool fits = sum->load + sum->rest_load <= OVERLOAD * (double)self->most;
    if (!fits && waited >= self->patience)
        work->overloaded_until = pool->now + cs_most(STAYS_OVERLOADED, 2 * pace);
    if (!fits || !self->shows.is_sound || pool->now < work->overloaded_until)
        return false;
    /* The load of new work is not known yet. */
    return sum->rate < FREQUENT || (pool->now - work->first_at >= STAYS_OVERLOADED &&
                                    waited >= cs_earlier(self->patience / 2, 4 * pace / (work->busy + 1)));
}

/* A member of a fleet sees only its own part of a jam, so its slow work can look sound, take the last
 * connection of its share, and keep it behind everyone else's. A short wait shows the jam, or gets it a
 * larger share. */
static bool spares_last_of_share(const cs_pool *pool, const request *self, const survey *sum) {
    int64_t max = pool->settings.max;
    bool fills_share = pool->layers.fleet.members > 1 && max < pool->layers.asked_max && self->open >= max;
    return fills_share && self->shows.pace >= CS_SLOW && sum->rate >= FREQUENT &&
           pool->now - self->arrived < self->patience / 2;
}

static int64_t room_to_leave(const cs_pool *pool, const request *self) {
    const cs_symptoms *shows = &self->shows;
    if (shows->pace < CS_SLOW && !shows->is_suspect && !shows->is_piling_up && !shows->is_dominant &&
        !(self->work->of_key && self->free <= 2))
        return 0;
    survey sum = survey_for(pool, self);
    /* However much the others need, a quarter of the pool is for the rest. */
    if (sum.count == 0 || self->open - self->free - sum.busy < cs_quarter_of(self->open) ||
        is_starving(pool, self, &sum))
        return 0;
    int64_t need = need_of(&sum, self);
    if (has_given_way_enough(pool, self, &sum)) {
        cs_time tolerable = sum.rate < FREQUENT ? self->patience / 2 : TOLERABLE_GAP;
        need = cs_least(need, shows->is_dominant || release_gap(&sum, self) > tolerable);
    }
    return cs_most(need, spares_last_of_share(pool, self, &sum));
}

/* Asks, and keeps the answer if it holds the work back. */
static bool is_held_back(const cs_pool *pool, request *self) {
    self->shows = cs_symptoms_of(pool, self->work, self->open, self->free);
    int64_t room = room_to_leave(pool, self);
    if (self->free > room)
        return false;
    self->work->restraint =
        (cs_last_restraint){.room = room,
                            .until = pool->now + cs_earlier(ANSWER_LASTS, self->patience / 2),
                            .as_suspect = self->shows.is_suspect,
                            .though_sound = self->shows.is_sound};
    return true;
}

/* To the work under it, a cap is a pool of its own. Work that many clients have in common is under no one
 * cap. */
static bool is_held_back_within_cap(const cs_pool *pool, const cs_account *account, request *self) {
    const cs_lane *lane = account->lane;
    if (lane->cap >= pool->settings.max || (lane != &lane->group->lane && !account->kind->is_client))
        return false;
    self->within = lane;
    self->open = self->most = lane->cap;
    self->free = cs_most(lane->cap - lane->busy, 1);
    return is_held_back(pool, self);
}

int64_t cs_restraint(cs_pool *pool, const cs_waiter *waiter) {
    cs_work *work = waiter->account.work;
    const cs_lane *lane = waiter->account.lane;
    if (pool->works.table.count < 2 || pool->closing || cs_lane_claims(lane))
        return 0;
    /* With none free, the question is whether it could have the next. */
    int64_t open = cs_open(pool) - cs_kept(pool), free = cs_most(open - pool->counts[CS_SLOT_BUSY], 1);
    cs_time patience = cs_bearable_wait(waiter);
    if (pool->now >= work->restraint.until || free > work->restraint.free ||
        lane->busy < work->restraint.lane_busy) {
        request self = {.work = work,
                        .open = open,
                        .free = free,
                        .most = pool->settings.max,
                        .priority = lane->rule->priority,
                        .arrived = waiter->arrived,
                        .patience = patience};
        work->restraint = (cs_last_restraint){0};
        if (!is_held_back(pool, &self) && !is_held_back_within_cap(pool, &waiter->account, &self))
            return 0;
        work->restraint.free = free;
        work->restraint.lane_busy = self.within ? lane->busy : 0;
    }
    cs_wake_at(pool, pool->now + cs_most(cs_earlier(LOOK_AGAIN, patience / 2), CS_MILLISECOND));
    return work->restraint.room;
}
