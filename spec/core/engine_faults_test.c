/* A pool on a real PostgreSQL, with allocations and threads that fail and a wall clock that jumps. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "api_kit.h"

/* The allocation that fails, counted down over all threads. */
static atomic_long until_failure = -1;
static atomic_int threads_left = -1;
static atomic_long clock_jump;

static bool may_allocate(void) {
    return atomic_fetch_sub(&until_failure, 1) != 0;
}

#define WRAP(type, name, parameters, arguments)                                                              \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters {                                                                          \
        return may_allocate() ? __real_##name arguments : NULL;                                              \
    }

WRAP(void *, malloc, (size_t size), (size))
WRAP(void *, calloc, (size_t count, size_t size), (count, size))
WRAP(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size))
WRAP(char *, strdup, (const char *text), (text))
WRAP(char *, strndup, (const char *text, size_t size), (text, size))

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    if (threads_left == 0)
        return EAGAIN;
    threads_left -= threads_left > 0;
    return __real_pthread_create(thread, attributes, run, argument);
}

int __real_clock_gettime(clockid_t, struct timespec *);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    int status = __real_clock_gettime(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? clock_jump : 0;
    return status;
}

/* Any call may fail, but then with an error; an answer must be right. */
static bool answers(cistern_pool *pool, cistern_conn *conn) {
    cistern_error *error = NULL;
    cistern_param param = {.data = "7", .length = 1};
    cistern_result *result = conn ? cistern_conn_query(conn, NULL, "select $1", &param, 1, &error)
                                  : cistern_query(pool, NULL, "select $1", &param, 1, &error);
    assert_true(!result != !error);
    if (result)
        assert_string_equal(cistern_result_value(result, 0, 0, NULL), "7");
    cistern_result_free(result);
    cistern_error_free(error);
    return result != NULL;
}

static void exercise(cistern_pool *pool, const cistern_options *change) {
    cistern_events *events = cistern_pool_subscribe(pool);
    if (events)
        cistern_events_select(events, UINT32_MAX);
    cistern_pool_warm(pool, "select 2", NULL);
    for (int i = 0; i < 3; i++)
        answers(pool, NULL);
    cistern_view view = CISTERN_INIT(cistern_view, .client = "tester", .query_timeout = 0.002);
    cistern_conn *conn = cistern_acquire(pool, &view, NULL);
    if (conn) {
        cistern_result_free(cistern_conn_query(conn, NULL, "set work_mem = '1MB'", NULL, 0, NULL));
        assert_null(cistern_conn_query(conn, NULL, "select 1 / 0", NULL, 0, NULL));
        cistern_result_free(cistern_conn_query(conn, &view, "select pg_sleep(0.02)", NULL, 0, NULL));
        answers(pool, conn);
    }
    cistern_release(conn);
    cistern_pool_configure(pool, change, NULL);
    cistern_events_free(events);
}

static void survives_each_failed_allocation(void **state) {
    (void)state;
    cistern_options *options = OPTIONS("url", getenv("CISTERN_TEST_URL"), "min", "1", "max", "1", "init_sql",
                                       "select 1", "acquire_timeout", "60");
    cistern_options *change = OPTIONS("max_waiting", "9", "url", getenv("CISTERN_TEST_URL"));
    long failing = 0;
    for (bool failed = true; failed; failing++) {
        until_failure = failing;
        cistern_error *error = NULL;
        cistern_pool *pool = cistern_pool_new(options, &error);
        if (pool)
            exercise(pool, change);
        else
            assert_int_equal(cistern_error_code(error), CISTERN_NO_RESOURCES);
        cistern_error_free(error);
        failed = atomic_exchange(&until_failure, -1) < 0;
        if (pool) {
            assert_true(answers(pool, NULL));
            close_pool(pool);
        }
    }
    assert_true(failing > 100);
    cistern_options_free(options);
    cistern_options_free(change);
}

/* Whatever fails, the reader gets the notification or is told that it may have missed one. */
static void a_listener_survives_each_failed_allocation(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1", "acquire_timeout", "60"));
    cistern_conn *sender = cistern_acquire(pool, NULL, NULL);
    const char *channel = "news";
    long failing = 0;
    for (bool failed = true; failed; failing++) {
        until_failure = failing;
        cistern_error *error = NULL;
        cistern_listener *listener = cistern_listener_new(pool, &error);
        if (listener && cistern_listen(listener, &channel, 1, 0, &error)) {
            cistern_result *sent = cistern_conn_query(sender, NULL, "notify news", NULL, 0, &error);
            if (sent)
                cistern_notification_free(cistern_listener_wait(listener, 60, &error));
            cistern_result_free(sent);
        }
        failed = atomic_exchange(&until_failure, -1) < 0;
        if (error)
            assert_int_equal(cistern_error_code(error), CISTERN_NO_RESOURCES);
        cistern_error_free(error);
        cistern_listener_free(listener);
        cistern_release(sender);
        sender = cistern_acquire(pool, NULL, NULL);
    }
    assert_true(failing > 10);
    cistern_release(sender);
    close_pool(pool);
}

static long count_kept(cistern_pool *pool) {
    cistern_result *result = cistern_query(pool, NULL, "delete from kept", NULL, 0, NULL);
    long count = cistern_result_affected(result);
    cistern_result_free(result);
    return count;
}

/* Whatever fails, an atomic keeps all or nothing, as its outcome says, and nothing past a missed `expect`. */
static void an_atomic_survives_each_failed_allocation(void **state) {
    (void)state;
    cistern_pool *observer = open_pool(OPTIONS("min", "1", "max", "1"));
    cistern_result_free(cistern_query(observer, NULL, "create table kept ()", NULL, 0, NULL));
    cistern_pool *pool = NULL;
    cistern_step enter = CISTERN_INIT(cistern_step, .sql = "insert into kept default values", .expect = 1);
    for (int expect = 1; expect <= 2; expect++) {
        cistern_step steps[] = {enter, enter};
        steps[1].expect = expect;
        cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC, .steps = steps,
                                               .step_count = 2, .prepare = true);
        long failing = 0;
        for (bool failed = true; failed; failing++) {
            /* Only a new session allocates between the commands that it sends, as its pipeline grows. */
            if (pool && expect == 2 && failing < 8) {
                close_pool(pool);
                pool = NULL;
            }
            pool = pool ? pool : open_pool(OPTIONS("min", "1", "max", "1", "acquire_timeout", "60"));
            assert_true(cistern_pool_wait_ready(pool, 60, NULL));
            until_failure = failing;
            cistern_error *error = NULL;
            cistern_call *call = cistern_call_pool(pool, NULL, &request, &error);
            if (call) {
                cistern_call_wait(call);
                error = cistern_call_take_error(call);
            }
            failed = atomic_exchange(&until_failure, -1) < 0;
            cistern_call_free(call);
            assert_true(answers(pool, NULL));

            const char *outcome = error ? cistern_error_detail(error, "outcome") : NULL;
            bool absent = expect == 2 || (outcome && strcmp(outcome, "unknown") != 0);
            long kept = count_kept(observer);
            assert_true(kept == 0 ? error != NULL : kept == 2 && !absent);
            cistern_error_free(error);
        }
        assert_true(failing > 2);
    }
    close_pool(pool);
    close_pool(observer);
}

static void reports_that_it_has_no_threads_and_makes_do_with_few(void **state) {
    (void)state;
    cistern_options *options =
        OPTIONS("url", getenv("CISTERN_TEST_URL"), "min", "3", "acquire_timeout", "60");
    for (int allowed = 0; allowed < 2; allowed++) {
        threads_left = allowed;
        cistern_error *error = NULL;
        assert_null(cistern_pool_new(options, &error));
        assert_non_null(strstr(cistern_error_message(error), "cannot start a thread"));
        cistern_error_free(error);
    }
    threads_left = 2;
    cistern_pool *pool = cistern_pool_new(options, NULL);
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    cistern_view hasty = CISTERN_INIT(cistern_view, .query_timeout = 0.01);
    assert_null(cistern_query(pool, &hasty, "select pg_sleep(0.3)", NULL, 0, NULL));
    assert_true(answers(pool, NULL));
    close_pool(pool);
    threads_left = -1;
    cistern_options_free(options);
}

static void ignores_jumps_of_the_wall_clock(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "0", "max", "1", "acquire_timeout", "60"));
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_view hasty = CISTERN_INIT(cistern_view, .acquire_timeout = 0.15);
    static const long jumps[] = {86400, -86400, 0};
    for (size_t i = 0; i < 3; i++) {
        cistern_call *call = cistern_call_acquire(pool, &hasty, NULL);
        double started = cistern_now();
        clock_jump = jumps[i];
        cistern_call_wait(call);
        assert_true(cistern_now() - started > 0.1);
        cistern_call_free(call);
        assert_true(answers(pool, conn));
    }
    cistern_release(conn);
    cistern_stats stats = stats_of(pool);
    assert_int_equal(stats.timeouts, 3);
    assert_int_equal(stats.closed + stats.leaks, 0);
    close_pool(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        /* First, while there is no other pool whose threads it could share. */
        cmocka_unit_test(reports_that_it_has_no_threads_and_makes_do_with_few),
        cmocka_unit_test(survives_each_failed_allocation),
        cmocka_unit_test(a_listener_survives_each_failed_allocation),
        cmocka_unit_test(an_atomic_survives_each_failed_allocation),
        cmocka_unit_test(ignores_jumps_of_the_wall_clock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
