/* Which of a scenario's locks and slowdowns are in force. Their starts and ends are taken once, in order, so
 * a request's cost does not depend on how many there are. */
#ifndef CSL_SIMULATOR_INCIDENTS_H
#define CSL_SIMULATOR_INCIDENTS_H

#include "simulator/simulate.h"

/* Of one kind, or of the whole database. */
typedef struct {
    const csl_incident *lock; /* of those that have started, the last to end; or NULL */
    size_t slowdowns;         /* that are in force, */
    double log_factor;        /* and the logarithm of their product */
} csl_condition;

typedef struct {
    cs_time at;
    const csl_incident *incident;
} csl_change;

typedef struct {
    cs_time next_change; /* CS_NEVER after the last */
    cs_time origin;
    csl_condition all, *kinds;
    csl_change *changes;
    size_t count, taken;
} csl_incidents;

/* Call csl_incidents_free after a failure too. */
bool csl_incidents_init(csl_incidents *incidents, const csl_scenario *scenario, cs_time origin);
void csl_incidents_free(csl_incidents *incidents);
/* Takes every change that is due at `next_change`. */
void csl_incidents_advance(csl_incidents *incidents);
/* The lock that holds the kind up for longest, or NULL. */
const csl_incident *csl_incidents_lock(const csl_incidents *incidents, const csl_kind *kind, cs_time now);
/* How many times as long its requests take. */
double csl_incidents_factor(const csl_incidents *incidents, const csl_kind *kind);

#endif
