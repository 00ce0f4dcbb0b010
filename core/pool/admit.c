/* Who is refused, and in what words: client rules, the queue's bound, early refusal and timeouts. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "pool/state.h"

/* A backlog younger than this is a burst, and nobody is refused early. */
#define LASTING (500 * CS_MILLISECOND)
/* A caller served in the very last of its time would have none left for its statement. */
#define USABLE_SHARE 0.8
/* How much of a newcomer's time the first in line must have waited: as a rule, and around a stall. */
#define SLOW_SHARE 0.25
#define SPENT_SHARE 0.95
#define SHORTEST_RETRY 0.05
#define LONGEST_RETRY 30.0
enum {
    LOGS_PER_PERIOD = 16 /* for each rule, however many clients break it */
};

/* ---- Errors ---- */

static const char *name_of(const cs_client *client) {
    return client->entry.name.length ? client->entry.name.text : CS_UNNAMED;
}

cistern_error *cs_error_closed(cs_pool *pool) {
    return cistern_error_new(CISTERN_CLOSED, "pool \"%s\" is closed", pool->settings.name);
}

cistern_error *cs_error_unavailable(cs_pool *pool) {
    return cistern_error_new(CISTERN_UNAVAILABLE, "pool \"%s\" cannot reach the database: %s",
                             pool->settings.name, pool->stats.last_error);
}

cistern_error *cs_error_denied(cs_pool *pool, const cs_account *account) {
    return cistern_error_new(CISTERN_DENIED, "pool \"%s\" denies client \"%s\" by the rule \"%s\"",
                             pool->settings.name, name_of(account->client), account->lane->rule->name);
}

cistern_error *cs_error_timeout(cs_pool *pool, const cs_waiter *waiter) {
    const cs_lane *lane = waiter->account.lane;
    const cs_key *key = waiter->account.key;
    const char *last_error = pool->stats.last_error;
    int64_t waited = (pool->now - waiter->arrived) / CS_MILLISECOND;
    char cause[CISTERN_TEXT_SIZE + 64] = "";
    if (!waiter->internal && pool->paused) {
        (void)snprintf(cause, sizeof cause, "; the pool is paused");
    } else if (!waiter->internal && cs_lane_capped(lane)) {
        (void)snprintf(cause, sizeof cause,
                       "; client \"%.64s\" is at the max of %" PRId64 " in the rule \"%s\"",
                       name_of(waiter->account.client), lane->cap, lane->rule->name);
    } else if (key && key->busy >= pool->settings.max_per_key) {
        (void)snprintf(cause, sizeof cause, "; its key is at the max_per_key of %" PRId64,
                       pool->settings.max_per_key);
    } else if (pool->growth.down) {
        return cs_error_unavailable(pool);
    } else if (key && waiter->line == &key->line && cs_in_use(pool) > 0) {
        (void)snprintf(cause, sizeof cause, "; earlier callers with its key were waiting too");
    } else if (pool->settings.max == 0 && *pool->layers.fleet.problem) {
        return cistern_error_new(CISTERN_UNAVAILABLE, "pool \"%s\": %s", pool->settings.name,
                                 pool->layers.fleet.problem);
    } else if (!waiter->internal && pool->layers.fleet.members > 0 &&
               pool->settings.max < pool->layers.asked_max) {
        (void)snprintf(cause, sizeof cause, "; its share of the budget is %" PRId64,
                       pool->layers.fleet.share);
    } else if (!waiter->internal && cs_lane_crowded(pool, lane)) {
        (void)snprintf(cause, sizeof cause, "; %" PRId64 " are reserved for other clients", cs_kept(pool));
    } else if (pool->growth.held && cs_in_use(pool) == 0) {
        return cistern_error_new(CISTERN_UNAVAILABLE, "pool \"%s\" cannot reach the database: %s",
                                 pool->settings.name, pool->growth.held);
    } else if (pool->growth.held && cs_total(pool) < pool->settings.max) {
        (void)snprintf(cause, sizeof cause, "; it cannot connect: %s", pool->growth.held);
    } else if (cs_in_use(pool) == 0) {
        return cistern_error_new(CISTERN_UNAVAILABLE,
                                 "pool \"%s\" cannot reach the database: no answer in %" PRId64
                                 " ms (%" PRId64 " connecting, %" PRId64 " being checked)%s%s",
                                 pool->settings.name, waited, pool->counts[CS_SLOT_CONNECTING],
                                 pool->counts[CS_SLOT_CHECKING], *last_error ? "; last connect error: " : "",
                                 last_error);
    } else if (pool->growth.failing) {
        (void)snprintf(cause, sizeof cause, "; last connect error: %s", last_error);
    } else if (pool->queue.room > 0 && pool->counts[CS_SLOT_IDLE] > 0) {
        (void)snprintf(cause, sizeof cause,
                       "; its kind is slow or stuck, so the idle ones are left to others");
    }
    return cistern_error_new(
        CISTERN_TIMEOUT,
        "pool \"%s\" timed out after %" PRId64 " ms waiting for a connection (%" PRId64 " busy, %" PRId64
        " idle, %" PRId64 " connecting, max %" PRId64 ", %" PRId64 " waiting)%s",
        pool->settings.name, waited, cs_in_use(pool), pool->counts[CS_SLOT_IDLE],
        pool->counts[CS_SLOT_CONNECTING], pool->settings.max, pool->queue.waiting, cause);
}

/* The hint is the time that those now queued should take. It is spread, so that they do not all return at
 * once. */
static cistern_error *with_retry_after(cs_pool *pool, const cs_line *line, cistern_error *error) {
    const cistern_histogram *hold = &pool->stats.hold;
    double rate = cs_line_rate(line, pool->now), seconds = 1;
    if (rate > 0)
        seconds = (double)line->waiting / rate;
    else if (hold->count > 0 && !pool->paused)
        seconds = hold->sum / (double)hold->count * (double)pool->queue.waiting /
                  (double)cs_most(pool->settings.max, 1);
    seconds = fmin(fmax(seconds, SHORTEST_RETRY) * (1 + cs_random(pool) / 2), LONGEST_RETRY);
    char text[32];
    long milliseconds = lround(seconds * 1000);
    (void)snprintf(text, sizeof text, "%ld.%03ld", milliseconds / 1000, milliseconds % 1000);
    return cs_error_set(error, "retry_after", text);
}

/* ---- Refusing ---- */

void cs_note_refusal(cs_pool *pool, cs_waiter *waiter, cistern_error *error) {
    cs_account *account = &waiter->account;
    waiter->error = cs_error_set(error, "outcome", "not_sent");
    if (waiter->internal)
        return;
    pool->stats.released += waiter->retried; /* its first connection was counted as acquired */
    pool->stats.rejected++;
    (account->client ? account->client->figures : &pool->clients.others)->rejected++;
    if (account->kind)
        account->kind->figures.rejected++;
    (account->kind ? account->kind : &pool->kinds.others)->tally.rejected++;
    if (account->key)
        account->key->refused++;
    CS_EMIT(pool, CISTERN_EVENT_REJECTED, CS_TEXT("code", cistern_error_name(error)),
            CS_TEXT("reason", cistern_error_message(error)),
            CS_TEXT("client", account->client ? account->client->entry.name.text : ""),
            CS_NUMBER("waiting", pool->queue.waiting));
    cs_account_close(pool, account);
}

void cs_refuse(cs_pool *pool, cs_waiter *waiter, cistern_error *error) {
    cs_queue_remove(pool, waiter, false);
    cs_note_refusal(pool, waiter, error);
    cs_list_push_back(&pool->answers, &waiter->link);
}

void cs_refuse_all(cs_pool *pool, cistern_error *(*make)(cs_pool *pool)) {
    CS_EACH(link, &pool->queue.internal)
        cs_refuse(pool, CS_WAITER_OF(link), make(pool));
    CS_EACH(link, &pool->queue.arrivals)
        cs_refuse(pool, CS_WAITER_OF(link), make(pool));
}

/* ---- Client rules ---- */

static void report_violation(cs_pool *pool, const cs_account *account, const char *broken,
                             const char *action) {
    cs_client *client = account->client;
    cs_group *group = account->lane->group;
    const cs_rule *rule = group->lane.rule;
    client->figures->violations++;
    if (!rule->log || !cs_wants(pool, CISTERN_EVENT_VIOLATION))
        return;
    if (pool->now >= group->log_period_end) {
        group->log_period_end = cs_after(pool->now, rule->log_interval);
        group->logged = 0;
    }
    if (pool->now < client->log_after || group->logged >= LOGS_PER_PERIOD) {
        group->suppressed++;
        return;
    }
    group->logged++;
    client->log_after = cs_after(pool->now, rule->log_interval);
    CS_EMIT(pool, CISTERN_EVENT_VIOLATION, CS_TEXT("client", client->entry.name.text),
            CS_TEXT("rule", rule->name), CS_TEXT("reason", broken), CS_TEXT("action", action),
            CS_TEXT("level", cs_rule_log_level(rule)), CS_NUMBER("busy", account->lane->busy),
            CS_NUMBER("suppressed", group->suppressed));
    group->suppressed = 0;
}

static void revoke_leases(cs_pool *pool, const cs_account *account) {
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        cs_slot *slot = CS_SLOT_OF(link);
        if (slot->account.client == account->client && slot->account.lane == account->lane &&
            !slot->revoked) {
            slot->revoked = true;
            cs_list_push_back(&pool->effects, &slot->effect);
        }
    }
}

cistern_error *cs_admit_client(cs_pool *pool, const cs_account *account) {
    const cs_lane *lane = account->lane;
    const cs_rule *rule = lane->rule;
    bool revokes = rule->on_violation == CS_VIOLATION_REVOKE;
    if (rule->deny) {
        report_violation(pool, account, "deny", revokes ? "revoke" : "refuse");
        if (revokes)
            revoke_leases(pool, account);
        return cs_error_denied(pool, account);
    }
    /* Under these two, a waiter will be served without another look at the rule, so it counts now. */
    bool counts_waiters = rule->on_violation == CS_VIOLATION_REFUSE || rule->on_violation == CS_VIOLATION_LOG;
    if (lane->busy + (counts_waiters ? lane->waiting : 0) < rule->max)
        return NULL;
    static const char *const actions[] = {"wait", "log", "refuse", "revoke"};
    report_violation(pool, account, "max", actions[rule->on_violation]);
    if (revokes)
        revoke_leases(pool, account);
    if (rule->on_violation != CS_VIOLATION_REFUSE)
        return NULL;
    return cistern_error_new(CISTERN_DENIED,
                             "pool \"%s\" refuses client \"%s\": it is at the max of %" PRId64
                             " in the rule \"%s\"",
                             pool->settings.name, name_of(account->client), rule->max, rule->name);
}

/* ---- Overload ---- */

/* Waiters within `max` are only waiting for a connect, a check or a cleanup, so they are not the queue's. */
static int64_t headroom(const cs_pool *pool) {
    int64_t max =
        pool->layers.budgeted ? cs_least(pool->layers.asked_max, pool->settings.limit) : pool->settings.max;
    int64_t room = max - pool->counts[CS_SLOT_BUSY] - cs_most(cs_kept(pool) - pool->queue.claiming, 0);
    return pool->paused ? 0 : cs_most(cs_least(room, pool->queue.demand), 0);
}

/* That a caller in a hurry was refused says nothing of one with far more time. */
static bool is_shedding(const cs_line *line, cs_time patience, cs_time now) {
    return now < line->shedding_until && patience / 2 <= line->shed_patience;
}

static void note_shedding(cs_line *line, cs_time patience, cs_time now) {
    if (now < line->shedding_until && patience < line->shed_patience / 2)
        return;
    line->shedding_until = now + LASTING;
    line->shed_patience = patience;
}

/* Whether the line bears a forecast out. Around a stall its pace is no guide, so the first in line must in
 * fact be running out of time. */
static bool is_slow(const cs_pool *pool, const cs_line *line, cs_time patience) {
    /* Once it is shedding, the head is young only because of that. Stopping would let a wave in. */
    if (is_shedding(line, patience, pool->now))
        return true;
    bool is_unsettled = pool->now < cs_most(line->unsettled_until, pool->queue.unsettled_until);
    double share = is_unsettled ? SPENT_SHARE : SLOW_SHARE;
    return (double)(pool->now - cs_line_head(line)->arrived) >= share * (double)patience;
}

/* The wait that a newcomer faces if that is too long for it, or 0. */
static double hopeless_wait(const cs_pool *pool, const cs_waiter *waiter) {
    const cs_line *line = waiter->line;
    cs_time patience = waiter->deadline - pool->now;
    if (pool->paused || pool->now - line->backlog_since < LASTING || !is_slow(pool, line, patience))
        return 0;
    if (pool->counts[CS_SLOT_CONNECTING] > 1 || pool->growth.down ||
        pool->now < pool->layers.fleet.joining_until) /* the rate is about to change */
        return 0;
    double rate = cs_line_rate(line, pool->now);
    double wait = rate > 0 ? (double)line->waiting / rate : 0;
    return wait > USABLE_SHARE * cs_to_seconds(patience) ? wait : 0;
}

static void shed(cs_pool *pool, cs_waiter *waiter, const char *cause) {
    cistern_error *error = cistern_error_new(
        CISTERN_OVERLOADED,
        "pool \"%s\" is overloaded: %s (%" PRId64 " busy, max %" PRId64 ", %" PRId64 " waiting)",
        pool->settings.name, cause, cs_in_use(pool), pool->settings.max, pool->queue.waiting - 1);
    cs_refuse(pool, waiter, with_retry_after(pool, waiter->line, error));
}

void cs_admit_waiter(cs_pool *pool, cs_waiter *waiter) {
    const cs_lane *lane = waiter->account.lane;
    int64_t room = headroom(pool);
    cs_look_for_stall(pool, waiter->line, waiter);
    double wait = hopeless_wait(pool, waiter);
    if (lane->waiting - cs_least(lane->demand, room) > lane->rule->max_waiting) {
        report_violation(pool, &waiter->account, "max_waiting", "refuse");
        shed(pool, waiter, "this client's queue is at the max_waiting of its rule");
    } else if (wait > 0) {
        char cause[96];
        note_shedding(waiter->line, waiter->deadline - pool->now, pool->now);
        (void)snprintf(cause, sizeof cause, "a wait of about %ld ms would leave this call no time",
                       lround(wait * 1000));
        shed(pool, waiter, cause);
    } else if (pool->queue.waiting - room > pool->settings.max_waiting) {
        const cs_line *victim = cs_queue_victim(&pool->queue, waiter->line);
        if (victim)
            shed(pool, CS_CONTAINER(victim->waiters.prev, cs_waiter, line_link),
                 "the queue is at max_waiting, and another client or kind needed the place");
        else
            shed(pool, waiter, "the queue is at max_waiting");
    }
}

void cs_pool_turn_away(cs_pool *pool, cs_time now) {
    cs_advance(pool, now);
    cs_refuse_all(pool, cs_error_unavailable);
    cs_rebalance(pool);
}
