/* Who is next. Each lane is first come, first served. Among lanes, one with an unused reserve goes first,
 * then the higher priority, then the earlier arrival. A lane at its cap is in neither order, so it holds up
 * nobody. No step looks at more than one waiter, and the cost in backed-up lanes is logarithmic.
 */
#include "pool/state.h"

/* Once the oldest waiter has waited this long, or half of its time, every TURN-th connection is its own. */
#define STARVING CS_SECOND
#define RATE_PERIOD (500 * CS_MILLISECOND)
enum {
    TURN = 8,
    FEWEST_FOR_RATE = 8
};

cs_waiter *cs_lane_head(const cs_lane *lane) {
    return CS_CONTAINER(lane->waiters.next, cs_waiter, lane_link);
}

static bool older(const cs_heap_node *a, const cs_heap_node *b) {
    return cs_lane_head(CS_CONTAINER(a, cs_lane, by_age))->ticket <
           cs_lane_head(CS_CONTAINER(b, cs_lane, by_age))->ticket;
}

/* Positive if `a` deserves a connection more than `b`. */
static int64_t compare_merit(const cs_lane *a, const cs_lane *b) {
    if (cs_lane_capped(a) != cs_lane_capped(b))
        return cs_lane_capped(a) ? -1 : 1;
    if (cs_lane_claims(a) != cs_lane_claims(b))
        return cs_lane_claims(a) ? 1 : -1;
    return a->rule->priority - b->rule->priority;
}

static bool outranks(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_lane *first = CS_CONTAINER(a, cs_lane, by_rank), *second = CS_CONTAINER(b, cs_lane, by_rank);
    int64_t merit = compare_merit(first, second);
    return merit ? merit > 0 : older(&first->by_age, &second->by_age);
}

static bool more_excessive(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_lane *first = CS_CONTAINER(a, cs_lane, by_excess), *second = CS_CONTAINER(b, cs_lane, by_excess);
    int64_t merit = compare_merit(first, second);
    return merit ? merit < 0 : first->waiting > second->waiting;
}

void cs_queue_reset_lanes(cs_queue *queue) {
    queue->demand = queue->unmet = queue->claiming = 0;
    queue->by_rank = (cs_heap){.before = outranks};
    queue->by_age = (cs_heap){.before = older};
    queue->by_excess = (cs_heap){.before = more_excessive};
}

void cs_queue_init(cs_queue *queue) {
    *queue = (cs_queue){0};
    cs_list_init(&queue->arrivals);
    cs_list_init(&queue->internal);
    cs_queue_reset_lanes(queue);
}

void cs_lane_init(cs_lane *lane, const cs_rule *rule) {
    *lane = (cs_lane){.rule = rule, .cap = rule->on_violation == CS_VIOLATION_LOG ? INT64_MAX : rule->max};
    cs_list_init(&lane->waiters);
}

static void share_in(int64_t *sum, int64_t *part, int64_t value) {
    *sum += value - *part;
    *part = value;
}

void cs_lane_update(cs_queue *queue, cs_lane *lane) {
    share_in(&queue->unmet, &lane->unmet, cs_most(lane->rule->reserve - lane->busy, 0));
    if (!queue->by_excess.root && lane->waiting == 0)
        return;
    share_in(&queue->demand, &lane->demand, cs_most(cs_least(lane->waiting, lane->cap - lane->busy), 0));
    share_in(&queue->claiming, &lane->claiming, cs_least(lane->waiting, lane->unmet));
    cs_heap_remove(&queue->by_rank, &lane->by_rank);
    cs_heap_remove(&queue->by_age, &lane->by_age);
    cs_heap_remove(&queue->by_excess, &lane->by_excess);
    if (lane->waiting > 0)
        cs_heap_insert(&queue->by_excess, &lane->by_excess);
    if (lane->demand > 0) {
        cs_heap_insert(&queue->by_rank, &lane->by_rank);
        cs_heap_insert(&queue->by_age, &lane->by_age);
    }
}

/* ---- How fast a lane moves ---- */

void cs_lane_restart_clock(cs_lane *lane, cs_time now) {
    lane->backlog_since = lane->period_start = lane->previous_start = now;
    lane->served = lane->previously_served = 0;
}

static void count_served(cs_lane *lane, cs_time now) {
    if (now - lane->period_start >= RATE_PERIOD && lane->served >= FEWEST_FOR_RATE) {
        lane->previous_start = lane->period_start;
        lane->previously_served = lane->served;
        lane->period_start = now;
        lane->served = 0;
    }
    lane->served++;
}

double cs_lane_rate(const cs_lane *lane, cs_time now) {
    int64_t served = lane->served + lane->previously_served;
    if (served < FEWEST_FOR_RATE || now == lane->previous_start)
        return 0;
    return (double)served / cs_to_seconds(now - lane->previous_start);
}

/* ---- Joining and leaving ---- */

/* A new waiter goes last. One that is asking again goes back to its place, which is near the front. */
static void insert(cs_link *list, cs_waiter *waiter, size_t offset) {
    cs_link *before = list;
    if (waiter->retried)
        for (before = list->next; before != list; before = before->next)
            if (((cs_waiter *)(void *)((char *)before - offset))->ticket > waiter->ticket)
                break;
    cs_list_push_back(before, (cs_link *)(void *)((char *)waiter + offset));
}

void cs_lane_join(cs_pool *pool, cs_waiter *waiter) {
    cs_lane *lane = waiter->owner->lane;
    if (lane->waiting++ == 0)
        cs_lane_restart_clock(lane, pool->now);
    insert(&lane->waiters, waiter, offsetof(cs_waiter, lane_link));
    cs_lane_update(&pool->queue, lane);
}

void cs_queue_add(cs_pool *pool, cs_waiter *waiter, cs_client *client) {
    cs_queue *queue = &pool->queue;
    waiter->owner = client;
    insert(waiter->internal ? &queue->internal : &queue->arrivals, waiter, offsetof(cs_waiter, link));
    if (waiter->internal) {
        queue->internal_waiting++;
        return;
    }
    queue->waiting++;
    client->figures->waiting++;
    cs_lane_join(pool, waiter);
}

cs_client *cs_queue_remove(cs_pool *pool, cs_waiter *waiter, bool served) {
    cs_queue *queue = &pool->queue;
    cs_client *client = waiter->owner;
    waiter->owner = NULL;
    cs_list_remove(&waiter->link);
    if (waiter->internal) {
        queue->internal_waiting--;
        return client;
    }
    cs_lane *lane = client->lane;
    if (served) {
        count_served(lane, pool->now);
        queue->passed_over =
            queue->by_age.root == &lane->by_age ? 0 : (int)cs_least(queue->passed_over + 1, TURN);
    }
    queue->waiting--;
    client->figures->waiting--;
    lane->waiting--;
    cs_list_remove(&waiter->lane_link);
    cs_lane_update(queue, lane);
    return client;
}

/* ---- Choosing ---- */

cs_lane *cs_queue_next(const cs_pool *pool) {
    const cs_queue *queue = &pool->queue;
    if (!queue->by_rank.root)
        return NULL;
    if (queue->passed_over >= TURN - 1) {
        cs_lane *oldest = CS_CONTAINER(queue->by_age.root, cs_lane, by_age);
        const cs_waiter *waiter = cs_lane_head(oldest);
        cs_time bearable = cs_earlier(STARVING, (waiter->deadline - waiter->arrived) / 2);
        if (pool->now - waiter->arrived >= bearable && !cs_lane_crowded(pool, oldest))
            return oldest;
    }
    return CS_CONTAINER(queue->by_rank.root, cs_lane, by_rank);
}

cs_lane *cs_queue_victim(const cs_queue *queue, const cs_lane *lane) {
    cs_lane *worst = CS_CONTAINER(queue->by_excess.root, cs_lane, by_excess);
    int64_t merit = compare_merit(lane, worst);
    /* A lane keeps its last waiter against a higher priority, or it could be shut out for ever. */
    if (merit > 0 && (worst->waiting > 1 || cs_lane_capped(worst) || cs_lane_claims(lane)))
        return worst;
    bool hogging = merit == 0 && worst->waiting > 2 * lane->waiting;
    return hogging ? worst : NULL;
}
