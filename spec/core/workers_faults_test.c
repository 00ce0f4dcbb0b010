/* The worker pool without threads or memory, in a server's master, and after a fork. */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "workers/item.h"
#include "workers_kit.h"

/* How many more calls succeed; negative for all. */
static atomic_int threads_left = -1;
static _Thread_local int allocations_left = -1;

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
void *__real_malloc(size_t);
void *__real_calloc(size_t, size_t);

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    if (threads_left == 0)
        return EAGAIN;
    threads_left -= threads_left > 0;
    return __real_pthread_create(thread, attributes, run, argument);
}

static bool may_allocate(void) {
    return allocations_left < 0 || (allocations_left > 0 && allocations_left--);
}

void *__wrap_malloc(size_t size) {
    return may_allocate() ? __real_malloc(size) : NULL;
}

void *__wrap_calloc(size_t count, size_t size) {
    return may_allocate() ? __real_calloc(count, size) : NULL;
}

static atomic_int runs;

#define COUNTING(...) TASK(count_run, .argument = &runs, __VA_ARGS__)

static int mend(__attribute__((unused)) void **state) {
    threads_left = allocations_left = -1;
    runs = 0;
    return 0;
}

TEST(reports_a_thread_that_cannot_start) {
    cistern_workers_settings settings = sized(3, 3, 10);
    cistern_error *error = NULL;
    threads_left = 2;
    assert_null(cistern_workers_new("short", &settings, NULL, &error));
    assert_int_equal(take_code(error), CISTERN_NO_RESOURCES);

    cistern_workers *workers = open_workers(sized(0, 2, 10));
    assert_int_equal(try_execute(workers, COUNTING()), CISTERN_NO_RESOURCES);
    assert_int_equal(try_execute(workers, COUNTING(.after = 1)), CISTERN_NO_RESOURCES);
    assert_false(cistern_workers_configure(workers, &settings, NULL));
    assert_int_equal(stats_of(workers).max, 2);
    threads_left = 1;
    assert_int_equal(ending_of(must_submit(workers, COUNTING(.every = 1))), CISTERN_NO_RESOURCES);
    assert_int_equal(stats_of(workers).thread_errors, 4);
    close_workers(workers);
    assert_int_equal(runs, 0);
}

TEST(makes_do_with_the_threads_that_it_has) {
    cistern_workers *workers = open_workers(sized(0, 4, 10));
    gate held = {0};
    threads_left = 1;
    occupy(workers, &held, 1);
    for (int i = 0; i < 5; i++)
        assert_int_equal(try_execute(workers, COUNTING()), CISTERN_OK);
    held.open = true;
    close_workers(workers);
    assert_int_equal(runs, 5);
}

static void count_item(__attribute__((unused)) cs_work_item *item) {
    runs++;
}

TEST(takes_an_item_without_memory) {
    cistern_workers *workers = open_workers(sized(1, 4, 0));
    cs_work_item items[8];
    allocations_left = 0;
    for (size_t i = 0; i < CS_COUNT(items); i++)
        assert_true(cs_workers_post(workers, &items[i], count_item, NULL));
    allocations_left = -1;
    cistern_workers_shutdown_now(workers, NULL, NULL);
    assert_true(cistern_workers_wait(workers, PATIENCE, NULL));
    assert_int_equal(runs, CS_COUNT(items));
    assert_false(cs_workers_post(workers, items, count_item, NULL));
    close_workers(workers);
}

/* True if no step ran out of memory. */
static bool use_a_pool_with(int allocations) {
    static atomic_int told;
    cistern_workers_settings settings = sized(0, 1, 0);
    settings.on_full = CISTERN_WAIT;
    settings.submit_timeout = 0;
    gate held = {0};
    size_t index;
    allocations_left = allocations;
    cistern_workers *workers = cistern_workers_new("lean", &settings, NULL, NULL);
    cistern_future *future =
        workers ? cistern_workers_submit(workers, TASK(wait_at_gate, .argument = &held), NULL) : NULL;
    if (future) {
        assert_false(cistern_workers_execute(workers, COUNTING(), NULL));
        assert_false(cistern_future_wait_any(&future, 1, 0, &index, NULL));
        cistern_future_watch(future, count_call, &told, NULL);
        assert_false(cistern_workers_wait(workers, 0, NULL));
    }
    bool enough = allocations_left > 0;
    allocations_left = -1;
    held.open = true;
    if (future)
        assert_int_equal(ending_of(future), CISTERN_OK);
    if (workers)
        close_workers(workers);
    return enough;
}

TEST(survives_each_failed_allocation) {
    int allocations = 0;
    while (!use_a_pool_with(allocations))
        allocations++;
    assert_true(allocations > 5);
    assert_int_equal(runs, 0);
}

/* A pool's cancellers must never leave a cancel to the helper that waits for it. */
TEST(hands_tasks_to_threads_anyway_if_it_never_defers) {
    cistern_workers *workers = open_workers(sized(0, 2, 10));
    cs_workers_never_defer(workers);
    cistern_defer_threads(true);
    assert_int_equal(try_execute(workers, COUNTING()), CISTERN_OK);
    cistern_defer_threads(false);
    EVENTUALLY(runs == 1);
    assert_int_equal(stats_of(workers).caller_ran, 0);
    assert_int_equal(stats_of(workers).threads_started, 1);
    close_workers(workers);
}

TEST(starts_no_thread_in_a_master_process) {
    cistern_defer_threads(true);
    cistern_workers *workers = open_workers(sized(2, 2, 10));
    assert_int_equal(try_execute(workers, COUNTING()), CISTERN_OK);
    assert_int_equal(runs, 1);
    assert_int_equal(try_execute(workers, COUNTING(.after = 1)), CISTERN_INVALID);
    assert_int_equal(stats_of(workers).threads_started, 0);
    cistern_defer_threads(false);
    assert_true(cistern_workers_start(workers, NULL));
    assert_int_equal(stats_of(workers).threads, 2);
    close_workers(workers);
}

static bool works_in_the_child(cistern_workers *workers, cistern_future *inherited) {
    if (cistern_future_cancel(inherited) || ending_of(inherited) != CISTERN_CANCELLED)
        return false;
    cistern_future *own = cistern_workers_submit(workers, COUNTING(), NULL);
    cistern_workers_shutdown(workers, 0);
    return own && ending_of(own) == CISTERN_OK && cistern_workers_wait(workers, PATIENCE, NULL) && runs == 1;
}

TEST(starts_afresh_in_a_forked_child) {
#ifdef __SANITIZE_THREAD__
    skip(); /* ThreadSanitizer cannot start a thread in the child of a threaded process. */
#endif
    cistern_workers *workers = open_workers(sized(1, 1, 10));
    gate held = {0};
    occupy(workers, &held, 1);
    cistern_future *queued = must_submit(workers, COUNTING());
    pid_t child = fork();
    if (child == 0)
        _exit(works_in_the_child(workers, queued) ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    held.open = true;
    assert_int_equal(ending_of(queued), CISTERN_OK);
    close_workers(workers);
}

#define CASE(name) cmocka_unit_test_teardown(name, mend)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(reports_a_thread_that_cannot_start),
        CASE(makes_do_with_the_threads_that_it_has),
        CASE(takes_an_item_without_memory),
        CASE(survives_each_failed_allocation),
        CASE(starts_no_thread_in_a_master_process),
        CASE(starts_afresh_in_a_forked_child),
        CASE(hands_tasks_to_threads_anyway_if_it_never_defers),

    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
