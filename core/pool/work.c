/* What the pool has learnt of each work: how often it comes, and how long it keeps a connection. */
#include <math.h>

#include "pool/state.h"

#define RATE_MEMORY CS_SECOND
/* After this much silence, work is as good as new. */
#define FORGOTTEN (30 * CS_SECOND)
#define BEST_HOLD_MEMORY (300 * CS_SECOND)
#define STEADY_AFTER CS_SECOND
#define SHORTEST_SILENCE (50 * CS_MILLISECOND)
enum {
    MOST_WORKS = 256,
    FEWEST_ARRIVALS = 3,
    GAPS_OF_SILENCE = 4
};

void cs_works_init(cs_works *works) {
    works->others = (cs_work){.entry.name.text = ""};
    works->slow_release_at = works->first_hold = works->guess = 0;
    cs_work_init_lines(&works->others);
    cs_table_init(&works->table);
}

/* Work that a rule names has an entry even in a full table, or it would escape the rule. */
static cs_work *add(cs_pool *pool, cs_name name) {
    cs_group *group = cs_rulebook_find(&pool->clients.book, name.text);
    bool fits = cs_table_make_room(&pool->works.table, MOST_WORKS);
    cs_work *work = fits || group ? cs_table_add(&pool->works.table, name, sizeof *work) : NULL;
    if (work) {
        work->statement = name.hash;
        work->group = group;
        work->hold = pool->works.guess;
        cs_work_init_lines(work);
    }
    return work;
}

cs_work *cs_work_find(cs_pool *pool, cs_name name) {
    cs_work *work = cs_table_find(&pool->works.table, name);
    if (work || (work = add(pool, name)))
        return work;
    pool->works.others.entry.references++;
    return &pool->works.others;
}

cs_work *cs_work_part(cs_pool *pool, cs_work *whole, const cs_client *client, const cs_key *key) {
    cs_name name = whole->entry.name;
    /* The crowded keys that are not hot have one part between them. */
    name.hash = whole->statement ^ (!key                 ? client->entry.name.hash
                                    : cs_key_is_hot(key) ? ~key->entry.name.hash
                                                         : 1);
    cs_work *part = cs_table_find(&pool->works.table, name);
    if (!part && pool->works.table.count <= MOST_WORKS && (part = add(pool, name))) {
        part->statement = whole->statement;
        part->tables = whole->tables;
        part->latest_tables = whole->latest_tables;
        part->hold = cs_work_pace(pool, whole);
        part->of_key = key != NULL;
    }
    if (!part)
        return whole;
    whole->entry.references--;
    return part;
}

/* ---- Arrivals ---- */

static double faded(double count, cs_time age) {
    return count * (double)RATE_MEMORY / (double)(RATE_MEMORY + age);
}

void cs_work_arrive(cs_pool *pool, cs_work *work, const cs_lane *lane) {
    cs_time gap = pool->now - work->last_at;
    if (work->arrivals == 0 || gap >= FORGOTTEN) {
        work->arrivals = work->longest_gap = gap = 0;
        work->recent = 0;
        work->first_at = pool->now;
    }
    work->arrivals++;
    work->lane = lane;
    work->priority = lane->rule->priority;
    work->recent = faded(work->recent, gap) + 1;
    work->longest_gap = cs_most(gap, work->longest_gap - work->longest_gap / 64);
    work->last_at = pool->now;
    if (pool->counts[CS_SLOT_BUSY] > pool->internal_busy)
        work->overlapped_at = pool->now;
    if (work != &pool->works.others)
        cs_table_touch(&pool->works.table, &work->entry);
}

/* At a steady rate, the count settles at one more than the arrivals in RATE_MEMORY. */
double cs_work_rate(const cs_work *work, cs_time now) {
    return faded(work->recent - 1, now - work->last_at) / cs_to_seconds(RATE_MEMORY);
}

/* A program that runs some statements and then takes every connection must not be refused one for them. */
bool cs_work_is_expected(const cs_work *work, cs_time patience, cs_time now) {
    if (work->arrivals < FEWEST_ARRIVALS)
        return false;
    cs_time silence = cs_earlier(GAPS_OF_SILENCE * work->longest_gap, FORGOTTEN);
    if (work->last_at - work->first_at >= STEADY_AFTER &&
        now - work->overlapped_at < cs_most(silence, STEADY_AFTER))
        return true;
    return now - work->last_at < cs_earlier(cs_most(silence, SHORTEST_SILENCE), patience);
}

/* ---- Holding ---- */

void cs_work_take(cs_work *work, const cs_slot *slot) {
    work->busy++;
    work->taken++;
    work->since_sum += (uint64_t)slot->since;
}

void cs_work_return(cs_work *work, const cs_slot *slot) {
    work->busy--;
    work->taken = 0;
    work->since_sum -= (uint64_t)slot->since;
}

static bool is_whole(const cs_work *work) {
    return work->statement == work->entry.name.hash;
}

/* New work tends to come in families, such as a page of reports. After two that were slow, the next is taken
 * to be. */
static void learn_of_new_work(cs_works *works, cs_time held) {
    cs_time guess = cs_earlier(held, works->first_hold), earlier = works->guess;
    works->first_hold = held;
    works->guess = guess >= CS_SLOW ? guess : 0;
    if (works->guess == earlier)
        return;
    CS_EACH(link, &works->table.all) {
        cs_work *work = CS_ENTRY_OF(link, cs_work);
        if (!work->released_at && work->busy == 0 && is_whole(work))
            work->hold = works->guess;
    }
}

static void follow_best_hold(cs_work *work, cs_time now) {
    double weight = fmin((double)(now - work->released_at) / (double)BEST_HOLD_MEMORY, 1);
    if (!work->released_at)
        weight = 1;
    else if (work->hold < work->best_hold)
        weight = 1.0 / 16;
    work->best_hold += (cs_time)(weight * (double)(work->hold - work->best_hold));
}

void cs_work_note_hold(cs_pool *pool, cs_work *work, cs_time held) {
    if (!work->released_at && is_whole(work))
        learn_of_new_work(&pool->works, held);
    /* One call that was held up by chance must not make quick work look slow. */
    cs_time believed = cs_earlier(held, 8 * work->hold + CS_SLOW);
    work->hold = work->released_at ? work->hold + (believed - work->hold) / 8 : held;
    follow_best_hold(work, pool->now);
    work->released_at = pool->now;
    if (work->hold >= CS_SLOW)
        pool->works.slow_release_at = pool->now;
}

/* A few calls that are stuck while the rest move say little of the next. */
cs_time cs_work_pace(const cs_pool *pool, const cs_work *work) {
    if (work->busy == 0)
        return work->hold;
    cs_time total_age = (cs_time)((uint64_t)work->busy * (uint64_t)pool->now - work->since_sum);
    if (total_age <= work->busy * work->hold)
        return work->hold;
    cs_time age = total_age / work->busy;
    bool is_stuck =
        pool->now - work->released_at >= age || (work->busy > 1 && 4 * work->busy > cs_open(pool));
    return is_stuck ? age : work->hold;
}
