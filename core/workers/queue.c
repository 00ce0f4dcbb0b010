#include "workers/queue.h"

static bool comes_before(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_job *first = CS_CONTAINER(a, cs_job, node), *second = CS_CONTAINER(b, cs_job, node);
    return first->rank != second->rank ? first->rank < second->rank : first->turn < second->turn;
}

void cs_job_queue_init(cs_job_queue *queue, cistern_order order) {
    *queue = (cs_job_queue){.order = order, .heap.before = comes_before};
    cs_list_init(&queue->arrivals);
}

static void add_to_heap(cs_job_queue *queue, cs_job *job) {
    job->turn = queue->turns++;
    job->node = (cs_heap_node){0}; /* a queue that changes its order leaves the old links */
    cs_heap_insert(&queue->heap, &job->node);
}

void cs_job_queue_reorder(cs_job_queue *queue, cistern_order order) {
    if (order == queue->order)
        return;
    queue->order = order;
    queue->heap.root = NULL;
    if (order == CISTERN_PRIORITY) {
        CS_EACH(link, &queue->arrivals) {
            add_to_heap(queue, cs_job_of(link));
        }
    }
}

cs_job *cs_job_queue_next(const cs_job_queue *queue) {
    if (queue->count == 0)
        return NULL;
    if (queue->order == CISTERN_PRIORITY)
        return CS_CONTAINER(queue->heap.root, cs_job, node);
    return cs_job_of(queue->order == CISTERN_LIFO ? queue->arrivals.prev : queue->arrivals.next);
}

void cs_job_move(cs_job *job, cs_job_queue *to) {
    cs_job_queue *from = job->queue;
    job->queue = to;
    if (from) {
        cs_list_remove(&job->link);
        from->count--;
        if (from->order == CISTERN_PRIORITY)
            cs_heap_remove(&from->heap, &job->node);
    }
    if (to) {
        cs_list_push_back(&to->arrivals, &job->link);
        to->count++;
        if (to->order == CISTERN_PRIORITY)
            add_to_heap(to, job);
    }
}
