/* Several threads submit, cancel, resize and shut down one pool at random, and then every task is accounted
 * for. The seed fixes what each thread does; SEED=n runs that seed alone. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "workers_kit.h"

enum {
    SEEDS = 25,
    DRIVERS = 3,
    STEPS = 600
};

typedef struct {
    cistern_future *future; /* NULL if it was refused or never submitted */
    bool repeats, fails, dawdles, executed;
    atomic_bool inside, overlapped;
    atomic_int runs, endings, releases, cancels, returned;
} record;

typedef struct {
    cistern_workers *workers;
    unsigned random;
    int closes_at;
    int refused;
    record records[STEPS];
} driver;

static int below(driver *self, int bound) {
    return rand_r(&self->random) % bound;
}

static cistern_error *run(void *argument) {
    record *self = argument;
    if (atomic_exchange(&self->inside, true))
        self->overlapped = true;
    self->runs++;
    if (self->dawdles)
        usleep(50);
    self->inside = false;
    return self->fails ? cistern_error_new(CISTERN_TASK_FAILED, "as planned") : NULL;
}

static void note_ending(void *argument) {
    ((record *)argument)->endings++;
}

static void note_release(void *argument) {
    ((record *)argument)->releases++;
}

static void note_returned(__attribute__((unused)) void *context, cistern_future *future) {
    ((record *)cistern_future_argument(future))->returned++;
}

static cistern_workers_settings any_settings(driver *self) {
    int max = 1 + below(self, 5);
    cistern_workers_settings settings = sized(below(self, max + 1), max, below(self, 4) * below(self, 12));
    settings.keep_alive = below(self, 3) * 0.0002;
    settings.submit_timeout = below(self, 3) * 0.0002;
    settings.order = below(self, 2) ? CISTERN_FIFO : below(self, 3);
    settings.on_full = below(self, 4);
    return settings;
}

static void submit(driver *self, record *one) {
    cistern_task task = *TASK(run, .argument = one, .release = note_release, .priority = below(self, 5));
    int kind = below(self, 40);
    task.after = kind < 4 ? below(self, 10) * 0.0002 : 0;
    task.every = kind == 4 ? 0.0005 : 0;
    task.delay = kind == 5 ? 0.0005 : 0;
    one->repeats = task.every + task.delay > 0;
    one->fails = below(self, 10) == 0;
    one->dawdles = below(self, 6) == 0;
    if (kind >= 30) {
        one->executed = cistern_workers_execute(self->workers, &task, NULL);
        self->refused += !one->executed;
        return;
    }
    one->future = cistern_workers_submit(self->workers, &task, NULL);
    if (one->future)
        cistern_future_watch(one->future, note_ending, one, NULL);
    else
        self->refused++;
}

static void *drive(void *argument) {
    driver *self = argument;
    for (int step = 0; step < STEPS; step++) {
        record *recent = &self->records[step - below(self, step < 8 ? step + 1 : 8)];
        int choice = below(self, 100);
        if (step == self->closes_at && choice < 50) {
            cistern_workers_shutdown(self->workers, 0.001);
        } else if (step == self->closes_at) {
            cistern_workers_shutdown_now(self->workers, note_returned, NULL);
        } else if (choice < 65) {
            submit(self, &self->records[step]);
        } else if (choice < 85) {
            recent->cancels += recent->future && cistern_future_cancel(recent->future);
        } else if (choice < 88) {
            cistern_workers_settings settings = any_settings(self);
            cistern_workers_configure(self->workers, &settings, NULL);
        } else if (choice < 90) {
            cistern_workers_decide(self->workers, below(self, 5) - 2, below(self, 8) - 2, NULL, NULL);
        } else if (choice < 95 && recent->future) {
            cistern_future_wait(recent->future, 0.0002, NULL);
        } else {
            sched_yield();
        }
    }
    return NULL;
}

static void check_record(record *one, cistern_workers_stats *expected) {
    *(one->fails ? &expected->failed : &expected->completed) += one->runs;
    expected->submitted += one->executed || one->future;
    if (one->executed) {
        assert_int_equal(one->releases, 1);
        assert_true(one->runs + one->returned <= 1);
        expected->cancelled += one->runs == 0;
        return;
    }
    if (!one->future) {
        assert_int_equal(one->runs + one->endings + one->releases, 0);
        return;
    }
    assert_int_equal(one->endings, 1);
    assert_int_equal(one->releases, 0);
    cistern_code code = ending_of(one->future);
    assert_int_equal(one->releases, 1);
    assert_false(one->overlapped);
    assert_true(one->cancels + one->returned <= (code == CISTERN_CANCELLED));
    if (one->returned)
        assert_int_equal(one->runs, 0);
    if (code != CISTERN_CANCELLED) {
        assert_int_equal(code, one->fails ? CISTERN_TASK_FAILED : CISTERN_OK);
        assert_int_equal(one->runs, 1);
        assert_true(one->fails || !one->repeats);
    } else if (!one->repeats) {
        assert_int_equal(one->runs, 0);
    }
    expected->cancelled += code == CISTERN_CANCELLED;
}

static void run_seed(unsigned seed) {
    driver *drivers = calloc(DRIVERS, sizeof *drivers);
    pthread_t threads[DRIVERS];
    drivers->random = seed;
    cistern_workers *workers = open_workers(any_settings(drivers));
    for (unsigned i = 0; i < DRIVERS; i++) {
        drivers[i].workers = workers;
        drivers[i].random = seed * DRIVERS + i;
        drivers[i].closes_at = STEPS - 1 - below(&drivers[i], STEPS / 4);
        assert_int_equal(pthread_create(&threads[i], NULL, drive, &drivers[i]), 0);
    }
    for (int i = 0; i < DRIVERS; i++)
        pthread_join(threads[i], NULL);
    assert_true(cistern_workers_wait(workers, PATIENCE, NULL));

    cistern_workers_stats expected = {0}, stats = stats_of(workers);
    for (int i = 0; i < DRIVERS; i++) {
        expected.rejected += drivers[i].refused;
        for (int step = 0; step < STEPS; step++)
            check_record(&drivers[i].records[step], &expected);
    }
    assert_true(expected.completed > 0);
    assert_int_equal(stats.submitted, expected.submitted);
    assert_int_equal(stats.completed, expected.completed);
    assert_int_equal(stats.failed, expected.failed);
    assert_int_equal(stats.cancelled, expected.cancelled);
    assert_int_equal(stats.rejected, expected.rejected);
    close_workers(workers);
    free(drivers);
}

static unsigned seed_under_way;

TEST(ends_every_future_exactly_once) {
    const char *chosen = getenv("SEED");
    unsigned first = chosen ? (unsigned)strtoul(chosen, NULL, 10) : 1;
    for (seed_under_way = first; seed_under_way < first + (chosen ? 1 : SEEDS); seed_under_way++)
        run_seed(seed_under_way);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(ends_every_future_exactly_once)};
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    if (failures)
        print_error("It failed with SEED=%u\n", seed_under_way);
    return failures;
}
