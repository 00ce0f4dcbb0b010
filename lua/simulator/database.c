/* The heap of running requests, and the counter of the work that each has been given. */
#include "simulator/database.h"

#include <math.h>
#include <stdlib.h>

bool csl_database_init(csl_database *database, const csl_scenario *scenario) {
    *database = (csl_database){
        .next_end = CS_NEVER,
        .heap = calloc(scenario->hold_count + 1, sizeof(csl_running)),
        .speeds = calloc(scenario->hold_count + 1, sizeof(csl_speed)),
    };
    if (!database->heap || !database->speeds)
        return false;
    database->heap[0].ends_at = -INFINITY; /* stops a rising entry at the top */
    for (size_t n = 1; n <= scenario->hold_count; n++) {
        double nanoseconds = scenario->holds[n - 1] * 1e9;
        database->speeds[n] = (csl_speed){nanoseconds, 1 / nanoseconds};
    }
    return true;
}

void csl_database_clear(csl_database *database) {
    free(database->heap);
    free(database->speeds);
}

static void rise(csl_running *heap, size_t hole, csl_running entry) {
    for (; heap[hole / 2].ends_at > entry.ends_at; hole /= 2)
        heap[hole] = heap[hole / 2];
    heap[hole] = entry;
}

static void plan_next_end(csl_database *database) {
    double left = database->heap[1].ends_at - database->work;
    double wait = left * database->speeds[database->count].nanoseconds_per_work;
    if (database->count == 0 || wait >= (double)CS_NEVER)
        database->next_end = CS_NEVER;
    else
        database->next_end = database->updated + (wait > 0 ? (cs_time)wait : 0);
}

void csl_database_start(csl_database *database, void *owner, double work, cs_time now) {
    database->work +=
        (double)(now - database->updated) * database->speeds[database->count].work_per_nanosecond;
    database->updated = now;
    rise(database->heap, ++database->count, (csl_running){database->work + work, owner});
    plan_next_end(database);
}

void *csl_database_finish(csl_database *database) {
    csl_running *heap = database->heap;
    void *owner = heap[1].owner;
    database->work = heap[1].ends_at;
    database->updated = database->next_end;

    /* The hole sinks all the way and the last entry rises into it: no branch to mispredict on the way down.
     */
    size_t last = database->count--, hole = 1;
    while (2 * hole < last) {
        size_t child = 2 * hole + (heap[2 * hole + 1].ends_at < heap[2 * hole].ends_at);
        heap[hole] = heap[child];
        hole = child;
    }
    if (hole < last)
        rise(heap, hole, heap[last]);
    plan_next_end(database);
    return owner;
}
