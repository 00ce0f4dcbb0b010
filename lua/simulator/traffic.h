/* Turns a trace's counts into single requests. Each span gets exactly its count, at uniformly random times.
 * A kind's sequence depends only on the seed and its place in the list, so every pool in a comparison meets
 * the same requests. */
#ifndef CSL_SIMULATOR_TRAFFIC_H
#define CSL_SIMULATOR_TRAFFIC_H

#include "base/heap.h"
#include "simulator/simulate.h"

#define CSL_QUANTILE_BITS 12
#define CSL_QUANTILES (1 << CSL_QUANTILE_BITS)

/* The requests of one kind. */
typedef struct {
    /* The coming one. */
    cs_time at;  /* CS_NEVER after the last */
    double size; /* 1 on average */
    size_t process;
    uint32_t key; /* from 0 */

    cs_heap_node node;
    const csl_kind *kind;
    size_t next_span;
    uint64_t left; /* in this span */
    cs_time span_end;
    uint64_t random;
    float *sizes; /* CSL_QUANTILES of them, shared by the kinds of one variation */
    bool owns_sizes;
} csl_stream;

typedef struct {
    csl_stream *next; /* that of the earliest request */
    csl_stream *streams;
    cs_heap order;
    const csl_scenario *scenario;
    cs_time origin;
    /* Drawing from this and `sizes` saves a logarithm and an exponential for each request. */
    float gaps[CSL_QUANTILES];
} csl_traffic;

/* Call csl_traffic_free after a failure too. */
bool csl_traffic_start(csl_traffic *traffic, const csl_scenario *scenario, cs_time origin);
/* Moves past the request at `next`. */
void csl_traffic_advance(csl_traffic *traffic);
void csl_traffic_free(csl_traffic *traffic);
/* The next random number of the sequence at `state`. */
uint64_t csl_draw(uint64_t *state);
/* The process that a request with these random bits goes to. */
size_t csl_pick_process(const csl_scenario *scenario, uint32_t bits);

#endif
