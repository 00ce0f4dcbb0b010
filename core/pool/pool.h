/* Who gets a connection, and how many exist.
 *
 * This is logic alone: no lock, I/O, thread or clock. Its driver (the engine, the simulator or a test)
 * calls it under one lock, gives it the time, and afterwards carries out the effects that it queued.
 * The time that the driver gives may step back a little, since threads read the clock before they lock.
 */
#ifndef CS_POOL_POOL_H
#define CS_POOL_POOL_H

#include "base/list.h"
#include "options/settings.h"

typedef struct cs_pool cs_pool;
typedef struct cs_client cs_client;
typedef struct cs_kind cs_kind;
typedef struct cs_work cs_work;
typedef struct cs_key cs_key;
typedef struct cs_lane cs_lane;
typedef struct cs_line cs_line;

/* What a waiter, and then its slot, is counted under. It is empty for housekeeping. */
typedef struct {
    cs_client *client;
    cs_kind *kind;
    cs_work *work;
    cs_key *key; /* or NULL */
    cs_lane *lane;
    cs_time service; /* for how long its statements have run */
    int64_t company; /* the connections that its key, or else its kind, held when it got its own */
} cs_account;

typedef enum {
    CS_SLOT_CONNECTING,
    CS_SLOT_IDLE,
    CS_SLOT_BUSY,
    CS_SLOT_CHECKING,
    CS_SLOT_CLEANING,
    CS_SLOT_CLOSING,
    CS_SLOT_STATES
} cs_slot_state;

/* Room for one connection. The driver's own struct starts with it, and only reads it. */
typedef struct cs_slot {
    cs_link link; /* in the list of its state */
    cs_slot_state state;
    uint64_t id; /* from 1, never reused */
    uint64_t uses;
    cs_time born;
    cs_time since; /* when it was lent if it is busy, and otherwise when a caller last released it */
    cistern_close_reason close_reason; /* once it is closing */
    bool probe;                        /* opened by cs_pool_probe */
    cs_time leaves_at;                 /* see cs_pool_dismiss; or 0 */
    /* The rest is the pool's own. */
    bool condemned, outdated, revoked, internal;
    unsigned trust; /* the pool's `trust` when it was last known to work */
    cs_link effect; /* in the pool's effects, while the driver has not taken the one that its state implies */
    cs_time entered; /* its state */
    cs_time rested;  /* `since`, kept across housekeeping so that this does not reset the idle age */
    cs_time verified;
    double lifetime_share;
    cs_time spared_until; /* its lifetime ends no sooner */
    cs_account account;
    const void *share_key;
    cs_link sharers; /* waiters, by their `line_link` */
} cs_slot;

/* A caller. The driver owns its memory, which must stay until it has an answer or is withdrawn, and for a
 * sharer until it has finished. */
typedef struct cs_waiter {
    /* Set by the driver. */
    const char *client; /* NULL if it has no name */
    const char *work;   /* its statement without literals, or its place, within CISTERN_NAME_SIZE; or NULL */
    uint64_t variant;   /* tells apart work of one name */
    bool has_strings;   /* its statement had several */
    /* A bit for each table that it is known to read, and another for each that it writes; or 0. */
    uint64_t tables;
    const char *key; /* what it contends for, or NULL */
    size_t key_length;
    cs_time query_timeout; /* its own, or 0. It is only tallied */
    cs_time timeout;       /* how long it may wait; with 0, as its rule or the pool says */
    /* When it must have ended. cs_pool_acquire brings that forward to the end of its wait, at which the
     * driver calls cs_pool_withdraw. */
    cs_time deadline;
    const void
        *share_key; /* not NULL if it has no key, and may share a connection that was lent under this */
    cs_slot *group; /* or NULL: a busy slot that it would rather share than have one of its own */
    bool internal;  /* see cistern_view */
    /* Set by the pool. */
    cs_time arrived;
    cs_slot *slot;        /* the answer: a busy slot, */
    cistern_error *error; /* or a refusal, which the driver frees */
    /* The rest is the pool's own. */
    cs_link link; /* in arrival order while it is queued, then among the answers */
    cs_link line_link;
    cs_line *line;
    cs_account account;
    uint64_t ticket;
    bool queued, retried;
    bool holds_place; /* among its key's `admitted` */
} cs_waiter;

typedef enum {
    CS_EFFECT_ANSWER,  /* `waiter` has left the queue with a slot or an error */
    CS_EFFECT_CONNECT, /* open `slot`, then call cs_pool_connected */
    CS_EFFECT_CHECK,   /* ping `slot`, then call cs_pool_restored */
    CS_EFFECT_CLOSE,   /* close `slot`, then call cs_pool_closed */
    CS_EFFECT_REVOKE   /* take back the busy `slot` for `reason` (a constant), then release it as usual */
} cs_effect_kind;

typedef struct {
    cs_effect_kind kind;
    cs_slot *slot;
    cs_waiter *waiter;
    const char *reason;
} cs_effect;

/* Where the pool's own events go: resize, down, up, timeout, rejected, violation and connect_error. `emit`
 * only queues, and is called only for a type whose bit is set in *mask. */
typedef struct {
    const uint32_t *mask;
    void (*emit)(void *context, cistern_event_type type, const cistern_field *fields, size_t count);
    void *context;
} cs_event_sink;

/* Slots are zeroed blocks of `slot_size` bytes. `sink` may be NULL. Nothing opens before cs_pool_tick. */
cs_pool *cs_pool_new(const cistern_options *options, size_t slot_size, const cs_event_sink *sink,
                     uint64_t seed, cs_time now, cistern_error **error);
/* Frees any slots that are left, too. */
void cs_pool_free(cs_pool *pool);
/* For a forked child: forgets every slot, waiter and effect without touching them, and zeroes the
 * statistics. The settings stay. */
void cs_pool_forget(cs_pool *pool, uint64_t seed, cs_time now);
/* A transient pool opens connections only for waiters, and closes each when it is released. */
void cs_pool_set_transient(cs_pool *pool, bool transient, cs_time now);

/* The driver takes every effect after each call that changes the pool, before it unlocks. */
bool cs_pool_next_effect(cs_pool *pool, cs_effect *effect);
/* Does what is due: expiry, refill, retries, the end of an override. */
void cs_pool_tick(cs_pool *pool, cs_time now);
/* When cs_pool_tick is next needed, or CS_NEVER. Cheap, and it may be early. Any call can bring it forward.
 */
cs_time cs_pool_next_tick(const cs_pool *pool);

/* ---- Settings ---- */

/* Those in force. The pointer is constant; what it points at changes, and cs_pool_configure frees its text.
 */
const cs_settings *cs_pool_settings(const cs_pool *pool);
cistern_options *cs_pool_configured(const cs_pool *pool);
/* What that would give after cs_pool_configure. */
cistern_options *cs_pool_would_configure(const cs_pool *pool, const cistern_options *options,
                                         cistern_error **error);
cistern_options *cs_pool_overriding(const cs_pool *pool);
/* What the policy's decisions add up to, or NULL. It lasts until the next one. */
const cistern_options *cs_pool_decided(const cs_pool *pool);
/* Whether an override keeps any of that from taking effect. */
bool cs_pool_is_outranked(const cs_pool *pool);
/* These three follow the public functions of the same names. */
bool cs_pool_configure(cs_pool *pool, const cistern_options *options, cs_time now, cistern_error **error);
bool cs_pool_decide(cs_pool *pool, const cistern_options *decision, const char *reason, cs_time now,
                    cistern_error **error);
bool cs_pool_override(cs_pool *pool, const cistern_options *sizes, cs_time duration, const char *reason,
                      cs_time now, cistern_error **error);
/* What a budget grants this process. */
typedef struct {
    int64_t members, total, share;
    bool spare;    /* one of the share opens only for an internal caller that finds all the others lent */
    cs_time until; /* unless 0: nothing opens for callers after this, as when the process was frozen */
    cs_time joining_until; /* before this the share may be about to grow, so nobody is refused early */
    char problem[CISTERN_TEXT_SIZE]; /* why the claim could not be renewed, or empty */
} cs_fleet;
/* Holds slots and outside sessions to the share; NULL lifts that. An internal caller that finds none
 * free still gets one, beyond the share and even beyond `limit`. */
void cs_pool_set_fleet(cs_pool *pool, const cs_fleet *fleet, const char *reason, cs_time now);
bool cs_pool_is_budgeted(const cs_pool *pool);
/* While it lingers, a pool that is closing without force keeps one connection, for internal callers.
 * They are served as under a budget. */
void cs_pool_linger(cs_pool *pool, bool linger, cs_time now);
/* From now on, an internal caller that finds no connection free does not wait for one to be released. */
void cs_pool_hasten(cs_pool *pool, cs_time now);
/* What this process asks of a budget. Outside sessions are included. */
typedef struct {
    int64_t demand;   /* the most connections lent and callers waiting at once, since the last reading */
    int64_t min, max; /* as they would be without a budget */
    int64_t held;
    int64_t total;      /* the budget's, as this process has it, */
    int64_t total_rank; /* and who set that: 0 for the configuration, 1 for the policy, 2 for an override */
} cs_needs;
cs_needs cs_pool_needs(cs_pool *pool);
void cs_pool_pause(cs_pool *pool, bool paused, cs_time now);
/* Refuses new callers, serves those that wait, and closes each connection that they do not need. With
 * `force`, waiters are refused too. It is over when no slot and no waiter is left. */
void cs_pool_close(cs_pool *pool, bool force, cs_time now);

/* ---- Callers ---- */

/* True if the waiter has its answer at once. Otherwise it is queued, and a CS_EFFECT_ANSWER follows. */
bool cs_pool_acquire(cs_pool *pool, cs_waiter *waiter, cs_time now);
/* Takes a queued waiter out. If it `timed_out`, it is counted and given an error that tells a busy pool
 * (with the counts) from an unreachable database (with the last connect error). */
void cs_pool_withdraw(cs_pool *pool, cs_waiter *waiter, bool timed_out, cs_time now);
/* The waiter gives its slot up unserved, and asks again as cs_pool_acquire does, ahead of later arrivals and
 * without being counted twice. A slot that no sharer is left on closes if it `is_dead`, and is otherwise
 * CS_SLOT_CLEANING. */
bool cs_pool_retry(cs_pool *pool, cs_waiter *waiter, bool is_dead, cs_time now);
/* The next waiter in line, if it may share the busy `slot`: the same share_key and client, nothing free, no
 * room to open more, not paused, and the slot not due to close. Else NULL. A group keeps the slot for only
 * one round trip, so to make one it need not be the last resort, and the next of the slot's own work will do.
 */
cs_waiter *cs_pool_next_sharer(cs_pool *pool, cs_slot *slot, bool to_group, cs_time now);
/* Takes that waiter out of the queue, with the slot as its answer. */
void cs_pool_share(cs_pool *pool, cs_slot *slot, cs_waiter *waiter);
/* One of several callers on a shared slot has finished, after `held`. The last one releases it instead. */
void cs_pool_unshare(cs_pool *pool, cs_waiter *waiter, cs_time held, cs_time now);
/* A statement on these tables is being sent on a busy slot. */
void cs_pool_note_tables(cs_slot *slot, uint64_t tables);
/* Ends a lease. If `clean`, the slot is lent again or retired. Otherwise it is CS_SLOT_CLEANING until the
 * driver calls cs_pool_restored. */
void cs_pool_release(cs_pool *pool, cs_slot *slot, bool clean, cs_time now);
/* How long the lease on a busy slot may sit unused: its client's rule, or `by_default`, or less
 * while the pool is above its warning level of use. */
cs_time cs_pool_hold_limit(const cs_pool *pool, const cs_slot *slot, cs_time by_default);

/* The queued waiter that the holder of a busy slot waits for, or NULL. */
typedef const cs_waiter *cs_awaited(const cs_slot *slot, void *context);
/* Whether every connection that could come to `waiter` has such a holder. */
bool cs_pool_is_deadlocked(cs_pool *pool, const cs_waiter *waiter, cs_awaited *awaited, void *context);

/* ---- Connections ---- */

/* `failure` is NULL or the cause. On failure the slot is freed. */
void cs_pool_connected(cs_pool *pool, cs_slot *slot, const char *failure, cs_time now);
/* The connect was not made, or should be made again, and counts as no failure. The slot is freed. */
void cs_pool_put_off(cs_pool *pool, cs_slot *slot, cs_time now);
/* Opens nothing until this is called with a NULL `reason`. Callers that time out are shown that text, which
 * stays the driver's. No connection retires for its age meanwhile, nor while `keep_old`. */
void cs_pool_hold(cs_pool *pool, const char *reason, bool keep_old, cs_time now);
const char *cs_pool_held(const cs_pool *pool);
/* Counts as a connect that failed, when none could even be tried. */
void cs_pool_cannot_connect(cs_pool *pool, const char *failure, cs_time now);
/* Refuses all who wait, as if it had been down for long. */
void cs_pool_turn_away(cs_pool *pool, cs_time now);
/* The cause of the failures may be gone: callers queue again. */
void cs_pool_try_again(cs_pool *pool, cs_time now);
/* See cistern_pool_try_once. */
void cs_pool_try_once(cs_pool *pool, cs_time now);
/* The slot closes once it is idle and `at` has come, unless it is lent to a caller first. */
void cs_pool_dismiss(cs_pool *pool, cs_slot *slot, cs_time at);
/* Condemns the dismissed slots that opened by `born_by`, and returns whether there were any. */
bool cs_pool_close_dismissed(cs_pool *pool, cs_time born_by, cs_time now);
/* See cistern_pool_give_up. */
void cs_pool_give_up(cs_pool *pool, cs_time at);
/* A check or a cleanup ended. A slot that is not `ok` closes. */
void cs_pool_restored(cs_pool *pool, cs_slot *slot, bool ok, cs_time now);
/* Frees the slot. */
void cs_pool_closed(cs_pool *pool, cs_slot *slot, cs_time now);
/* Closes an idle slot now, and any other when it next comes back. CISTERN_CLOSE_BROKEN and
 * CISTERN_CLOSE_WRONG_ROLE also have its siblings checked. */
void cs_pool_condemn(cs_pool *pool, cs_slot *slot, cistern_close_reason reason, cs_time now);
/* Opens one connection although none is needed, to try new credentials. It may pass `max`, never `limit`. */
void cs_pool_probe(cs_pool *pool, cs_time now);
/* Retires every slot but `keep` (which may be NULL) at a steady pace. */
void cs_pool_replace_all(cs_pool *pool, cs_slot *keep, cs_time now);
/* The same for those that `chosen` picks, and faster if they must be gone `within` that time. */
void cs_pool_replace(cs_pool *pool, bool (*chosen)(const cs_slot *slot, const void *context),
                     const void *context, cs_time within, cs_time now);
/* Declares `change` more or fewer sessions that live outside the slots, such as a listener's. They count
 * toward `limit` and a budget. False, and nothing changes, if they would leave callers no connection. */
bool cs_pool_add_outside(cs_pool *pool, int change, cs_time now);
/* Whether the slots have made room for all of those sessions. */
bool cs_pool_outside_fits(const cs_pool *pool);

/* ---- Reading ---- */

/* The slots in one state, linked by `link`. */
cs_link *cs_pool_slots(cs_pool *pool, cs_slot_state state);
size_t cs_pool_count(const cs_pool *pool, cs_slot_state state);
size_t cs_pool_total(const cs_pool *pool);
size_t cs_pool_waiting(const cs_pool *pool);
/* Its callers that hold a connection or wait for one, as a share of `max`. */
double cs_pool_load(const cs_pool *pool);
bool cs_pool_is_paused(const cs_pool *pool);
bool cs_pool_is_down(const cs_pool *pool);
/* Those of the budget that it is under, or all 0. */
const cs_fleet *cs_pool_fleet(const cs_pool *pool);
/* See cistern_pool_is_connected. */
bool cs_pool_is_connected(const cs_pool *pool);
/* How many it keeps open while nobody calls. */
int64_t cs_pool_floor(const cs_pool *pool);
/* Whether `min` connections are open. */
bool cs_pool_ready(const cs_pool *pool);
/* The live counters, where the driver adds its own: queries, errors, the cache's, and so on. */
cistern_stats *cs_pool_counters(cs_pool *pool);
/* Fills a whole struct. */
void cs_pool_stats(cs_pool *pool, cistern_stats *stats, cs_time now);
size_t cs_pool_clients(const cs_pool *pool, cistern_client_info *out, size_t capacity);
size_t cs_pool_kinds(cs_pool *pool, cistern_kind_info *out, size_t capacity, cs_time now);
size_t cs_pool_keys(cs_pool *pool, cistern_key_info *out, size_t capacity, cs_time now);
/* Visits every key that cs_pool_keys could list. */
void cs_pool_each_hot_key(const cs_pool *pool, void (*visit)(void *context, const char *key, size_t length),
                          void *context);

#endif
