#include "simulator/incidents.h"

#include <math.h>
#include <stdlib.h>

#define LARGEST_LOG 20.0 /* slowdowns that overlap multiply, and their product must stay finite */

static int by_time(const void *a, const void *b) {
    const csl_change *first = a, *second = b;
    if (first->at != second->at)
        return first->at < second->at ? -1 : 1;
    return (first->incident > second->incident) - (first->incident < second->incident);
}

static void plan_next_change(csl_incidents *incidents) {
    incidents->next_change = incidents->taken < incidents->count
                                 ? incidents->origin + incidents->changes[incidents->taken].at
                                 : CS_NEVER;
}

bool csl_incidents_init(csl_incidents *incidents, const csl_scenario *scenario, cs_time origin) {
    *incidents = (csl_incidents){.origin = origin};
    incidents->kinds = calloc(scenario->name_count, sizeof(csl_condition));
    incidents->changes = calloc(2 * scenario->incident_count + 1, sizeof(csl_change));
    if (!incidents->kinds || !incidents->changes)
        return false;
    for (size_t i = 0; i < scenario->incident_count; i++) {
        const csl_incident *incident = &scenario->incidents[i];
        incidents->changes[incidents->count++] = (csl_change){incident->from, incident};
        if (!incident->is_lock)
            incidents->changes[incidents->count++] = (csl_change){incident->to, incident};
    }
    qsort(incidents->changes, incidents->count, sizeof(csl_change), by_time);
    plan_next_change(incidents);
    return true;
}

void csl_incidents_free(csl_incidents *incidents) {
    free(incidents->kinds);
    free(incidents->changes);
}

static const csl_incident *last_to_end(const csl_incident *a, const csl_incident *b) {
    return !a || (b && b->to > a->to) ? b : a;
}

static void apply(csl_condition *condition, const csl_change *change) {
    const csl_incident *incident = change->incident;
    if (incident->is_lock) {
        condition->lock = last_to_end(condition->lock, incident);
    } else if (change->at == incident->from) {
        condition->slowdowns++;
        condition->log_factor += log(incident->factor);
    } else {
        condition->log_factor = --condition->slowdowns ? condition->log_factor - log(incident->factor) : 0;
    }
}

void csl_incidents_advance(csl_incidents *incidents) {
    for (cs_time now = incidents->next_change; incidents->next_change == now; plan_next_change(incidents)) {
        const csl_change *change = &incidents->changes[incidents->taken++];
        if (change->incident->kind_count == 0)
            apply(&incidents->all, change);
        for (size_t i = 0; i < change->incident->kind_count; i++)
            apply(&incidents->kinds[change->incident->kinds[i]], change);
    }
}

const csl_incident *csl_incidents_lock(const csl_incidents *incidents, const csl_kind *kind, cs_time now) {
    const csl_incident *lock = last_to_end(incidents->all.lock, incidents->kinds[kind->number].lock);
    return lock && now < incidents->origin + lock->to ? lock : NULL;
}

double csl_incidents_factor(const csl_incidents *incidents, const csl_kind *kind) {
    double sum = incidents->all.log_factor + incidents->kinds[kind->number].log_factor;
    return sum == 0 ? 1 : exp(fmin(fmax(sum, -LARGEST_LOG), LARGEST_LOG));
}
