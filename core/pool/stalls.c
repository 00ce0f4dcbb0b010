/* Stalls, such as a table's lock or a pause of the server. During one and until its backlog has cleared, a
 * line's pace says nothing of what follows, and admit.c does not refuse by it. A line that stands still only
 * because others are served first is not stalled: that is how overload looks. */
#include "pool/symptoms.h"

#define SHORTEST_STALL (250 * CS_MILLISECOND)
#define LONGEST_STALL (60 * CS_SECOND) /* even for callers that would wait for ever */
#define LOOK_PERIOD (50 * CS_MILLISECOND)
enum {
    AFTERMATH = 4 /* at 80% load, a stall's backlog takes this many times its length to clear */
};

static bool is_stall(cs_time standstill, cs_time usual) {
    return standstill >= SHORTEST_STALL && standstill >= CS_FAR * usual;
}

/* A standstill that outlasts the callers is not a passing one. */
static cs_time longest_stall(const cs_pool *pool, const cs_waiter *waiter) {
    cs_time timeout = cs_most(pool->settings.acquire_timeout, waiter->deadline - waiter->arrived);
    return cs_earlier(timeout, LONGEST_STALL);
}

static void unsettle(cs_time *until, cs_time now, cs_time stall) {
    *until = cs_most(*until, now + AFTERMATH * stall);
}

/* Stuck work slows the lines that still move: first it keeps its connections, and then its backlog takes
 * them. */
static void look_at_connections(cs_pool *pool, cs_time longest) {
    int64_t stuck = 0;
    cs_time stall = 0;
    CS_EACH(link, &pool->slots[CS_SLOT_BUSY]) {
        const cs_slot *slot = CS_SLOT_OF(link);
        const cs_work *work = slot->account.work;
        if (!work) /* it is the pool's own, or is being released */
            continue;
        cs_time standstill = pool->now - cs_most(slot->since, work->released_at);
        if (is_stall(standstill, work->hold) && standstill < longest) {
            stuck++;
            stall = cs_most(stall, standstill);
        }
    }
    if (stuck >= cs_quarter_of(cs_open(pool)))
        unsettle(&pool->queue.unsettled_until, pool->now, stall);
}

/* Whether it waits for its own connections to come back, and not for its turn at the pool's. */
static bool has_own_limit(const cs_pool *pool, const cs_line *line, const cs_account *account) {
    return line->work ? account->lane->cap < pool->settings.max : account->key->admitted == 0;
}

static void look_at_line(cs_pool *pool, cs_line *line, cs_time longest) {
    const cs_account *account = &cs_line_head(line)->account;
    int64_t served = line->served + line->previously_served;
    cs_time gap = served > 0 ? (line->moved_at - line->previous_start) / served : 0;
    cs_time usual = cs_most(gap, account->work->hold);
    cs_time standstill = pool->now - line->moved_at;
    if (has_own_limit(pool, line, account)) {
        if (is_stall(standstill, usual))
            unsettle(&line->unsettled_until, pool->now, cs_earlier(standstill, longest));
        return;
    }
    standstill = cs_earlier(standstill, pool->now - pool->queue.moved_at);
    if (is_stall(standstill, usual))
        unsettle(&pool->queue.unsettled_until, pool->now, cs_earlier(standstill, longest));
}

void cs_look_for_stall(cs_pool *pool, cs_line *line, const cs_waiter *waiter) {
    if (pool->now - line->moved_at >= SHORTEST_STALL)
        look_at_line(pool, line, longest_stall(pool, waiter));
    if (pool->now >= pool->queue.next_look) {
        pool->queue.next_look = pool->now + LOOK_PERIOD;
        look_at_connections(pool, longest_stall(pool, waiter));
    }
}
