#include "workers/queue.h"

bool cs_job_before(const cs_heap_node *a, const cs_heap_node *b) {
    const cs_job *first = CS_CONTAINER(a, cs_job, node), *second = CS_CONTAINER(b, cs_job, node);
    return first->rank != second->rank ? first->rank < second->rank : first->turn < second->turn;
}

void cs_job_queue_init(cs_job_queue *queue, cistern_order order) {
    *queue = (cs_job_queue){.order = order, .heap.before = cs_job_before};
    cs_list_init(&queue->arrivals);
}

static void rank(cs_job_queue *queue, cs_job *job) {
    job->turn = queue->turns++;
    cs_job_insert(&queue->heap, job);
}

void cs_job_queue_reorder(cs_job_queue *queue, cistern_order order) {
    if (order == queue->order)
        return;
    queue->order = order;
    queue->heap.root = NULL;
    if (order == CISTERN_PRIORITY) {
        CS_EACH(link, &queue->arrivals) {
            rank(queue, cs_job_of(link));
        }
    }
}

void cs_job_queue_add(cs_job_queue *queue, cs_job *job) {
    cs_list_push_back(&queue->arrivals, &job->link);
    queue->count++;
    if (queue->order == CISTERN_PRIORITY)
        rank(queue, job);
}

void cs_job_queue_append(cs_job_queue *queue, cs_link *jobs, int64_t count) {
    if (count == 0)
        return;
    cs_link *end = &queue->arrivals;
    jobs->next->prev = end->prev;
    end->prev->next = jobs->next;
    jobs->prev->next = end;
    end->prev = jobs->prev;
    cs_list_init(jobs);
    queue->count += count;
}

void cs_job_queue_remove(cs_job_queue *queue, cs_job *job) {
    cs_list_remove(&job->link);
    queue->count--;
    if (queue->order == CISTERN_PRIORITY)
        cs_heap_remove(&queue->heap, &job->node);
}

cs_job *cs_job_queue_take(cs_job_queue *queue) {
    cs_job *job = cs_job_first(&queue->heap);
    if (!job)
        job = cs_job_of(queue->order == CISTERN_LIFO ? queue->arrivals.prev : queue->arrivals.next);
    cs_job_queue_remove(queue, job);
    return job;
}
