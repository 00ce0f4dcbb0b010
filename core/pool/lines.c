/* Lanes and lines, and the heaps that keep them in order. No step looks at more than one waiter. */
#include <stdlib.h>

#include "pool/state.h"

#define RATE_PERIOD (500 * CS_MILLISECOND)
enum {
    FEWEST_FOR_RATE = 8,
    ZERO_PRIORITY = CS_MERIT_CLAIMS / 2
};

/* ---- Orders ---- */

static bool older(const cs_heap_node *a, const cs_heap_node *b) {
    return cs_line_head(CS_CONTAINER(a, cs_line, by_age))->ticket <
           cs_line_head(CS_CONTAINER(b, cs_line, by_age))->ticket;
}

static bool more_deserving(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_line *first = CS_CONTAINER(a, cs_line, by_merit), *second = CS_CONTAINER(b, cs_line, by_merit);
    return first->merit != second->merit ? first->merit > second->merit
                                         : older(&first->by_age, &second->by_age);
}

static bool more_excessive(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_line *first = CS_CONTAINER(a, cs_line, by_excess), *second = CS_CONTAINER(b, cs_line, by_excess);
    return first->merit != second->merit ? first->merit < second->merit : first->waiting > second->waiting;
}

void cs_lines_init(cs_queue *queue) {
    queue->by_age.before = older;
    queue->by_excess.before = more_excessive;
    cs_list_init(&queue->backlog);
    cs_list_init(&queue->spare_lines);
    cs_list_init(&queue->all_lines);
}

void cs_work_init_lines(cs_work *work) {
    work->lines.before = more_deserving;
    cs_list_init(&work->backlog_link);
}

/* Must follow each change of a line's waiters or merit, before another line changes. */
static void reorder(cs_queue *queue, cs_line *line) {
    cs_work *work = line->work;
    cs_heap_remove(&queue->by_excess, &line->by_excess);
    if (line->waiting > 0)
        cs_heap_insert(&queue->by_excess, &line->by_excess);
    if (!work)
        return;
    cs_heap_remove(&queue->by_age, &line->by_age);
    cs_heap_remove(&work->lines, &line->by_merit);
    if (line->waiting > 0 && (line->merit & CS_MERIT_UNCAPPED)) {
        cs_heap_insert(&queue->by_age, &line->by_age);
        cs_heap_insert(&work->lines, &line->by_merit);
    }
    if (!work->lines.root)
        cs_list_remove(&work->backlog_link);
    else if (cs_list_empty(&work->backlog_link))
        cs_list_push_back(&queue->backlog, &work->backlog_link);
}

/* ---- Lanes ---- */

void cs_lane_init(cs_lane *lane, cs_group *group, const cs_rule *rule) {
    *lane = (cs_lane){
        .rule = rule, .group = group, .cap = rule->on_violation == CS_VIOLATION_LOG ? INT64_MAX : rule->max};
    cs_list_init(&lane->lines);
}

static int64_t merit_of(const cs_lane *lane) {
    return (cs_lane_capped(lane) ? 0 : CS_MERIT_UNCAPPED) + (cs_lane_claims(lane) ? CS_MERIT_CLAIMS : 0) +
           ZERO_PRIORITY + lane->rule->priority;
}

static void share_in(int64_t *sum, int64_t *part, int64_t value) {
    *sum += value - *part;
    *part = value;
}

void cs_lane_update(cs_queue *queue, cs_lane *lane) {
    share_in(&queue->unmet, &lane->unmet, cs_most(lane->rule->reserve - lane->busy, 0));
    share_in(&queue->demand, &lane->demand, cs_most(cs_least(lane->admitted, lane->cap - lane->busy), 0));
    share_in(&queue->capped, &lane->capped, lane->admitted - lane->demand);
    share_in(&queue->claiming, &lane->claiming, cs_least(lane->admitted, lane->unmet));
    if (lane->admitted == 0 || lane->merit == merit_of(lane))
        return;
    lane->merit = merit_of(lane);
    CS_EACH(link, &lane->lines) {
        cs_line *line = CS_CONTAINER(link, cs_line, link);
        line->merit = lane->merit;
        reorder(queue, line);
    }
}

/* ---- Memory ---- */

bool cs_lines_reserve(cs_queue *queue) {
    if (queue->line_count > queue->waiting)
        return true;
    cs_line *line = malloc(sizeof *line);
    if (line) {
        cs_list_push_back(&queue->spare_lines, &line->link);
        cs_list_push_back(&queue->all_lines, &line->owned);
        queue->line_count++;
    }
    return line != NULL;
}

void cs_lines_trim(cs_queue *queue, int64_t waiters) {
    for (; queue->line_count > waiters; queue->line_count--) {
        cs_line *line = CS_CONTAINER(cs_list_pop_front(&queue->spare_lines), cs_line, link);
        cs_list_remove(&line->owned);
        free(line);
    }
}

void cs_lines_free(cs_queue *queue) {
    CS_EACH(link, &queue->all_lines)
        free(CS_CONTAINER(link, cs_line, owned));
}

cs_line *cs_line_for(cs_queue *queue, const cs_account *account) {
    cs_lane *lane = account->lane;
    CS_EACH(link, &lane->lines)
        if (CS_CONTAINER(link, cs_line, link)->work == account->work)
            return CS_CONTAINER(link, cs_line, link);
    cs_line *line = CS_CONTAINER(cs_list_pop_front(&queue->spare_lines), cs_line, link);
    *line = (cs_line){.work = account->work, .owned = line->owned, .merit = lane->merit};
    cs_list_init(&line->waiters);
    cs_list_push_back(&lane->lines, &line->link);
    return line;
}

/* ---- How fast a line moves ---- */

void cs_line_restart_clock(cs_line *line, cs_time now) {
    line->backlog_since = line->moved_at = line->period_start = line->previous_start = now;
    line->served = line->previously_served = 0;
}

static void count_served(cs_line *line, cs_time now) {
    if (now - line->period_start >= RATE_PERIOD && line->served >= FEWEST_FOR_RATE) {
        line->previous_start = line->period_start;
        line->previously_served = line->served;
        line->period_start = now;
        line->served = 0;
    }
    line->served++;
    line->moved_at = now;
}

double cs_line_rate(const cs_line *line, cs_time now) {
    int64_t served = line->served + line->previously_served;
    if (served < FEWEST_FOR_RATE || now == line->previous_start)
        return 0;
    return (double)served / cs_to_seconds(now - line->previous_start);
}

/* ---- Joining and leaving ---- */

void cs_waiter_insert(cs_link *list, cs_waiter *waiter, size_t offset, bool is_returning) {
    cs_link *before = list;
    if (is_returning) /* its place is near the front */
        for (before = list->next; before != list; before = before->next)
            if (((cs_waiter *)(void *)((char *)before - offset))->ticket > waiter->ticket)
                break;
    cs_list_push_back(before, (cs_link *)(void *)((char *)waiter + offset));
}

void cs_line_join(cs_pool *pool, cs_line *line, cs_waiter *waiter) {
    cs_lane *lane = waiter->account.lane;
    waiter->line = line;
    bool is_returning = waiter->retried;
    if (!line->work && line->waiting > 0)
        is_returning = waiter->ticket < CS_CONTAINER(line->waiters.prev, cs_waiter, line_link)->ticket;
    if (line->waiting++ == 0)
        cs_line_restart_clock(line, pool->now);
    cs_waiter_insert(&line->waiters, waiter, offsetof(cs_waiter, line_link), is_returning);
    if (!line->work)
        line->merit = merit_of(lane);
    reorder(&pool->queue, line);
    lane->admitted += line->work != NULL;
    cs_lane_update(&pool->queue, lane);
}

void cs_line_leave(cs_pool *pool, cs_waiter *waiter, bool served) {
    cs_lane *lane = waiter->account.lane;
    cs_line *line = waiter->line;
    waiter->line = NULL;
    if (served) {
        cs_look_for_stall(pool, line, waiter);
        count_served(line, pool->now);
        if (line->work)
            pool->queue.moved_at = pool->now;
    }
    if (--line->waiting == 0)
        line->unsettled_until = 0;
    cs_list_remove(&waiter->line_link);
    reorder(&pool->queue, line);
    if (!line->work)
        return;
    if (line->waiting == 0) {
        cs_list_remove(&line->link);
        cs_list_push_front(&pool->queue.spare_lines, &line->link);
    }
    lane->admitted--;
    cs_lane_update(&pool->queue, lane);
}
