#include "budget/demand.h"

#include <string.h>

#define PEAK_TIME (CS_BUDGET_MEMORY / CS_DEMAND_PEAKS)
#define GAP (150 * CS_MILLISECOND)
#define STEADY (500 * CS_MILLISECOND)

int64_t cs_demand_note(cs_demand_memory *memory, int64_t peak, uint64_t arrivals, cs_time now) {
    if (arrivals != memory->arrivals) {
        memory->flow_start = now - memory->flow_end >= GAP ? now : memory->flow_start;
        memory->flow_end = now;
        memory->arrivals = arrivals;
    }
    int64_t index = now / PEAK_TIME;
    for (int i = 0; i < CS_DEMAND_PEAKS && memory->index + i < index; i++)
        memory->peaks[(index - i) % CS_DEMAND_PEAKS] = 0;
    memory->index = index;
    if (peak > memory->peaks[index % CS_DEMAND_PEAKS])
        memory->peaks[index % CS_DEMAND_PEAKS] = peak;
    for (int i = 0; i < CS_DEMAND_PEAKS; i++)
        peak = memory->peaks[i] > peak ? memory->peaks[i] : peak;
    return peak;
}

bool cs_demand_has_stopped(const cs_demand_memory *memory, cs_time now) {
    cs_time gap = now - memory->flow_end;
    return memory->flow_end - memory->flow_start >= STEADY && gap >= GAP && gap < CS_BUDGET_MEMORY;
}

void cs_demand_forget(cs_demand_memory *memory) {
    memset(memory->peaks, 0, sizeof memory->peaks);
}
