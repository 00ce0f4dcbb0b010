/* What the worker pool's tests share: gates that hold a task, and waits for a condition. */
#ifndef SPEC_WORKERS_KIT_H
#define SPEC_WORKERS_KIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

#include "cistern.h"

#define PATIENCE 30.0

#define EVENTUALLY(condition)                                                                                \
    for (double give_up = cistern_now() + PATIENCE; !(condition); usleep(200)) {                             \
        if (cistern_now() > give_up)                                                                         \
            fail_msg("never became true: %s", #condition);                                                   \
    }

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define TASK(function, ...) (&CISTERN_INIT(cistern_task, .run = (function), __VA_ARGS__))

typedef struct {
    atomic_int entered;
    atomic_bool open;
} gate;

static inline cistern_error *wait_at_gate(void *argument) {
    gate *self = argument;
    self->entered++;
    while (!self->open) {
        if (cistern_task_stopping())
            return cistern_error_new(CISTERN_CANCELLED, "stopped at the gate");
        usleep(200);
    }
    return NULL;
}

static inline cistern_error *count_run(void *counter) {
    ++*(atomic_int *)counter;
    return NULL;
}

static inline void count_call(void *counter) {
    ++*(atomic_int *)counter;
}

static inline cistern_workers_settings sized(int min, int max, int queue) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_DEFAULT, &settings);
    settings.min = min;
    settings.max = max;
    settings.queue = queue;
    return settings;
}

static inline cistern_workers *open_workers(cistern_workers_settings settings) {
    cistern_workers *workers = cistern_workers_new("test", &settings, NULL, NULL);
    assert_non_null(workers);
    return workers;
}

static inline cistern_workers_stats stats_of(cistern_workers *workers) {
    cistern_workers_stats stats = {.size = sizeof stats};
    cistern_workers_read_stats(workers, &stats);
    return stats;
}

/* Also checks that nothing is left running or waiting. */
static inline void close_workers(cistern_workers *workers) {
    cistern_workers_shutdown(workers, 0);
    assert_true(cistern_workers_wait(workers, PATIENCE, NULL));
    cistern_workers_stats stats = stats_of(workers);
    assert_int_equal(stats.threads + stats.active + stats.queued + stats.scheduled, 0);
    cistern_workers_unref(workers);
}

static inline cistern_future *must_submit(cistern_workers *workers, const cistern_task *task) {
    cistern_future *future = cistern_workers_submit(workers, task, NULL);
    assert_non_null(future);
    return future;
}

static inline cistern_code take_code(cistern_error *error) {
    cistern_code code = cistern_error_code(error);
    cistern_error_free(error);
    return code;
}

/* Waits for the future, and drops it. */
static inline cistern_code ending_of(cistern_future *future) {
    cistern_error *error = NULL;
    cistern_future_wait(future, PATIENCE, &error);
    cistern_future_unref(future);
    return take_code(error);
}

static inline cistern_code try_execute(cistern_workers *workers, const cistern_task *task) {
    cistern_error *error = NULL;
    cistern_workers_execute(workers, task, &error);
    return take_code(error);
}

static inline void occupy(cistern_workers *workers, gate *at, int threads) {
    int expected = at->entered + threads;
    for (int i = 0; i < threads; i++)
        assert_int_equal(try_execute(workers, TASK(wait_at_gate, .argument = at)), CISTERN_OK);
    EVENTUALLY(at->entered == expected);
}

#endif
