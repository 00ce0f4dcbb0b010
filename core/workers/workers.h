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

/* cistern_workers_submit for a caller that waits in its own way. Where CISTERN_WAIT would block, it returns
 * the future at once with a `ticket`, which is done when the task is let in or turned away.
 * `storage` is NULL or memory from cs_future_reclaim, which it takes over even if it fails. */
cistern_future *cs_workers_offer(cistern_workers *workers, const cistern_task *task, cistern_future *storage,
                                 cistern_future **ticket, cistern_error **error);
/* Ends the wait for room, and drops the ticket. False if the task was not let in: the future is then the
 * caller's to drop. */
bool cs_workers_settle(cistern_workers *workers, cistern_future *future, cistern_future *ticket,
                       cistern_error **error);

/* For a future that succeeded. If the caller has the only reference, this ends its life without releasing
 * its argument, and leaves its memory to the caller, for cs_workers_offer or `free`. */
bool cs_future_reclaim(const cistern_future *future);

#endif
