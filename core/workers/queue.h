/* A counted queue of jobs. It allocates nothing, and its owner supplies the lock. */
#ifndef CS_WORKERS_QUEUE_H
#define CS_WORKERS_QUEUE_H

#include "workers/job.h"

typedef struct cs_job_queue {
    cs_link arrivals; /* oldest first, in every order */
    cs_heap heap;     /* the same jobs, under CISTERN_PRIORITY only */
    cistern_order order;
    int64_t count;
    uint64_t turns;
} cs_job_queue;

void cs_job_queue_init(cs_job_queue *queue, cistern_order order);
void cs_job_queue_reorder(cs_job_queue *queue, cistern_order order);
/* The job that is next in order, or NULL. */
cs_job *cs_job_queue_next(const cs_job_queue *queue);
/* Takes the job out of its queue, if it is in one, and adds it to `to`, unless that is NULL. */
void cs_job_move(cs_job *job, cs_job_queue *to);

static inline cs_job *cs_job_of(cs_link *link) {
    return CS_CONTAINER(link, cs_job, link);
}

#endif
