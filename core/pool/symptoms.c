#include "pool/symptoms.h"

/* A connection that has been out for longer is more likely kept on purpose than stuck on a lock. */
#define LONGEST_STALL (60 * CS_SECOND)

size_t cs_list_recent(const cs_pool *pool, const cs_work *own, const cs_work *recent[CS_MOST_WEIGHED]) {
    size_t count = 0;
    const cs_link *all = &pool->works.table.all;
    for (const cs_link *link = all->prev; link != all && count < CS_MOST_WEIGHED; link = link->prev)
        if (CS_ENTRY_OF(link, cs_work) != own)
            recent[count++] = CS_ENTRY_OF(link, cs_work);
    return count;
}

/* Whether what stops `other` could stop `work`. Work that never ran may merely be slow, which says something
 * only of other such work. */
static bool is_akin(const cs_work *work, const cs_work *other) {
    if (!other->released_at)
        return !work->released_at;
    return !work->tables || !other->latest_tables || (work->tables & other->latest_tables);
}

/* How long two works that are akin to this one have been stalled since its statement last ran, or 0. One may
 * be stuck by itself, but two point to a lock that stops more. Hot keys count as one, since their rows
 * explain them. */
static cs_time stall_elsewhere(const cs_pool *pool, const cs_work *work, bool is_urgent) {
    cs_time ran_at = work->released_at, first = 0;
    if (pool->now - ran_at < CS_PROMPT_TURNOVER / 2)
        return 0;
    const cs_work *recent[CS_MOST_WEIGHED];
    size_t count = cs_list_recent(pool, work, recent);
    for (size_t i = 0; i < count; i++)
        if (recent[i]->statement == work->statement)
            ran_at = cs_most(ran_at, recent[i]->released_at);
    bool first_is_key = false;
    for (size_t i = 0; i < count; i++) {
        const cs_work *other = recent[i];
        cs_time pace = cs_work_pace(pool, other);
        if (!(is_urgent ? cs_is_late : cs_is_overdue)(other, pace) ||
            pace > cs_earlier(pool->now - ran_at, LONGEST_STALL) || !is_akin(work, other) ||
            (first_is_key && other->of_key && !work->of_key))
            continue;
        if (first)
            return cs_earlier(first, pace);
        first = pace;
        first_is_key = other->of_key;
    }
    return 0;
}

cs_symptoms cs_symptoms_of(const cs_pool *pool, const cs_work *work, int64_t open, int64_t free) {
    cs_symptoms found = {.pace = cs_work_pace(pool, work)};
    bool takes_the_last = free <= cs_quarter_of(open);
    found.is_stalled = work->released_at && cs_is_overdue(work, found.pace);
    bool is_contended = !work->released_at || work->of_key || found.pace > 2 * work->best_hold;
    if (takes_the_last) {
        found.is_piling_up = work->taken >= (open >= CS_ROOMY ? cs_least(free, 2) : 2) ||
                             (2 * work->taken >= open && found.pace > CS_FAR * work->hold);
        found.is_dominant =
            2 * work->busy >= open && (open >= CS_ROOMY || (found.pace >= CS_SLOW && is_contended));
    }
    cs_time stall = !found.is_stalled && 2 * free <= open ? stall_elsewhere(pool, work, takes_the_last) : 0;
    found.is_suspect = stall > 0;
    found.is_sound = !is_contended && !found.is_suspect;
    found.pace = cs_most(found.pace, stall);
    found.is_jammed = found.is_suspect || cs_is_jammed(work, found.pace);
    return found;
}
