/* Recording into a cistern_histogram. Its owner supplies the lock. */
#ifndef CS_METRICS_HISTOGRAM_H
#define CS_METRICS_HISTOGRAM_H

#include "base/time.h"
#include "cistern.h"

void cs_histogram_add(cistern_histogram *histogram, cs_time duration);

#endif
