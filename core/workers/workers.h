/* What worker pools offer to the rest of cistern, beyond the public API. */
#ifndef CS_WORKERS_WORKERS_H
#define CS_WORKERS_WORKERS_H

#include "cistern.h"
#include "workers/job.h"

/* Queues a job that the caller owns, whatever the queue's bound and cistern_defer_threads say. It allocates
 * nothing, and fails only if the pool has no thread and cannot start one, or has ended. The pool does not
 * touch the job once `run` is called, so `run` may free it or post it again, even after the pool's last
 * reference was dropped. No shutdown drops a job. */
bool cs_workers_post(cistern_workers *workers, cs_job *job, void (*run)(cs_job *job), cistern_error **error);

#endif
