/* Who is next.
 *
 * A key admits its waiters in order, while it has fewer than max_per_key admitted or served. Among the
 * admitted, a lane with an unused reserve goes first, then the higher priority, then the kind that holds
 * least, then the one that has gone longest unserved. A lane at its cap, or work that fairness.c restrains,
 * holds up nobody.
 */
#include "pool/state.h"

enum {
    TURN = 8,  /* a starving waiter of a lower priority gets one connection in this many */
    CROWD = 4, /* a kind with fewer waiters keeps its place by arrival */
    SPARE_LINES = 8
};

void cs_queue_init(cs_queue *queue) {
    *queue = (cs_queue){0};
    cs_list_init(&queue->arrivals);
    cs_list_init(&queue->internal);
    cs_lines_init(queue);
}

/* ---- Keys ---- */

static bool has_place(const cs_pool *pool, const cs_key *key) {
    return key->busy + key->admitted < pool->settings.max_per_key;
}

bool cs_queue_key_is_open(const cs_pool *pool, const cs_key *key) {
    return !key || (key->line.waiting == 0 && has_place(pool, key));
}

void cs_queue_note_arrival(cs_pool *pool, cs_account *account) {
    if (account->key && cs_key_is_crowded(account->key, pool->now))
        account->work = cs_work_part(pool, account->work, NULL, account->key);
    cs_work_arrive(pool, account->work, account->lane);
}

/* One that its rule holds back takes no place from the others. */
static void admit(cs_pool *pool, cs_waiter *waiter) {
    waiter->holds_place = waiter->account.key && !cs_lane_capped(waiter->account.lane);
    if (waiter->holds_place)
        waiter->account.key->admitted++;
    cs_line_join(pool, cs_line_for(&pool->queue, &waiter->account), waiter);
}

static void leave_line(cs_pool *pool, cs_waiter *waiter, bool served) {
    if (waiter->holds_place)
        waiter->account.key->admitted--;
    waiter->holds_place = false;
    cs_line_leave(pool, waiter, served);
}

void cs_queue_admit_next(cs_pool *pool, cs_key *key) {
    while (key && key->line.waiting > 0 && has_place(pool, key)) {
        cs_waiter *waiter = cs_line_head(&key->line);
        cs_line_leave(pool, waiter, true);
        cs_queue_note_arrival(pool, &waiter->account);
        admit(pool, waiter);
    }
}

bool cs_queue_send_back(cs_pool *pool, cs_waiter *waiter) {
    cs_key *key = waiter->account.key;
    if (!key || key->busy < pool->settings.max_per_key)
        return false;
    leave_line(pool, waiter, false);
    cs_line_join(pool, &key->line, waiter);
    return true;
}

/* ---- Joining and leaving ---- */

static void count_waiting(cs_queue *queue, const cs_account *account, int change) {
    queue->waiting += change;
    account->lane->waiting += change;
    account->client->figures->waiting += change;
    account->kind->figures.waiting += change;
}

void cs_queue_add(cs_pool *pool, cs_waiter *waiter, bool admitted) {
    cs_queue *queue = &pool->queue;
    waiter->queued = true;
    cs_waiter_insert(waiter->internal ? &queue->internal : &queue->arrivals, waiter,
                     offsetof(cs_waiter, link), waiter->retried);
    if (waiter->internal) {
        queue->internal_waiting++;
        return;
    }
    count_waiting(queue, &waiter->account, 1);
    if (admitted)
        admit(pool, waiter);
    else
        cs_line_join(pool, &waiter->account.key->line, waiter);
}

void cs_queue_remove(cs_pool *pool, cs_waiter *waiter, bool served) {
    cs_queue *queue = &pool->queue;
    waiter->queued = false;
    cs_list_remove(&waiter->link);
    if (waiter->internal) {
        queue->internal_waiting--;
        return;
    }
    if (served) {
        queue->passed_over =
            queue->by_age.root == &waiter->line->by_age ? 0 : (int)cs_least(queue->passed_over + 1, TURN);
        waiter->account.kind->served_turn = waiter->account.work->served_turn = queue->tickets++;
    }
    leave_line(pool, waiter, served);
    count_waiting(queue, &waiter->account, -1);
    if (queue->waiting == 0)
        queue->unsettled_until = 0;
    if (!served)
        cs_queue_admit_next(pool, waiter->account.key);
    cs_lines_trim(queue, queue->waiting + SPARE_LINES);
}

void cs_queue_leave_lanes(cs_pool *pool) {
    CS_EACH(link, &pool->queue.arrivals)
        if (CS_WAITER_OF(link)->line->work)
            cs_line_leave(pool, CS_WAITER_OF(link), false);
}

void cs_queue_rejoin_lanes(cs_pool *pool) {
    CS_EACH(link, &pool->queue.arrivals) {
        cs_waiter *waiter = CS_WAITER_OF(link);
        cs_account_bind(&waiter->account);
        waiter->account.lane->waiting++;
        if (!waiter->line)
            cs_line_join(pool, cs_line_for(&pool->queue, &waiter->account), waiter);
    }
}

/* ---- Choosing ---- */

typedef struct {
    cs_line *line;
    int64_t held;
    uint64_t turn; /* the ticket since which it has waited without being served */
} standing;

/* The statements of a client, and the keys of a statement, stand together. */
static standing standing_of(const cs_pool *pool, const cs_work *work) {
    cs_line *line = cs_work_first_line(work);
    const cs_waiter *head = cs_line_head(line);
    const cs_kind *kind = head->account.kind;
    if (kind == &pool->kinds.others) /* they are many, and must not have one share between them */
        return (standing){line, 0, head->ticket};
    standing found = kind->is_client || work->of_key ? (standing){line, kind->figures.busy, kind->served_turn}
                                                     : (standing){line, work->busy, work->served_turn};
    if (found.turn < head->ticket || kind->figures.waiting < CROWD)
        found.turn = head->ticket;
    /* Of connections that are shared, one kind holds no more than another. Nor does a kind with a few of its
     * own. */
    if (pool->settings.pipeline > 1 && (head->share_key || 4 * found.held <= cs_open(pool)))
        found.held = 0;
    /* A kind whose connections never come back must still get one now and then. */
    if (found.held > 0 && pool->now - line->moved_at >= cs_bearable_wait(head))
        found.held = 0;
    return found;
}

static bool goes_before(standing a, standing b) {
    if (a.line->merit != b.line->merit)
        return a.line->merit > b.line->merit;
    if (a.held != b.held)
        return a.held < b.held;
    return a.turn != b.turn ? a.turn < b.turn : cs_line_head(a.line)->ticket < cs_line_head(b.line)->ticket;
}

/* To share a connection takes none from the room, so then only work that may be stuck is held back. */
static bool is_restrained(cs_pool *pool, const cs_line *line, bool to_share) {
    const cs_waiter *head = cs_line_head(line);
    int64_t room = cs_restraint(pool, head);
    pool->queue.room = cs_most(pool->queue.room, room);
    return room > 0 && !(to_share && head->share_key && line->work->restraint.though_sound);
}

/* The oldest line, if its turn has come although its rule puts it after `next`. */
static cs_line *starving(cs_pool *pool, const cs_line *next, bool to_share) {
    if (pool->queue.passed_over < TURN - 1)
        return NULL;
    cs_line *oldest = CS_CONTAINER(pool->queue.by_age.root, cs_line, by_age);
    const cs_waiter *head = cs_line_head(oldest);
    bool is_due = oldest->merit < next->merit && pool->now - head->arrived >= cs_bearable_wait(head);
    return is_due && !cs_lane_crowded(pool, head->account.lane) && !is_restrained(pool, oldest, to_share)
               ? oldest
               : NULL;
}

static cs_line *first_in_standing(cs_pool *pool, bool unless_restrained, bool to_share) {
    standing first = {0};
    CS_EACH(link, &pool->queue.backlog) {
        standing other = standing_of(pool, CS_CONTAINER(link, cs_work, backlog_link));
        if ((!first.line || goes_before(other, first)) &&
            !(unless_restrained && is_restrained(pool, other.line, to_share)))
            first = other;
    }
    return first.line;
}

/* Among many kinds the oldest waiter's seldom holds any, and then no other need be looked at. */
static cs_line *plainly_first(const cs_pool *pool) {
    if (pool->clients.has_ranks || !pool->queue.by_age.root)
        return NULL;
    standing oldest = standing_of(pool, CS_CONTAINER(pool->queue.by_age.root, cs_line, by_age)->work);
    return oldest.held == 0 && oldest.turn == cs_line_head(oldest.line)->ticket ? oldest.line : NULL;
}

/* A restraint costs more to find than a standing, and the first seldom has one. */
cs_line *cs_queue_next(cs_pool *pool, bool to_share) {
    pool->queue.room = 0;
    cs_line *next = plainly_first(pool);
    if (!next)
        next = first_in_standing(pool, false, to_share);
    if (next && is_restrained(pool, next, to_share))
        next = first_in_standing(pool, true, to_share);
    cs_line *oldest = next ? starving(pool, next, to_share) : NULL;
    return oldest ? oldest : next;
}

cs_line *cs_queue_victim(const cs_queue *queue, const cs_line *line) {
    cs_line *worst = CS_CONTAINER(queue->by_excess.root, cs_line, by_excess);
    /* A line keeps its last waiter against a higher priority, or it could be shut out for ever. */
    if (line->merit > worst->merit &&
        (worst->waiting > 1 || !(worst->merit & CS_MERIT_UNCAPPED) || (line->merit & CS_MERIT_CLAIMS)))
        return worst;
    bool hogging = line->merit == worst->merit && worst->waiting > 2 * line->waiting;
    return hogging ? worst : NULL;
}
