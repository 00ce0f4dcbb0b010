/* The containers that jobs wait in. They allocate nothing, and their owner supplies the lock. */
#ifndef CS_WORKERS_QUEUE_H
#define CS_WORKERS_QUEUE_H

#include "cistern.h"
#include "workers/job.h"

/* The order of a heap of jobs. */
bool cs_job_before(const cs_heap_node *a, const cs_heap_node *b);

static inline void cs_job_insert(cs_heap *heap, cs_job *job) {
    job->node = (cs_heap_node){0}; /* a queue that changes its order leaves the old links */
    cs_heap_insert(heap, &job->node);
}

static inline cs_job *cs_job_first(const cs_heap *heap) {
    return heap->root ? CS_CONTAINER(heap->root, cs_job, node) : NULL;
}

typedef struct cs_job_queue {
    cs_link arrivals; /* oldest first, in every order */
    cs_heap heap;     /* the same jobs, under CISTERN_PRIORITY only */
    cistern_order order;
    int64_t count;
    uint64_t turns;
} cs_job_queue;

void cs_job_queue_init(cs_job_queue *queue, cistern_order order);
void cs_job_queue_reorder(cs_job_queue *queue, cistern_order order);
void cs_job_queue_add(cs_job_queue *queue, cs_job *job);
/* Moves a list of `count` jobs to the end of a queue that is not under CISTERN_PRIORITY. */
void cs_job_queue_append(cs_job_queue *queue, cs_link *jobs, int64_t count);
void cs_job_queue_remove(cs_job_queue *queue, cs_job *job);
/* Removes the job that is next in order. The queue must not be empty. */
cs_job *cs_job_queue_take(cs_job_queue *queue);

static inline cs_job *cs_job_of(cs_link *link) {
    return CS_CONTAINER(link, cs_job, link);
}

#endif
