/* cistern: a PostgreSQL connection pool and a worker thread pool.
 *
 * Include this header alone. Its parts, in cistern/, document each function, and may be rearranged.
 *
 * Conventions:
 * - Times are seconds. INFINITY means no deadline.
 * - A function that can fail returns false or NULL, and stores an error in its last argument unless that
 *   is NULL. The caller frees the error.
 * - A struct that starts with `size` can grow in later releases. Zero it and set `size`, or use CISTERN_INIT.
 * - Pools and signals may be used from any thread. A lease is used by one thread at a time. A call belongs
 *   to the thread that started it.
 */
#ifndef CISTERN_H
#define CISTERN_H

#define CISTERN_VERSION "0.1.0"

#include "cistern/base.h"
#include "cistern/control.h"
#include "cistern/credentials.h"
#include "cistern/events.h"
#include "cistern/listen.h"
#include "cistern/pool.h"
#include "cistern/query.h"
#include "cistern/replicas.h"
#include "cistern/sql.h"
#include "cistern/stats.h"
#include "cistern/workers.h"

#endif
