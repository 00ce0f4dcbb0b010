/* Arrival times are the order statistics of a uniform sample, drawn one after another. Work is log-normal. */
#include "simulator/traffic.h"

#include <math.h>

static uint64_t draw(csl_traffic *traffic) { /* SplitMix64 */
    uint64_t z = traffic->random += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

static double normal_quantile(double probability) {
    double low = -8, high = 8;
    while (high - low > 1e-6) {
        double middle = (low + high) / 2;
        if (erfc(-middle * M_SQRT1_2) / 2 < probability)
            low = middle;
        else
            high = middle;
    }
    return low;
}

static void scale_to_mean_one(float *table) {
    double sum = 0;
    for (int i = 0; i < CSL_QUANTILES; i++)
        sum += table[i];
    for (int i = 0; i < CSL_QUANTILES; i++)
        table[i] = (float)(table[i] * (CSL_QUANTILES / sum));
}

void csl_traffic_start(csl_traffic *traffic, const csl_scenario *scenario, cs_time origin) {
    *traffic =
        (csl_traffic){.scenario = scenario, .origin = origin, .span_end = origin, .random = scenario->seed};
    double sigma = sqrt(log1p(scenario->variation * scenario->variation));
    for (int i = 0; i < CSL_QUANTILES; i++) {
        double probability = (i + 0.5) / CSL_QUANTILES;
        traffic->gaps[i] = (float)-log(probability);
        traffic->works[i] = (float)exp(sigma * normal_quantile(probability));
    }
    scale_to_mean_one(traffic->gaps);
    scale_to_mean_one(traffic->works);
    csl_traffic_advance(traffic);
}

void csl_traffic_advance(csl_traffic *traffic) {
    const csl_scenario *scenario = traffic->scenario;
    while (traffic->left == 0) {
        if (traffic->next_span == scenario->span_count) {
            traffic->at = CS_NEVER;
            return;
        }
        const csl_span *span = &scenario->spans[traffic->next_span++];
        traffic->at = traffic->span_end;
        traffic->span_end = traffic->origin + span->end;
        traffic->left = span->requests;
    }
    uint64_t bits = draw(traffic);
    /* The earliest of k uniform points lies 1 - exp(-E / k) of the way, for an exponential E. */
    double x = traffic->gaps[bits % CSL_QUANTILES] / (double)(int64_t)traffic->left--;
    double part = x < 0.01 ? x - x * x / 2 : -expm1(-x);
    traffic->at += (cs_time)(part * (double)(traffic->span_end - traffic->at));
    traffic->work = traffic->works[(bits >> CSL_QUANTILE_BITS) % CSL_QUANTILES];
    traffic->process = (size_t)(((bits >> 32) * scenario->processes) >> 32);
}
