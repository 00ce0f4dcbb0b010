#include "simulator/capacity.h"

#include <stdlib.h>

#include "base/list.h"

static csl_running *request_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, csl_running, node);
}

static bool ends_before(const cs_heap_node *a, const cs_heap_node *b) {
    return request_of(a)->ends_at < request_of(b)->ends_at;
}

bool csl_capacity_init(csl_capacity *capacity, const csl_scenario *scenario) {
    *capacity = (csl_capacity){.next_end = CS_NEVER, .running.before = ends_before};
    capacity->speeds = calloc(scenario->hold_count + 1, sizeof(csl_speed));
    for (size_t n = 1; capacity->speeds && n <= scenario->hold_count; n++) {
        double nanoseconds = scenario->holds[n - 1] * 1e9;
        capacity->speeds[n] = (csl_speed){nanoseconds, 1 / nanoseconds};
    }
    return capacity->speeds != NULL;
}

static void plan_next_end(csl_capacity *capacity) {
    capacity->next_end = CS_NEVER;
    if (capacity->count == 0)
        return;
    double left = request_of(capacity->running.root)->ends_at - capacity->work;
    double wait = left * capacity->speeds[capacity->count].nanoseconds_per_work;
    if (wait < (double)CS_NEVER)
        capacity->next_end = capacity->updated + (wait > 0 ? (cs_time)wait : 0);
}

static void advance(csl_capacity *capacity, cs_time now) {
    capacity->work +=
        (double)(now - capacity->updated) * capacity->speeds[capacity->count].work_per_nanosecond;
    capacity->updated = now;
}

void csl_capacity_start(csl_capacity *capacity, csl_running *request, double work, cs_time now) {
    advance(capacity, now);
    capacity->count++;
    *request = (csl_running){.ends_at = capacity->work + work};
    cs_heap_insert(&capacity->running, &request->node);
    plan_next_end(capacity);
}

csl_running *csl_capacity_finish(csl_capacity *capacity) {
    csl_running *request = request_of(capacity->running.root);
    cs_heap_remove(&capacity->running, &request->node);
    capacity->count--;
    capacity->work = request->ends_at;
    capacity->updated = capacity->next_end;
    plan_next_end(capacity);
    return request;
}

void csl_capacity_cancel(csl_capacity *capacity, csl_running *request, cs_time now) {
    advance(capacity, now);
    cs_heap_remove(&capacity->running, &request->node);
    capacity->count--;
    plan_next_end(capacity);
}

void csl_capacity_stretch(csl_capacity *capacity, csl_running *request, double factor, cs_time now) {
    csl_capacity_cancel(capacity, request, now);
    csl_capacity_start(capacity, request, (request->ends_at - capacity->work) * factor, now);
}
