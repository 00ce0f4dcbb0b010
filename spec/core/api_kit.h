/* Pools on the test server, for tests of the public API. */
#ifndef API_KIT_H
#define API_KIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "cistern.h"

/* Takes names and values, ended by NULL. */
static inline cistern_options *options_of(const char *const *pairs) {
    cistern_options *options = cistern_options_new();
    for (; *pairs; pairs += 2)
        assert_true(cistern_options_set(options, pairs[0], pairs[1], NULL));
    return options;
}

#define OPTIONS(...) options_of((const char *const[]){__VA_ARGS__, NULL})

static inline cistern_pool *open_pool(cistern_options *options) {
    assert_true(cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL));
    cistern_pool *pool = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    assert_non_null(pool);
    return pool;
}

static inline cistern_stats stats_of(cistern_pool *pool) {
    cistern_stats stats = {.size = sizeof stats};
    cistern_pool_stats(pool, &stats);
    return stats;
}

static inline void close_pool(cistern_pool *pool) {
    assert_true(cistern_pool_close(pool, 60, NULL));
    cistern_stats stats = stats_of(pool);
    assert_int_equal(stats.total + stats.waiting, 0);
    assert_int_equal(stats.opened, stats.closed);
    cistern_pool_unref(pool);
}

#endif
