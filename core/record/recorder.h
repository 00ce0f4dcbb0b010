/* A pool's recorder: a thread that reads the pool as each second of the wall clock ends, and writes that
 * down.
 *
 * Nothing waits long for it, since its disk may hang. Its last reading is taken for it, when the pool has
 * closed, `record` has changed or the process exits, and it then has a moment to write that.
 */
#ifndef CS_RECORD_RECORDER_H
#define CS_RECORD_RECORDER_H

#include "base/time.h"
#include "cistern.h"

/* Starts or ends a recording, as the settings say. Returns when to look again, or CS_NEVER. */
cs_time cs_follow_record_locked(cistern_pool *pool);

#endif
