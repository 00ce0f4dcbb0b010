/* The node by which a worker pool holds a piece of work. Its fields belong to the pool. The rest of cistern
 * posts jobs of its own, which need no future. */
#ifndef CS_WORKERS_JOB_H
#define CS_WORKERS_JOB_H

#include "base/heap.h"
#include "base/list.h"
#include "base/time.h"
#include "cistern.h"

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

/* Queues a job that the caller owns, whatever the queue's bound and cistern_defer_threads say. It allocates
 * nothing, and fails only if the pool has no thread and cannot start one, or has ended. The pool does not
 * touch the job once `run` is called, so `run` may free it or post it again, even after the pool's last
 * reference was dropped. No shutdown drops a job. */
bool cs_workers_post(cistern_workers *workers, cs_job *job, void (*run)(cs_job *job), cistern_error **error);

#endif
