#include "pool_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "pool/state.h"

rig_world rig;
char rig_error[512];

static int64_t total_before;

#define SLOT(link) ((rig_slot *)CS_SLOT_OF(link))
#define CALLER(pointer) CS_CONTAINER(pointer, rig_caller, link)
#define RULE(condition)                                                                                      \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            fail_msg("at %.6f s, broken: %s", cs_to_seconds(rig.now), #condition);                           \
    } while (0)

/* ---- Settings ---- */

static bool note(bool ok, cistern_error *const *error) {
    cs_text_copy(rig_error, sizeof rig_error, ok ? "" : cistern_error_message(*error));
    cistern_error_free(*error);
    return ok;
}

cistern_options *rig_options(const char *text) {
    cistern_options *options = cistern_options_new();
    char copy[512], *rest = copy;
    cs_text_copy(copy, sizeof copy, text);
    for (char *word; (word = strsep(&rest, " ")) && *word;) {
        char *name = strsep(&word, "="), *key = strrchr(name, ':');
        cistern_error *error = NULL;
        bool ok = true;
        if (strcmp(name, "no-clients") == 0) {
            cistern_options_clear_clients(options);
        } else if (key) {
            *key++ = '\0';
            ok = cistern_options_set_client(options, name, *key ? key : NULL, word, &error);
        } else {
            ok = cistern_options_set(options, name, word, &error);
        }
        if (!note(ok, &error)) {
            cistern_options_free(options);
            return NULL;
        }
    }
    return options;
}

static bool applied(bool ok, cistern_options *options, cistern_error *const *error) {
    cistern_options_free(options);
    rig_settle();
    return note(ok, error);
}

bool rig_configure(const char *text) {
    cistern_error *error = NULL;
    cistern_options *options = rig_options(text);
    return options && applied(cs_pool_configure(rig.pool, options, rig.now, &error), options, &error);
}

bool rig_decide(const char *text) {
    cistern_error *error = NULL;
    cistern_options *options = text ? rig_options(text) : NULL;
    return (options || !text) &&
           applied(cs_pool_decide(rig.pool, options, "why", rig.now, &error), options, &error);
}

bool rig_override(const char *text, cs_time duration) {
    cistern_error *error = NULL;
    cistern_options *options = text ? rig_options(text) : NULL;
    return (options || !text) &&
           applied(cs_pool_override(rig.pool, options, duration, "operator", rig.now, &error), options,
                   &error);
}

static void record(void *context, cistern_event_type type, const cistern_field *fields, size_t count) {
    (void)context;
    char *text = rig.last_event[type];
    rig.events[type]++;
    text[0] = '\0';
    for (size_t i = 0; i < count; i++) {
        size_t used = strlen(text), room = sizeof rig.last_event[0] - used;
        if (fields[i].text)
            (void)snprintf(text + used, room, "%s=%s ", fields[i].name, fields[i].text);
        else
            (void)snprintf(text + used, room, "%s=%g ", fields[i].name, fields[i].number);
    }
}

void rig_make(const char *text, uint64_t seed) {
    rig = (rig_world){.now = 1000 * SECOND,
                      .connect_time = 10 * MS,
                      .check_time = MS,
                      .cleanup_time = MS,
                      .close_time = MS,
                      .mask = ~0U};
    cs_list_init(&rig.callers);
    cs_list_init(&rig.finished);
    total_before = 0;
    cistern_options *options = rig_options(text);
    assert_non_null(options);
    rig.pool = cs_pool_new(options, sizeof(rig_slot), &(cs_event_sink){&rig.mask, record, NULL}, seed,
                           rig.now, NULL);
    cistern_options_free(options);
    assert_non_null(rig.pool);
}

void rig_start(const char *options) {
    rig_make(options, 1);
    rig_run(100 * MS);
}

int rig_stop(void **state) {
    (void)state;
    if (!rig.pool)
        return 0;
    cs_pool_free(rig.pool);
    CS_EACH(link, &rig.callers)
        free(CALLER(link));
    CS_EACH(link, &rig.finished)
        free(CALLER(link));
    rig.pool = NULL;
    return 0;
}

const cistern_stats *rig_stats(void) {
    static cistern_stats stats;
    cs_pool_stats(rig.pool, &stats, rig.now);
    return &stats;
}

/* ---- The rules ---- */

static void check_slots(const cs_pool *pool) {
    for (int state = 0; state < CS_SLOT_STATES; state++) {
        int64_t count = 0;
        cs_time newer = CS_NEVER;
        CS_EACH(link, &pool->slots[state]) {
            const rig_slot *slot = SLOT(link);
            count++;
            RULE(slot->slot.state == (cs_slot_state)state);
            RULE((slot->users > 0) == (state == CS_SLOT_BUSY));
            RULE((slot->ends == CS_NEVER) == (state == CS_SLOT_BUSY || state == CS_SLOT_IDLE));
            RULE(state != CS_SLOT_IDLE || (slot->slot.since <= newer && !slot->slot.condemned));
            newer = slot->slot.since;
        }
        RULE(count == pool->counts[state]);
    }
    /* The pool may be above a size that has just fallen, but never grows there, save by the one that a
     * budget is renewed on. */
    int64_t total = cs_total(pool);
    int64_t allowed = cs_most(cs_most(pool->layers.ceiling, pool->layers.cut_from), 1);
    RULE(total <= total_before || total <= allowed + pool->layers.budgeted ||
         (pool->layers.budgeted && total == total_before + 1 && pool->counts[CS_SLOT_CONNECTING] == 1));
    RULE(pool->layers.ceiling <= pool->settings.limit);
    RULE(pool->settings.min <= pool->settings.max && pool->settings.max <= pool->layers.ceiling);
    RULE(cs_open(pool) <= cs_most(pool->settings.max, pool->layers.cut_from) +
                              (pool->layers.budgeted && pool->internal_busy > 0) ||
         pool->counts[CS_SLOT_IDLE] == 0);
    RULE((int64_t)(pool->stats.opened - pool->stats.closed) == total - pool->counts[CS_SLOT_CONNECTING]);
    total_before = total;
    rig.most_total = cs_most(rig.most_total, total);
}

/* What is counted for kinds, work and keys is what the slots and the queue hold, and nothing else is kept. */
static void check_accounts(const cs_pool *pool) {
    int64_t lent = pool->counts[CS_SLOT_BUSY] - pool->internal_busy, callers = lent + pool->queue.waiting;
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY])
        callers += SLOT(link)->users - 1;
    int64_t busy = pool->kinds.others.figures.busy, waiting = pool->kinds.others.figures.waiting;
    int64_t working = pool->works.others.busy, references = pool->works.others.entry.references;
    CS_EACH(link, &pool->kinds.table.all) {
        busy += CS_ENTRY_OF(link, cs_kind)->figures.busy;
        waiting += CS_ENTRY_OF(link, cs_kind)->figures.waiting;
    }
    CS_EACH(link, &pool->works.table.all) {
        working += CS_ENTRY_OF(link, cs_work)->busy;
        references += CS_ENTRY_OF(link, cs_entry)->references;
    }
    RULE(busy == lent && working == lent && waiting == pool->queue.waiting && references == callers);
    int64_t keyed = 0;
    CS_EACH(link, &rig.callers)
        keyed += CALLER(link)->waiter.key && !CALLER(link)->waiter.internal;
    CS_EACH(link, &pool->keys.table.all) {
        const cs_key *key = CS_ENTRY_OF(link, cs_key);
        RULE(key->entry.references >= key->busy + key->admitted + key->line.waiting + cs_key_is_hot(key));
        keyed -= key->entry.references - cs_key_is_hot(key);
    }
    RULE(keyed == 0);
    RULE(pool->queue.line_count >= pool->queue.waiting && pool->queue.line_count <= pool->queue.waiting + 8);
}

static void check_callers(cs_pool *pool) {
    int64_t waiting = 0, holding = 0, servable = 0, internal = 0, uncapped = 0;
    CS_EACH(link, &rig.callers) {
        const cs_waiter *waiter = &CALLER(link)->waiter;
        if (CALLER(link)->state == CALLER_HOLDING) {
            holding += !waiter->internal;
            continue;
        }
        RULE(waiter->queued && waiter->deadline >= rig.now);
        const cs_lane *lane = waiter->account.lane;
        const cs_key *key = waiter->account.key;
        waiting += !waiter->internal;
        internal += waiter->internal;
        if (!waiter->internal && !waiter->line->work) {
            RULE(waiter->line == &key->line && key->busy + key->admitted >= pool->settings.max_per_key);
            continue;
        }
        uncapped += !waiter->internal && !cs_lane_capped(lane);
        bool is_restrained = !waiter->internal && waiter->account.work->restraint.room > 0;
        servable += waiter->internal || (!pool->paused && !cs_lane_capped(lane) &&
                                         !cs_lane_crowded(pool, lane) && !is_restrained);
    }
    RULE(waiting == pool->queue.waiting && internal == pool->queue.internal_waiting);
    RULE(pool->queue.capped >= 0 && pool->queue.demand + pool->queue.capped <= waiting);
    RULE(pool->queue.demand <= waiting && (pool->queue.demand > 0) == (uncapped > 0));
    /* The look for a sharer may find that a restraint has ended, a moment before the tick does. */
    RULE(servable == 0 || !cs_slots_lendable(pool) ||
         (pool->settings.pipeline > 1 && cs_pool_next_tick(pool) <= rig.now + 50 * MS));
    /* Somebody who could be served always has something to wait for. */
    RULE(servable == 0 || cs_total(pool) > pool->counts[CS_SLOT_IDLE] || cs_pool_next_tick(pool) < CS_NEVER ||
         pool->settings.max == 0);
    int64_t retrying = 0;
    CS_EACH(link, &pool->queue.arrivals)
        retrying += CS_WAITER_OF(link)->retried;
    RULE((int64_t)(pool->stats.acquired - pool->stats.released) == holding + retrying);
}

/* ---- The driver ---- */

static void finish(rig_caller *caller) {
    RULE(caller->state != CALLER_DONE);
    caller->state = CALLER_DONE;
    cs_list_remove(&caller->link);
    if (caller->kept)
        cs_list_push_back(&rig.finished, &caller->link);
    else
        free(caller);
}

static void take_answer(rig_caller *caller) {
    cs_waiter *waiter = &caller->waiter;
    RULE(caller->state == CALLER_WAITING);
    while (waiter->slot && ((rig_slot *)waiter->slot)->dead && rig.sees_death &&
           !((rig_slot *)waiter->slot)->users)
        if (!cs_pool_retry(rig.pool, waiter, true, rig.now))
            return;
    RULE(!waiter->slot != !waiter->error);
    caller->answered = rig.now;
    if (!waiter->slot) {
        const char *retry_after = cistern_error_detail(waiter->error, "retry_after");
        caller->code = cistern_error_code(waiter->error);
        caller->retry_after = retry_after ? strtod(retry_after, NULL) : 0;
        cs_text_copy(caller->message, sizeof caller->message, cistern_error_message(waiter->error));
        if (caller->code != CISTERN_NO_RESOURCES)
            assert_string_equal(cistern_error_detail(waiter->error, "outcome"), "not_sent");
        RULE((caller->code == CISTERN_OVERLOADED) == (caller->retry_after > 0));
        cistern_error_free(waiter->error);
        rig.refused[caller->code]++;
        finish(caller);
        return;
    }
    rig_slot *slot = (rig_slot *)waiter->slot;
    RULE(slot->users++ == 0 || waiter->share_key);
    RULE(waiter->internal || (!rig.pool->paused && !slot->slot.account.lane->rule->deny) || waiter->retried);
    RULE(!waiter->key || waiter->internal || slot->slot.account.key->busy <= rig.pool->settings.max_per_key);
    RULE(waiter->internal || slot->users > 1 ||
         slot->slot.account.lane->busy <= slot->slot.account.lane->cap);
    caller->state = CALLER_HOLDING;
    caller->slot_id = slot->slot.id;
    caller->ends = cs_after(rig.now, caller->hold);
    rig.served++;
}

static void release(rig_caller *caller) {
    rig_slot *slot = (rig_slot *)caller->waiter.slot;
    if (--slot->users > 0) {
        cs_pool_unshare(rig.pool, &caller->waiter, rig.now - caller->answered, rig.now);
    } else {
        if (slot->dead)
            cs_pool_condemn(rig.pool, &slot->slot, CISTERN_CLOSE_BROKEN, rig.now);
        if (caller->dirty)
            slot->ends = rig.now + rig.cleanup_time;
        cs_pool_release(rig.pool, &slot->slot, !caller->dirty, rig.now);
    }
    finish(caller);
}

static void carry_out(const cs_effect *effect) {
    rig_slot *slot = (rig_slot *)effect->slot;
    cs_time timeout = cs_pool_settings(rig.pool)->connect_timeout;
    bool frozen = rig.server == SERVER_FROZEN;
    switch (effect->kind) {
    case CS_EFFECT_ANSWER:
        take_answer((rig_caller *)effect->waiter);
        break;
    case CS_EFFECT_CONNECT:
        rig.connects++;
        slot->fails = rig.server != SERVER_UP;
        slot->ends = rig.now + (frozen ? timeout : rig.connect_time);
        break;
    case CS_EFFECT_CHECK:
        rig.checks++;
        slot->dead |= frozen;
        slot->ends = rig.now + (frozen ? timeout : rig.check_time);
        break;
    case CS_EFFECT_CLOSE:
        slot->ends = rig.now + rig.close_time;
        break;
    case CS_EFFECT_REVOKE:
        CS_EACH(link, &rig.callers) {
            rig_caller *caller = CALLER(link);
            if (caller->state == CALLER_HOLDING && caller->waiter.slot == effect->slot) {
                caller->revoked = caller->dirty = true;
                caller->ends = rig.now;
            }
        }
        break;
    }
}

void rig_settle(void) {
    cs_effect effect;
    while (cs_pool_next_effect(rig.pool, &effect))
        carry_out(&effect);
    CS_EACH(link, &rig.pool->slots[CS_SLOT_BUSY]) {
        cs_waiter *sharer;
        while (SLOT(link)->users < cs_pool_settings(rig.pool)->pipeline &&
               (sharer = cs_pool_next_sharer(rig.pool, CS_SLOT_OF(link), false, rig.now))) {
            cs_pool_share(rig.pool, CS_SLOT_OF(link), sharer);
            take_answer((rig_caller *)sharer);
        }
    }
    check_slots(rig.pool);
    check_callers(rig.pool);
    check_accounts(rig.pool);
}

static void end_work(rig_slot *slot) {
    slot->ends = CS_NEVER;
    if (slot->slot.state == CS_SLOT_CONNECTING)
        cs_pool_connected(rig.pool, &slot->slot, slot->fails ? "connection refused" : NULL, rig.now);
    else if (slot->slot.state == CS_SLOT_CLOSING)
        cs_pool_closed(rig.pool, &slot->slot, rig.now);
    else
        cs_pool_restored(rig.pool, &slot->slot, !slot->dead, rig.now);
}

static void end_caller(rig_caller *caller) {
    if (caller->state == CALLER_HOLDING) {
        release(caller);
    } else {
        cs_pool_withdraw(rig.pool, &caller->waiter, true, rig.now);
        take_answer(caller);
    }
}

/* Does the earliest thing that is due by `until`. */
static bool step(cs_time until) {
    cs_time when = cs_pool_next_tick(rig.pool);
    rig_slot *slot = NULL;
    rig_caller *caller = NULL;
    for (int state = 0; state < CS_SLOT_STATES; state++) {
        CS_EACH(link, cs_pool_slots(rig.pool, (cs_slot_state)state)) {
            if (SLOT(link)->ends < when) {
                slot = SLOT(link);
                when = slot->ends;
            }
        }
    }
    CS_EACH(link, &rig.callers) {
        cs_time ends =
            CALLER(link)->state == CALLER_HOLDING ? CALLER(link)->ends : CALLER(link)->waiter.deadline;
        if (ends < when) {
            caller = CALLER(link);
            when = ends;
        }
    }
    if (when > until)
        return false;
    rig.now = cs_most(rig.now, when);
    if (caller) {
        end_caller(caller);
    } else if (slot) {
        end_work(slot);
    } else {
        rig.ticks++;
        cs_pool_tick(rig.pool, rig.now);
    }
    rig_settle();
    return true;
}

void rig_run(cs_time duration) {
    cs_time until = rig.now + duration, last = 0;
    for (int standing = 0; step(until); last = rig.now) {
        standing = rig.now == last ? standing + 1 : 0;
        RULE(standing < 10000); /* or the pool is spinning */
    }
    rig.now = until;
}

rig_caller *rig_caller_new(const char *client, cs_time hold) {
    rig_caller *caller = realloc(NULL, sizeof *caller); /* not among the allocations that a test may fail */
    assert_non_null(caller);
    *caller = (rig_caller){.hold = hold, .kept = true};
    cs_text_copy(caller->client, sizeof caller->client, client);
    caller->waiter.client = client ? caller->client : NULL;
    caller->waiter.deadline = CS_NEVER;
    return caller;
}

rig_caller *rig_doing(rig_caller *caller, const char *work, const char *key) {
    cs_text_copy(caller->work, sizeof caller->work, work);
    cs_text_copy(caller->key, sizeof caller->key, key);
    caller->waiter.work = work ? caller->work : NULL;
    caller->waiter.key = key ? caller->key : NULL;
    caller->waiter.key_length = strlen(caller->key);
    return caller;
}

rig_caller *rig_ask(rig_caller *caller) {
    bool kept = caller->kept;
    cs_list_push_back(&rig.callers, &caller->link);
    if (cs_pool_acquire(rig.pool, &caller->waiter, rig.now))
        take_answer(caller);
    rig_settle();
    return kept ? caller : NULL;
}

rig_caller *rig_call(const char *client, cs_time hold) {
    return rig_ask(rig_caller_new(client, hold));
}

void rig_crowd(int count, const char *client, cs_time hold) {
    for (int i = 0; i < count; i++) {
        rig_caller *caller = rig_caller_new(client, hold);
        caller->kept = false;
        rig_ask(caller);
    }
}

void rig_leave(rig_caller *caller) {
    if (caller->state == CALLER_HOLDING) {
        release(caller);
    } else {
        cs_pool_withdraw(rig.pool, &caller->waiter, false, rig.now);
        finish(caller);
    }
    rig_settle();
}

void rig_kill_connections(void) {
    for (int state = CS_SLOT_IDLE; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, cs_pool_slots(rig.pool, (cs_slot_state)state))
            SLOT(link)->dead = true;
}
