#include "pool/tallies.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "pool/state.h"

#define VERDICT_WITHIN 0.5 /* seconds */
#define KEY_MEMORY (10 * CS_SECOND)
enum {
    RECENT_KEYS = 256,
    BUCKETS = 2 * RECENT_KEYS,
    HOT = 3 /* times among those */
};

/* A ring. */
struct cs_recent_keys {
    uint64_t count;
    struct {
        uint64_t hash;
        cs_time at;
    } items[RECENT_KEYS];
};

/* Goes from the others through the table. NULL after the last. */
static cs_kind *next_kind(cs_kinds *kinds, const cs_kind *kind) {
    cs_link *link = kind == &kinds->others ? kinds->table.all.next : kind->entry.link.next;
    return link == &kinds->table.all ? NULL : CS_ENTRY_OF(link, cs_kind);
}

#define EACH_KIND(kind, kinds) for (cs_kind *kind = &(kinds)->others; kind; kind = next_kind(kinds, kind))

/* ---- Counting ---- */

void cs_tally_arrival(cs_pool *pool, const cs_waiter *waiter) {
    const cs_account *account = &waiter->account;
    cs_kind *kind = account->kind ? account->kind : &pool->kinds.others;
    kind->tally.arrivals++;
    kind->habits.acquire_timeout = waiter->timeout;
    kind->habits.query_timeout = waiter->query_timeout;
    kind->habits.is_named |= !kind->is_client && account->client != &pool->clients.unnamed;
    if (kind->verdict == CS_VERDICT_NONE && !waiter->has_strings)
        kind->verdict = CS_VERDICT_NEEDLESS;
    if (!account->key)
        return;
    kind->tally.keyed++;
    struct cs_recent_keys *recent = kind->recent_keys;
    if (!recent && !(recent = kind->recent_keys = calloc(1, sizeof *recent)))
        return;
    size_t index = recent->count++ % RECENT_KEYS;
    recent->items[index].hash = account->key->entry.name.hash;
    recent->items[index].at = pool->now;
}

void cs_tally_statement(cs_slot *slot, cs_waiter *waiter, const cs_ending *ending) {
    cs_account *account = waiter && !cs_list_empty(&waiter->line_link) ? &waiter->account : &slot->account;
    cs_kind *kind = account->kind;
    if (!kind)
        return;
    account->service += ending->duration;
    kind->tally.errors += ending->code != CISTERN_OK;
    kind->tally.query_timeouts += ending->code == CISTERN_QUERY_TIMEOUT;
    if (ending->verdict > kind->verdict && !kind->is_client && strcmp(ending->shape, kind->figures.name) == 0)
        kind->verdict = ending->verdict;
}

void cs_tally_add(cs_tally *sum, const cs_tally *more) {
    if (more->released > 0 && (sum->released == 0 || more->least_hold < sum->least_hold))
        sum->least_hold = more->least_hold;
    sum->longest_wait = cs_most(sum->longest_wait, more->longest_wait);
    /* The two are taken to have no key in common. */
    if (sum->hot > 0 && more->hot > 0)
        sum->hot_keys = (sum->hot + more->hot) * (sum->hot + more->hot) /
                        (sum->hot * sum->hot / sum->hot_keys + more->hot * more->hot / more->hot_keys);
    else if (more->hot > 0)
        sum->hot_keys = more->hot_keys;
    sum->hot += more->hot;
    sum->arrivals += more->arrivals;
    sum->released += more->released;
    sum->timeouts += more->timeouts;
    sum->rejected += more->rejected;
    sum->errors += more->errors;
    sum->query_timeouts += more->query_timeouts;
    sum->keyed += more->keyed;
    sum->busy += more->busy;
    sum->waiting += more->waiting;
    sum->hold_seconds += more->hold_seconds;
    sum->hold_squares += more->hold_squares;
    sum->service_seconds += more->service_seconds;
    sum->company += more->company;
    sum->company_squares += more->company_squares;
    sum->company_holds += more->company_holds;
    sum->busy_seconds += more->busy_seconds;
    sum->wait_seconds += more->wait_seconds;
}

void cs_tally_evict(cs_pool *pool, cs_kind *kind) {
    if (pool->kinds.tallies)
        cs_tally_add(&pool->kinds.others.tally, &kind->tally);
    free(kind->recent_keys);
}

void cs_tallies_free(cs_kinds *kinds) {
    EACH_KIND(kind, kinds) {
        free(kind->recent_keys);
        kind->recent_keys = NULL;
    }
}

void cs_pool_tally(cs_pool *pool, bool on, cs_time now) {
    cs_advance(pool, now);
    cs_tallies_free(&pool->kinds);
    pool->kinds.tallies = on;
    EACH_KIND(kind, &pool->kinds) {
        cs_kind_add_busy(kind, 0, pool->now);
        kind->tally = (cs_tally){0};
    }
}

/* ---- Reading ---- */

/* Of more keyed arrivals than the ring holds, the latest stand for all. */
static void weigh_keys(const struct cs_recent_keys *recent, cs_tally *tally, cs_time now) {
    uint64_t hashes[BUCKETS];
    uint16_t counts[BUCKETS] = {0}, buckets[RECENT_KEYS];
    size_t known = 0;
    for (; known < RECENT_KEYS && known < recent->count; known++) {
        size_t index = (recent->count - 1 - known) % RECENT_KEYS;
        if (known >= tally->keyed && now - recent->items[index].at > KEY_MEMORY)
            break;
        uint64_t hash = recent->items[index].hash;
        size_t bucket = hash % BUCKETS;
        while (counts[bucket] > 0 && hashes[bucket] != hash)
            bucket = (bucket + 1) % BUCKETS;
        hashes[bucket] = hash;
        counts[bucket]++;
        buckets[known] = (uint16_t)bucket;
    }
    double fresh = 0, fresh_hot = 0, hot = 0, squares = 0;
    for (size_t age = 0; age < known; age++) {
        bool is_hot = counts[buckets[age]] >= HOT, is_fresh = age < tally->keyed;
        fresh += is_fresh;
        fresh_hot += is_fresh && is_hot;
        hot += is_hot;
        squares += is_hot ? counts[buckets[age]] : 0;
    }
    if (fresh_hot > 0) {
        tally->hot = (double)tally->keyed * fresh_hot / fresh;
        tally->hot_keys = hot * hot / squares;
    }
}

static void name_kind(const cs_pool *pool, const cs_kind *kind, cs_kind_name *name) {
    const cs_rules *rules = &pool->clients.book.rules;
    size_t index = kind->is_client ? cs_rules_match(rules, kind->entry.name.text) : rules->count;
    const cs_rule *rule = index < rules->count ? rules->items[index] : NULL;
    cs_text_copy(name->text, sizeof name->text, kind->is_client ? kind->entry.name.text : kind->figures.name);
    cs_text_copy(name->range, sizeof name->range, rule && rule->is_range ? rule->name : NULL);
    name->is_client = kind->is_client;
    name->verdict = kind->verdict;
}

bool cs_pool_name_kind(const cs_pool *pool, const cs_slot *slot, cs_kind_name *name) {
    if (slot->account.kind)
        name_kind(pool, slot->account.kind, name);
    return slot->account.kind != NULL;
}

static bool awaits_verdict(const cs_pool *pool, const cs_kind *kind) {
    return !kind->is_client && kind->verdict < CS_VERDICT_INVALID && kind->entry.references > 0 &&
           cs_to_seconds(pool->now) - kind->figures.since < VERDICT_WITHIN;
}

size_t cs_pool_take_tallies(cs_pool *pool, cs_kind_tally out[CISTERN_MAX_KINDS], bool is_last, cs_time now) {
    cs_advance(pool, now);
    size_t count = 0;
    EACH_KIND(kind, &pool->kinds) {
        if (!is_last && awaits_verdict(pool, kind))
            continue;
        cs_kind_add_busy(kind, 0, pool->now);
        cs_tally tally = kind->tally;
        kind->tally = (cs_tally){0};
        tally.busy = kind->figures.busy;
        tally.waiting = kind->figures.waiting;
        if (!(tally.arrivals || tally.released || tally.timeouts || tally.rejected || tally.errors ||
              tally.busy || tally.waiting || tally.wait_seconds > 0 || tally.busy_seconds > 0))
            continue;
        if (tally.keyed > 0 && kind->recent_keys)
            weigh_keys(kind->recent_keys, &tally, pool->now);
        name_kind(pool, kind, &out[count].name);
        out[count].habits = kind->habits;
        out[count++].tally = tally;
    }
    return count;
}
