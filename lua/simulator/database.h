/* The modelled database. Running requests share it equally: while n run, each does one unit of work in
 * holds[n - 1] seconds. So one counter of work done serves them all, and a heap orders their ends. */
#ifndef CSL_SIMULATOR_DATABASE_H
#define CSL_SIMULATOR_DATABASE_H

#include "base/heap.h"
#include "simulator/simulate.h"

typedef struct {
    cs_heap_node node;
    double ends_at; /* on the `work` counter */
} csl_running;

typedef struct {
    double nanoseconds_per_work, work_per_nanosecond;
} csl_speed;

typedef struct {
    cs_time next_end; /* CS_NEVER while nothing runs */
    size_t count;
    double work;
    cs_time updated;
    cs_heap running;
    csl_speed *speeds; /* by `count` */
} csl_database;

/* It has room for `hold_count` running requests. The caller frees `speeds`. */
bool csl_database_init(csl_database *database, const csl_scenario *scenario);
void csl_database_start(csl_database *database, csl_running *request, double work, cs_time now);
/* Ends the request that is due at `next_end`, and returns it. */
csl_running *csl_database_finish(csl_database *database);

#endif
