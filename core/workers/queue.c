#include "workers/queue.h"

static bool comes_before(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_work_item *first = CS_CONTAINER(a, cs_work_item, node),
                       *second = CS_CONTAINER(b, cs_work_item, node);
    return first->rank != second->rank ? first->rank < second->rank : first->turn < second->turn;
}

void cs_work_queue_init(cs_work_queue *queue, cistern_order order) {
    *queue = (cs_work_queue){.order = order, .heap.before = comes_before};
    cs_list_init(&queue->arrivals);
}

static void add_to_heap(cs_work_queue *queue, cs_work_item *item) {
    item->turn = queue->turns++;
    item->node = (cs_heap_node){0}; /* a queue that changes its order leaves the old links */
    cs_heap_insert(&queue->heap, &item->node);
}

void cs_work_queue_reorder(cs_work_queue *queue, cistern_order order) {
    if (order == queue->order)
        return;
    queue->order = order;
    queue->heap.root = NULL;
    if (order == CISTERN_PRIORITY) {
        CS_EACH(link, &queue->arrivals) {
            add_to_heap(queue, cs_work_item_of(link));
        }
    }
}

cs_work_item *cs_work_queue_next(const cs_work_queue *queue) {
    if (queue->count == 0)
        return NULL;
    if (queue->order == CISTERN_PRIORITY)
        return CS_CONTAINER(queue->heap.root, cs_work_item, node);
    return cs_work_item_of(queue->order == CISTERN_LIFO ? queue->arrivals.prev : queue->arrivals.next);
}

void cs_work_move(cs_work_item *item, cs_work_queue *to) {
    cs_work_queue *from = item->queue;
    item->queue = to;
    if (from) {
        cs_list_remove(&item->link);
        from->count--;
        if (from->order == CISTERN_PRIORITY)
            cs_heap_remove(&from->heap, &item->node);
    }
    if (to) {
        cs_list_push_back(&to->arrivals, &item->link);
        to->count++;
        if (to->order == CISTERN_PRIORITY)
            add_to_heap(to, item);
    }
}
