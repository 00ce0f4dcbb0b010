/* In a heap, `before` is a job's previous sibling, or its parent if it is the first child. */
#include "workers/queue.h"

static cs_job *meld(cs_job *a, cs_job *b) {
    if (!a || !b)
        return a ? a : b;
    bool a_first = a->rank != b->rank ? a->rank < b->rank : a->turn < b->turn;
    cs_job *parent = a_first ? a : b, *child = a_first ? b : a;
    child->before = parent;
    child->sibling = parent->child;
    if (parent->child)
        parent->child->before = child;
    parent->child = child;
    return parent;
}

/* Pairs from the left, then melds from the right: the order that keeps removal logarithmic. */
static cs_job *meld_siblings(cs_job *job) {
    cs_job *pairs = NULL;
    while (job) {
        cs_job *second = job->sibling, *rest = second ? second->sibling : NULL;
        cs_job *pair = meld(job, second);
        pair->sibling = pairs;
        pairs = pair;
        job = rest;
    }
    cs_job *root = NULL;
    while (pairs) {
        cs_job *rest = pairs->sibling;
        root = meld(root, pairs);
        pairs = rest;
    }
    return root;
}

void cs_job_heap_add(cs_job_heap *heap, cs_job *job) {
    job->child = NULL;
    heap->first = meld(heap->first, job);
}

void cs_job_heap_remove(cs_job_heap *heap, cs_job *job) {
    cs_job *children = meld_siblings(job->child);
    if (job == heap->first) {
        heap->first = children;
        return;
    }
    if (job->before->child == job)
        job->before->child = job->sibling;
    else
        job->before->sibling = job->sibling;
    if (job->sibling)
        job->sibling->before = job->before;
    heap->first = meld(heap->first, children);
}

void cs_job_queue_init(cs_job_queue *queue, cistern_order order) {
    *queue = (cs_job_queue){.order = order};
    cs_list_init(&queue->arrivals);
}

static void rank(cs_job_queue *queue, cs_job *job) {
    job->turn = queue->turns++;
    cs_job_heap_add(&queue->heap, job);
}

void cs_job_queue_reorder(cs_job_queue *queue, cistern_order order) {
    if (order == queue->order)
        return;
    queue->order = order;
    queue->heap.first = NULL;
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

void cs_job_queue_remove(cs_job_queue *queue, cs_job *job) {
    cs_list_remove(&job->link);
    queue->count--;
    if (queue->order == CISTERN_PRIORITY)
        cs_job_heap_remove(&queue->heap, job);
}

cs_job *cs_job_queue_take(cs_job_queue *queue) {
    cs_job *job = queue->heap.first;
    if (!job)
        job = cs_job_of(queue->order == CISTERN_LIFO ? queue->arrivals.prev : queue->arrivals.next);
    cs_job_queue_remove(queue, job);
    return job;
}
