/* What a member remembers of its callers. It has no clock. */
#ifndef CS_BUDGET_DEMAND_H
#define CS_BUDGET_DEMAND_H

#include "budget/share.h"

enum {
    CS_DEMAND_PEAKS = 6
};

/* It starts as zeroes. */
typedef struct {
    int64_t peaks[CS_DEMAND_PEAKS], index;
    uint64_t arrivals;
    cs_time flow_start, flow_end; /* of the latest run of callers with no gap */
} cs_demand_memory;

/* Takes the peak since the last call, and the count of all callers so far. Returns the peak over
 * CS_BUDGET_MEMORY. */
int64_t cs_demand_note(cs_demand_memory *memory, int64_t peak, uint64_t arrivals, cs_time now);
/* Whether a steady flow of callers has just stopped dead, as in an old worker after a reload. */
bool cs_demand_has_stopped(const cs_demand_memory *memory, cs_time now);
void cs_demand_forget(cs_demand_memory *memory);

#endif
