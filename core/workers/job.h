/* The node by which a worker pool holds a piece of work. Its fields belong to the pool. */
#ifndef CS_WORKERS_JOB_H
#define CS_WORKERS_JOB_H

#include "base/heap.h"
#include "base/list.h"
#include "base/time.h"

typedef struct cs_job {
    cs_link link;
    struct cs_job_queue *queue;      /* that it is in, or NULL */
    void (*run)(struct cs_job *job); /* NULL in the job inside a future */
    cs_time since;                   /* when it became due */
    /* Its place under CISTERN_PRIORITY: the lowest rank comes first, then the lowest turn. */
    int64_t rank;
    uint64_t turn;
    cs_heap_node node;
} cs_job;

#endif
