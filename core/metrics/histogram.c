/* Each doubling of 1,024 ns is cut into four equal buckets, so an index costs one bit scan. */
#include "metrics/histogram.h"

#include <math.h>

enum {
    FIRST_BIT = 10,
    STEPS = 4
};

static int bucket_of(cs_time duration) {
    int bucket = 0;
    if (duration > (1 << FIRST_BIT)) {
        uint64_t below = (uint64_t)duration - 1; /* bounds are inclusive */
        int bit = 63 - __builtin_clzll(below);
        bucket = 1 + (bit - FIRST_BIT) * STEPS + (int)((below >> (bit - 2)) & (STEPS - 1));
    }
    return bucket < CISTERN_BUCKETS ? bucket : CISTERN_BUCKETS - 1;
}

void cs_histogram_add(cistern_histogram *histogram, cs_time duration) {
    histogram->buckets[bucket_of(duration)]++;
    histogram->count++;
    if (duration > 0)
        histogram->sum += (double)duration * 1e-9;
}

double cistern_histogram_bound(int bucket) {
    if (bucket >= CISTERN_BUCKETS - 1)
        return INFINITY;
    return ldexp(STEPS + bucket % STEPS, FIRST_BIT - 2 + bucket / STEPS) / 1e9;
}

double cistern_histogram_quantile(const cistern_histogram *histogram, double quantile) {
    double rank = quantile * (double)histogram->count;
    for (int i = 0; i < CISTERN_BUCKETS; i++) {
        double count = (double)histogram->buckets[i];
        if (count > 0 && rank <= count) {
            if (i == 0)
                return 0;
            double low = cistern_histogram_bound(i - 1), high = cistern_histogram_bound(i);
            return isinf(high) ? low : low + (high - low) * rank / count;
        }
        rank -= count;
    }
    return 0;
}

double cistern_histogram_quantile_between(const cistern_histogram *before, const cistern_histogram *after,
                                          double quantile) {
    cistern_histogram added = {.count = after->count - before->count};
    for (int i = 0; i < CISTERN_BUCKETS; i++)
        added.buckets[i] = after->buckets[i] - before->buckets[i];
    return cistern_histogram_quantile(&added, quantile);
}
