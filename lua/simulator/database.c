#include "simulator/database.h"

#include <stdlib.h>

#include "base/list.h"

static csl_running *request_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, csl_running, node);
}

static bool ends_before(const cs_heap_node *a, const cs_heap_node *b) {
    return request_of(a)->ends_at < request_of(b)->ends_at;
}

bool csl_database_init(csl_database *database, const csl_scenario *scenario) {
    *database = (csl_database){.next_end = CS_NEVER, .running.before = ends_before};
    database->speeds = calloc(scenario->hold_count + 1, sizeof(csl_speed));
    for (size_t n = 1; database->speeds && n <= scenario->hold_count; n++) {
        double nanoseconds = scenario->holds[n - 1] * 1e9;
        database->speeds[n] = (csl_speed){nanoseconds, 1 / nanoseconds};
    }
    return database->speeds != NULL;
}

static void plan_next_end(csl_database *database) {
    database->next_end = CS_NEVER;
    if (database->count == 0)
        return;
    double left = request_of(database->running.root)->ends_at - database->work;
    double wait = left * database->speeds[database->count].nanoseconds_per_work;
    if (wait < (double)CS_NEVER)
        database->next_end = database->updated + (wait > 0 ? (cs_time)wait : 0);
}

void csl_database_start(csl_database *database, csl_running *request, double work, cs_time now) {
    database->work +=
        (double)(now - database->updated) * database->speeds[database->count++].work_per_nanosecond;
    database->updated = now;
    *request = (csl_running){.ends_at = database->work + work};
    cs_heap_insert(&database->running, &request->node);
    plan_next_end(database);
}

csl_running *csl_database_finish(csl_database *database) {
    csl_running *request = request_of(database->running.root);
    cs_heap_remove(&database->running, &request->node);
    database->count--;
    database->work = request->ends_at;
    database->updated = database->next_end;
    plan_next_end(database);
    return request;
}
