/* Turns a trace's counts into single requests. Each span gets exactly its count, at uniformly random times.
 * The sequence depends on the seed alone, so every pool in a comparison meets the same requests. */
#ifndef CSL_SIMULATOR_TRAFFIC_H
#define CSL_SIMULATOR_TRAFFIC_H

#include "simulator/simulate.h"

#define CSL_QUANTILE_BITS 12
#define CSL_QUANTILES (1 << CSL_QUANTILE_BITS)

typedef struct {
    /* The coming request. */
    cs_time at;  /* CS_NEVER after the last */
    double work; /* 1 on average */
    size_t process;

    const csl_scenario *scenario;
    size_t next_span;
    uint64_t left; /* in this span */
    cs_time origin, span_end;
    uint64_t random;
    /* Drawing from tables saves a logarithm and an exponential for each request. */
    float gaps[CSL_QUANTILES], works[CSL_QUANTILES];
} csl_traffic;

void csl_traffic_start(csl_traffic *traffic, const csl_scenario *scenario, cs_time origin);
void csl_traffic_advance(csl_traffic *traffic);

#endif
