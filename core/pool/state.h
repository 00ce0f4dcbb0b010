/* What the files of core/pool share. Nothing outside them includes it.
 *
 *   pool.c     making a pool, its effects, and the order in which it rebalances after a change
 *   layers.c   the settings in force: configuration, policy, override, limit, budget
 *   slots.c    a connection's states, checks and retirement
 *   growth.c   when to connect, backoff, and whether the database is down
 *   callers.c  acquiring and releasing
 *   sharers.c  several statements on one connection
 *   admit.c    who is refused, and in what words
 *   stalls.c   when a line's pace is no ground for refusing
 *   queue.c    who is next
 *   lines.c    the lanes and lines that waiters stand in
 *   fairness.c how many connections slow work leaves to the rest, by its symptoms.c
 *   accounts.c what a caller is counted under: clients.c, kinds.c, work.c and keys.c, each in a table.c
 *   deadlock.c whether the queue can move at all
 *   stats.c    readings, and tallies.c those that a recording takes
 */
#ifndef CS_POOL_STATE_H
#define CS_POOL_STATE_H

#include "metrics/events.h"
#include "pool/accounts.h"

#define CS_SLOT_OF(pointer) CS_CONTAINER(pointer, cs_slot, link)
#define CS_WAITER_OF(pointer) CS_CONTAINER(pointer, cs_waiter, link)

/* Work that keeps a connection this long is slow. */
#define CS_SLOW (25 * CS_MILLISECOND)
#define CS_UNNAMED "(unnamed)"

typedef struct {
    cistern_options *given, *configured; /* without and with the defaults */
    cistern_options *decided, *override;
    cs_time override_end;
    bool budgeted;
    cs_fleet fleet;
    /* How many it could have before the budget last cut it, or 0 once that is of no account. */
    int64_t cut_from;
    cs_time cut_at;
    int64_t outside;
    /* These follow from the above. */
    int64_t ceiling;              /* the slots that `limit` and the budget leave room for */
    int64_t asked_min, asked_max; /* before the ceiling */
    int64_t reserve_cut;          /* how much of the reserves does not fit */
} cs_layers;

typedef struct {
    int64_t window; /* connects that may run at once */
    bool probe_wanted;
    bool tries_once; /* see cistern_pool_try_once */
    struct {
        cs_time at;      /* or 0 */
        uint64_t opened; /* it holds until that count changes */
    } gives_up;
    bool failing, down;
    const char *held; /* see cs_pool_hold */
    bool keeps_old;
    cs_time failing_since, down_since, retry_at, backoff;
    cs_time connect_time; /* a moving average */
} cs_growth;

struct cs_pool {
    cs_settings settings;
    cs_time now; /* never steps back */
    cs_time due;
    bool started, paused, closing, lingering, hasty, transient;
    cs_link slots[CS_SLOT_STATES]; /* idle ones from the most recently used; others in order of entry */
    int64_t counts[CS_SLOT_STATES];
    int64_t internal_busy;
    cs_link effects, answers;
    /* Changes when a connection breaks, which puts every other in doubt until it passes a check. */
    unsigned trust;
    cs_time doubted_at, sweep_at, swept_at;
    cs_time replace_at, replace_gap;
    int64_t peak; /* see cs_needs */
    uint64_t last_id, random;
    size_t slot_size;
    cs_event_sink sink;
    cs_queue queue;
    cs_growth growth;
    cs_layers layers;
    cistern_stats stats;
    cs_clients clients;
    cs_kinds kinds;
    cs_works works;
    cs_keys keys;
};

static inline int64_t cs_least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t cs_most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t cs_in_use(const cs_pool *pool) {
    return pool->counts[CS_SLOT_BUSY] + pool->counts[CS_SLOT_CLEANING];
}

static inline int64_t cs_open(const cs_pool *pool) {
    return cs_in_use(pool) + pool->counts[CS_SLOT_IDLE] + pool->counts[CS_SLOT_CHECKING];
}

static inline int64_t cs_total(const cs_pool *pool) {
    return cs_open(pool) + pool->counts[CS_SLOT_CONNECTING] + pool->counts[CS_SLOT_CLOSING];
}

/* Connections that only a client with a reserve may take. */
static inline int64_t cs_kept(const cs_pool *pool) {
    return cs_most(pool->queue.unmet - pool->layers.reserve_cut, 0);
}

/* Whether one more connection for this lane would come out of another's reserve. */
static inline bool cs_lane_crowded(const cs_pool *pool, const cs_lane *lane) {
    return cs_kept(pool) > 0 && !cs_lane_claims(lane) &&
           cs_in_use(pool) + cs_kept(pool) >= pool->settings.max;
}

/* Waiters that would take a connection now. */
static inline int64_t cs_demand(const cs_pool *pool) {
    return pool->queue.internal_waiting + (pool->paused ? 0 : pool->queue.demand);
}

static inline void cs_note_peak(cs_pool *pool) {
    int64_t callers = pool->counts[CS_SLOT_BUSY] - pool->internal_busy + pool->queue.demand;
    pool->peak = cs_most(pool->peak, callers);
}

static inline void cs_wake_at(cs_pool *pool, cs_time when) {
    pool->due = cs_earlier(pool->due, when);
}

/* Every call that is given the time starts here. */
static inline void cs_advance(cs_pool *pool, cs_time now) {
    if (now <= pool->now)
        return;
    double seconds = (double)(now - pool->now) * 1e-9;
    pool->stats.busy_seconds += seconds * (double)cs_in_use(pool);
    pool->stats.open_seconds += seconds * (double)cs_open(pool);
    pool->stats.max_seconds += seconds * (double)pool->settings.max;
    pool->now = now;
}

static inline bool cs_wants(const cs_pool *pool, cistern_event_type type) {
    return pool->sink.emit && (__atomic_load_n(pool->sink.mask, __ATOMIC_RELAXED) >> type & 1);
}

static inline void cs_emit_locked(const cs_pool *pool, cistern_event_type type, const cistern_field *fields,
                                  size_t count) {
    pool->sink.emit(pool->sink.context, type, fields, count);
}

/* pool.c */
/* Brings everything into line after a change: lends, closes, checks and opens what it must. */
void cs_rebalance(cs_pool *pool);
/* From 0 up to 1. */
double cs_random(cs_pool *pool);

/* layers.c */
/* Works out the settings in force again, and announces a change. */
void cs_layers_apply(cs_pool *pool, const char *source, const char *reason, bool rules_changed);
void cs_layers_tick(cs_pool *pool);
void cs_layers_free(cs_layers *layers);

/* slots.c */
cs_slot *cs_slot_open(cs_pool *pool);
void cs_slot_move(cs_pool *pool, cs_slot *slot, cs_slot_state state);
void cs_slot_free(cs_pool *pool, cs_slot *slot);
void cs_slot_close(cs_pool *pool, cs_slot *slot, cistern_close_reason reason);
/* Whether it must close when it next comes back; if so, sets its close_reason. */
bool cs_slot_spent(const cs_pool *pool, cs_slot *slot);
/* Takes back a slot that works: it becomes idle, or closes. */
void cs_slot_rest(cs_pool *pool, cs_slot *slot);
/* The most recently used idle slot that can be lent without a check, or NULL. */
cs_slot *cs_slots_lendable(cs_pool *pool);
/* How many have been in `state` for less than `patience`. Asks for a tick when that number will fall. */
int64_t cs_slots_prompt(cs_pool *pool, cs_slot_state state, cs_time patience);
/* After they were on hold. The overdue retire in turn, so that the rest stay if connects prove to fail. */
void cs_slots_resume_lifetimes(cs_pool *pool);
void cs_slots_trim(cs_pool *pool);
/* Starts checks for the waiters, and returns how many slots should be free in a moment. */
int64_t cs_slots_check(cs_pool *pool);
void cs_slots_doubt(cs_pool *pool, const cs_slot *culprit);
void cs_slots_tick(cs_pool *pool);

/* growth.c */
/* `max`, unless slow leases from before a budget's cut fill that: then one more than those. */
int64_t cs_growth_allowance(cs_pool *pool);
/* How many may be open: the allowance, and one more while slow housekeeping keeps one from callers.
 */
int64_t cs_growth_most(cs_pool *pool);
void cs_growth_plan(cs_pool *pool, int64_t soon_free);
/* The cause of the failures may be gone: try at once, and let callers queue again. */
void cs_growth_retry(cs_pool *pool);
bool cs_growth_fails_fast(const cs_pool *pool);
void cs_growth_tick(cs_pool *pool);

/* callers.c */
void cs_count_grant(cs_pool *pool, cs_waiter *waiter, cs_slot *slot);
void cs_count_release(cs_pool *pool, const cs_account *account, cs_time held);
void cs_serve_internal(cs_pool *pool);
void cs_serve(cs_pool *pool);

/* sharers.c */
/* For a caller that has just arrived: true if its `group` is now its answer. */
bool cs_join_group(cs_pool *pool, cs_waiter *waiter);
/* One of several callers leaves a slot after `held`, and has its account back. */
void cs_leave_sharers(cs_pool *pool, cs_waiter *waiter, cs_time held);

/* admit.c */
/* Applies its rule to a new caller. NULL, or the refusal. */
cistern_error *cs_admit_client(cs_pool *pool, const cs_account *account);
/* Refuses the waiter that has just joined the queue, or a less deserving one, if the queue cannot hold it. */
void cs_admit_waiter(cs_pool *pool, cs_waiter *waiter);
/* Answers a queued waiter with `error`. */
void cs_refuse(cs_pool *pool, cs_waiter *waiter, cistern_error *error);
void cs_refuse_all(cs_pool *pool, cistern_error *(*make)(cs_pool *pool));
/* Counts and announces a refusal, and closes the waiter's account. */
void cs_note_refusal(cs_pool *pool, cs_waiter *waiter, cistern_error *error);
cistern_error *cs_error_closed(cs_pool *pool);
cistern_error *cs_error_unavailable(cs_pool *pool);
cistern_error *cs_error_denied(cs_pool *pool, const cs_account *account);
cistern_error *cs_error_timeout(cs_pool *pool, const cs_waiter *waiter);

#endif
