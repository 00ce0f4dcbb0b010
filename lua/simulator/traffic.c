/* Arrival times are the order statistics of a uniform sample, drawn one after another. Sizes are log-normal.
 */
#include "simulator/traffic.h"

#include <math.h>
#include <stdlib.h>

#include "base/list.h"

uint64_t csl_draw(uint64_t *state) { /* SplitMix64 */
    uint64_t z = *state += 0x9e3779b97f4a7c15U;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
    return z ^ (z >> 31);
}

size_t csl_pick_process(const csl_scenario *scenario, uint32_t bits) {
    if (!scenario->process_bounds)
        return (size_t)(((uint64_t)bits * scenario->processes) >> 32);
    size_t low = 0, high = scenario->processes - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (bits * 0x1p-32 < scenario->process_bounds[middle])
            high = middle;
        else
            low = middle + 1;
    }
    return low;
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
    uint64_t bits = csl_draw(&stream->random);
    /* The earliest of k uniform points lies 1 - exp(-E / k) of the way, for an exponential E. */
    double x = traffic->gaps[bits % CSL_QUANTILES] / (double)(int64_t)stream->left--;
    double part = x < 0.01 ? x - x * x / 2 : -expm1(-x);
    stream->at += (cs_time)(part * (double)(stream->span_end - stream->at));
    stream->size = stream->sizes[(bits >> CSL_QUANTILE_BITS) % CSL_QUANTILES];
    stream->process = csl_pick_process(traffic->scenario, (uint32_t)(bits >> 32));
    if (kind->keys)
        stream->key = (uint32_t)(((csl_draw(&stream->random) >> 32) * kind->keys) >> 32);
}

static csl_stream *stream_of(const cs_heap_node *node) {
    return CS_CONTAINER(node, csl_stream, node);
}

static bool comes_before(const cs_heap_node *a, const cs_heap_node *b) {
    return stream_of(a)->at < stream_of(b)->at;
}

static bool find_sizes(const csl_traffic *traffic, csl_stream *stream, const double *normal) {
    double variation = stream->kind->variation;
    for (const csl_stream *other = traffic->streams; other < stream; other++) {
        if (other->kind->variation == variation) {
            stream->sizes = other->sizes;
            return true;
        }
    }
    stream->sizes = calloc(CSL_QUANTILES, sizeof(float));
    if (!stream->sizes)
        return false;
    stream->owns_sizes = true;
    double sigma = sqrt(log1p(variation * variation));
    for (int i = 0; i < CSL_QUANTILES; i++)
        stream->sizes[i] = (float)exp(sigma * normal[i]);
    scale_to_mean_one(stream->sizes);
    return true;
}

bool csl_traffic_start(csl_traffic *traffic, const csl_scenario *scenario, cs_time origin) {
    traffic->scenario = scenario;
    traffic->origin = origin;
    traffic->order.before = comes_before;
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
        stream->span_end = origin;
        stream->random = scenario->seed + ((uint64_t)k << 52); /* above every seed */
        if (!find_sizes(traffic, stream, normal))
            return false;
        draw_request(traffic, stream);
        cs_heap_insert(&traffic->order, &stream->node);
    }
    traffic->next = stream_of(traffic->order.root);
    return true;
}

void csl_traffic_advance(csl_traffic *traffic) {
    csl_stream *stream = traffic->next;
    draw_request(traffic, stream);
    if (!stream->node.child) /* it is the only one */
        return;
    cs_heap_remove(&traffic->order, &stream->node);
    cs_heap_insert(&traffic->order, &stream->node);
    traffic->next = stream_of(traffic->order.root);
}

void csl_traffic_free(csl_traffic *traffic) {
    for (size_t k = 0; traffic->streams && k < traffic->scenario->kind_count; k++) {
        if (traffic->streams[k].owns_sizes)
            free(traffic->streams[k].sizes);
    }
    free(traffic->streams);
}
