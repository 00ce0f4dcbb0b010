/* The modelled server's capacity. Running requests share it equally: while n run, each does one unit of work
 * in holds[n - 1] seconds. So one counter of work done serves them all, and a heap orders their ends. */
#ifndef CSL_SIMULATOR_CAPACITY_H
#define CSL_SIMULATOR_CAPACITY_H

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
} csl_capacity;

/* It has room for `hold_count` running requests. The caller frees `speeds`. */
bool csl_capacity_init(csl_capacity *capacity, const csl_scenario *scenario);
void csl_capacity_start(csl_capacity *capacity, csl_running *request, double work, cs_time now);
/* Ends the request that is due at `next_end`, and returns it. */
csl_running *csl_capacity_finish(csl_capacity *capacity);
/* Multiplies the work that a request has left. */
void csl_capacity_stretch(csl_capacity *capacity, csl_running *request, double factor, cs_time now);
void csl_capacity_cancel(csl_capacity *capacity, csl_running *request, cs_time now);

#endif
