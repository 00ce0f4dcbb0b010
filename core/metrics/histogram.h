/* Recording into a cistern_histogram. Its owner supplies the lock. */
#ifndef CS_METRICS_HISTOGRAM_H
#define CS_METRICS_HISTOGRAM_H

#include "base/time.h"
#include "cistern.h"

/* Durations of which only the total is known. They go in the bucket of their mean. */
void cs_histogram_add_many(cistern_histogram *histogram, uint64_t count, cs_time total);

static inline void cs_histogram_add(cistern_histogram *histogram, cs_time duration) {
    cs_histogram_add_many(histogram, 1, duration);
}

#endif
