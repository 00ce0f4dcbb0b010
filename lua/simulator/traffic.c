/* Arrival times are the order statistics of a uniform sample, drawn one after another. Sizes are log-normal.
 */
#include "simulator/traffic.h"

#include <math.h>
#include <stdlib.h>

static uint64_t draw(csl_stream *stream) { /* SplitMix64 */
    uint64_t z = stream->random += 0x9e3779b97f4a7c15U;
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

static void draw_request(const csl_traffic *traffic, csl_stream *stream) {
    const csl_kind *kind = stream->kind;
    while (stream->left == 0) {
        if (stream->next_span == kind->span_count) {
            stream->at = CS_NEVER;
            return;
        }
        const csl_span *span = &kind->spans[stream->next_span++];
        stream->at = stream->span_end;
        stream->span_end = traffic->origin + span->end;
        stream->left = span->requests;
    }
    uint64_t bits = draw(stream);
    /* The earliest of k uniform points lies 1 - exp(-E / k) of the way, for an exponential E. */
    double x = traffic->gaps[bits % CSL_QUANTILES] / (double)(int64_t)stream->left--;
    double part = x < 0.01 ? x - x * x / 2 : -expm1(-x);
    stream->at += (cs_time)(part * (double)(stream->span_end - stream->at));
    stream->size = stream->sizes[(bits >> CSL_QUANTILE_BITS) % CSL_QUANTILES];
    stream->process = (size_t)(((bits >> 32) * traffic->scenario->processes) >> 32);
    if (kind->keys)
        stream->key = (uint32_t)(((draw(stream) >> 32) * kind->keys) >> 32);
}

static void find_next(csl_traffic *traffic) {
    traffic->next = traffic->streams;
    for (size_t i = 1; i < traffic->scenario->kind_count; i++) {
        if (traffic->streams[i].at < traffic->next->at)
            traffic->next = &traffic->streams[i];
    }
}

bool csl_traffic_start(csl_traffic *traffic, const csl_scenario *scenario, cs_time origin) {
    traffic->scenario = scenario;
    traffic->origin = origin;
    traffic->streams = calloc(scenario->kind_count, sizeof(csl_stream));
    if (!traffic->streams)
        return false;
    double normal[CSL_QUANTILES];
    for (int i = 0; i < CSL_QUANTILES; i++) {
        double probability = (i + 0.5) / CSL_QUANTILES;
        traffic->gaps[i] = (float)-log(probability);
        normal[i] = normal_quantile(probability);
    }
    scale_to_mean_one(traffic->gaps);

    for (size_t k = 0; k < scenario->kind_count; k++) {
        csl_stream *stream = &traffic->streams[k];
        stream->kind = &scenario->kinds[k];
        stream->index = k;
        stream->span_end = origin;
        stream->random = scenario->seed + ((uint64_t)k << 52); /* above every seed */
        double sigma = sqrt(log1p(stream->kind->variation * stream->kind->variation));
        for (int i = 0; i < CSL_QUANTILES; i++)
            stream->sizes[i] = (float)exp(sigma * normal[i]);
        scale_to_mean_one(stream->sizes);
        draw_request(traffic, stream);
    }
    find_next(traffic);
    return true;
}

void csl_traffic_advance(csl_traffic *traffic) {
    draw_request(traffic, traffic->next);
    find_next(traffic);
}
