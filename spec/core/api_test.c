/* The public C API on a real PostgreSQL, from many threads. */
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api_kit.h"

enum {
    THREADS = 12,
    ROUNDS = 250
};

static void gives_results_and_errors(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "1"));
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    cistern_param params[] = {{.data = "41", .length = 2}, {0}, {.data = "\0\1", .length = 2, .bytea = true}};
    cistern_result *result = cistern_query(pool, NULL, "select $1::int + 1 as n, $2, $3", params, 3, NULL);
    assert_int_equal(cistern_result_rows(result), 1);
    assert_string_equal(cistern_result_column_name(result, 0), "n");
    assert_string_equal(cistern_result_value(result, 0, 0, NULL), "42");
    assert_null(cistern_result_value(result, 0, 1, NULL));
    assert_string_equal(cistern_result_value(result, 0, 2, NULL), "\\x0001");
    cistern_result_free(result);

    cistern_error *error = NULL;
    assert_null(cistern_query(pool, NULL, "select 1 / 0", NULL, 0, &error));
    assert_int_equal(cistern_error_code(error), CISTERN_SERVER);
    assert_string_equal(cistern_error_name(error), "22012");
    assert_string_equal(cistern_error_detail(error, "outcome"), "rolled_back");
    cistern_error_free(error);
    close_pool(pool);
}

static void takes_structs_from_an_older_header(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "0", "max", "7"));
    cistern_view view = {.size = offsetof(cistern_view, deadline), .deadline = 1e-9};
    cistern_result *result = cistern_query(pool, &view, "select 1", NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
    cistern_stats stats = {.size = offsetof(cistern_stats, limit), .limit = -1};
    cistern_pool_stats(pool, &stats);
    assert_int_equal(stats.max, 7);
    assert_int_equal(stats.limit, -1);
    close_pool(pool);
}

static void unsets_an_option(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "0", "max", "7", "init_sql", "select 1"));
    cistern_options *changes = OPTIONS("max", "3");
    assert_true(
        cistern_options_unset(changes, "max", NULL) && cistern_options_unset(changes, "init_sql", NULL) &&
        cistern_options_unset(changes, "min", NULL) && cistern_options_set(changes, "min", "1", NULL));
    assert_false(cistern_options_unset(changes, "nonsense", NULL));
    assert_true(cistern_pool_configure(pool, changes, NULL));
    cistern_options *configured = cistern_pool_configured(pool);
    assert_string_equal(cistern_options_get(configured, "max"), "10");
    assert_string_equal(cistern_options_get(configured, "min"), "1");
    assert_null(cistern_options_get(configured, "init_sql"));
    cistern_options_free(configured);
    cistern_options_free(changes);
    close_pool(pool);
}

static void expect_tenant(cistern_result *result, const char *tenant) {
    assert_non_null(result);
    assert_string_equal(cistern_result_value(result, 0, 0, NULL), tenant);
    cistern_result_free(result);
}

static void keeps_a_views_settings_to_itself(void **state) {
    (void)state;
    const char *sql = "select concat(current_setting('app.tenant', true))";
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1"));
    cistern_setting acme = {"app.tenant", "acme"}, zenith = {"app.tenant", "zenith"};
    cistern_view view = CISTERN_INIT(cistern_view, .settings = &acme, .setting_count = 1);
    cistern_view other = CISTERN_INIT(cistern_view, .settings = &zenith, .setting_count = 1);
    for (int round = 0; round < 50; round++) {
        expect_tenant(cistern_query(pool, &other, sql, NULL, 0, NULL), "zenith");
        cistern_release(cistern_acquire(pool, NULL, NULL));
        cistern_conn *conn = cistern_acquire(pool, &view, NULL);
        expect_tenant(cistern_conn_query(conn, NULL, sql, NULL, 0, NULL), "acme");
        expect_tenant(cistern_conn_query(conn, &view, sql, NULL, 0, NULL), "acme");
        assert_null(cistern_conn_query(conn, &other, sql, NULL, 0, NULL));
        cistern_release(conn);
        conn = cistern_acquire(pool, NULL, NULL);
        expect_tenant(cistern_conn_query(conn, NULL, sql, NULL, 0, NULL), "");
        cistern_release(conn);
    }
    close_pool(pool);
}

static void a_lease_outlives_the_last_reference(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "0"));
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_pool_unref(pool);
    cistern_result *result = cistern_conn_query(conn, NULL, "select 1", NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
    cistern_release(conn);
}

static void count_end(void *context) {
    ++*(int *)context;
}

static void *drive_own_loop(void *argument) {
    cistern_pool *pool = argument;
    enum {
        CALLS = 200
    };
    cistern_call *calls[CALLS];
    char numbers[CALLS][16];
    int ended = 0;
    uintptr_t wrong = 0;
    struct pollfd loop = {.fd = cistern_loop_fd(NULL), .events = POLLIN};
    for (int i = 0; i < CALLS; i++) {
        cistern_param param = {.data = numbers[i],
                               .length = (size_t)snprintf(numbers[i], sizeof numbers[i], "%d", i)};
        cistern_request request =
            CISTERN_INIT(cistern_request, .sql = "select $1::int", .params = &param, .count = 1);
        calls[i] = cistern_call_pool(pool, NULL, &request, NULL);
        ended += cistern_call_done(calls[i]);
        cistern_call_notify(calls[i], count_end, &ended);
        if (i % 7 == 0) {
            ended += !cistern_call_done(calls[i]);
            cistern_call_free(calls[i]);
            calls[i] = NULL;
        }
    }
    while (ended < CALLS && poll(&loop, 1, 60000) == 1)
        cistern_loop_run();
    for (int i = 0; i < CALLS; i++) {
        cistern_result *result = calls[i] ? cistern_call_take_result(calls[i]) : NULL;
        wrong += calls[i] && (!result || strcmp(cistern_result_value(result, 0, 0, NULL), numbers[i]) != 0);
        cistern_result_free(result);
        cistern_call_free(calls[i]);
    }
    return wrong ? argument : NULL;
}

static void event_loops_on_several_threads_share_a_pool(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("max", "3", "pipeline", "8", "acquire_timeout", "60"));
    for (int round = 0; round < 3; round++) {
        pthread_t threads[4];
        for (size_t i = 0; i < 4; i++)
            pthread_create(&threads[i], NULL, drive_own_loop, pool);
        for (size_t i = 0; i < 4; i++) {
            void *wrong;
            pthread_join(threads[i], &wrong);
            assert_null(wrong);
        }
    }
    close_pool(pool);
}

typedef struct {
    cistern_pool *pool;
    atomic_uint seeds;
    atomic_int running, right, wrong;
} storm;

/* A failure is allowed, but an answer must be the caller's own, from a session with nothing left in it. */
static void ask(storm *storm, cistern_conn *conn, unsigned number) {
    static const char sql[] = "select $1::text || current_setting('work_mem')";
    char text[16], expected[32];
    cistern_param param = {.data = text, .length = (size_t)snprintf(text, sizeof text, "%u", number)};
    snprintf(expected, sizeof expected, "%u9MB", number);
    bool dirty = conn && cistern_conn_state(conn) != CISTERN_CONN_IDLE &&
                 cistern_conn_state(conn) != CISTERN_CONN_GONE;
    cistern_result *result = conn ? cistern_conn_query(conn, NULL, sql, &param, 1, NULL)
                                  : cistern_query(storm->pool, NULL, sql, &param, 1, NULL);
    if (result && !dirty &&
        strncmp(cistern_result_value(result, 0, 0, NULL), expected, strlen(expected)) == 0)
        storm->right++;
    else if (result)
        storm->wrong++;
    cistern_result_free(result);
}

static void *misbehave(void *argument) {
    static const char *const habits[] = {"begin", "set work_mem = '1MB'", "select pg_sleep(60)",
                                         "select 1 / 0", "select pg_terminate_backend(pg_backend_pid())"};
    storm *storm = argument;
    unsigned seed = storm->seeds++;
    cistern_view hasty = CISTERN_INIT(cistern_view, .acquire_timeout = 0.02, .query_timeout = 0.003);
    for (int round = 0; round < ROUNDS; round++) {
        unsigned dice = (unsigned)rand_r(&seed);
        const char *habit = habits[dice / 64 % 5];
        if (dice % 32 == 0) {
            cistern_result_free(cistern_query(storm->pool, &hasty, habit, NULL, 0, NULL));
        } else if (dice % 4 == 1) {
            cistern_conn *conn = cistern_acquire(storm->pool, NULL, NULL);
            if (conn)
                ask(storm, conn, dice);
            for (unsigned i = 0; conn && dice % 32 == 1 && i < 2; i++)
                cistern_result_free(cistern_conn_query(conn, &hasty, habit, NULL, 0, NULL));
            cistern_release(conn);
        } else {
            ask(storm, NULL, dice);
        }
    }
    storm->running--;
    return NULL;
}

static void meddle(cistern_pool *pool, cistern_events *events, unsigned *seed) {
    static const char *const sizes[] = {"1", "3", "8"};
    cistern_options *options = OPTIONS("min", "1", "max", sizes[rand_r(seed) % 3]);
    assert_true(cistern_pool_configure(pool, options, NULL));
    cistern_options_free(options);
    cistern_connection_info list[16] = {{.size = sizeof *list}};
    size_t count = cistern_pool_connections(pool, list, 16);
    assert_in_range(count, 0, 8);
    if (count > 0 && rand_r(seed) % 8 == 0)
        cistern_pool_kill(pool, &CISTERN_INIT(cistern_kill, .id = list[(size_t)rand_r(seed) % count].id));
    cistern_pool_pause(pool, true);
    cistern_pool_pause(pool, false);
    while (cistern_events_next(events))
        continue;
    poll(NULL, 0, 5);
}

static void weather(bool close_early) {
    storm storm = {.pool =
                       open_pool(OPTIONS("max", "8", "limit", "8", "init_sql", "set work_mem = '9MB'",
                                         "acquire_timeout", "60", "check_after", "5ms", "max_uses", "300")),
                   .running = THREADS};
    cistern_events *events = cistern_pool_subscribe(storm.pool);
    cistern_events_select(events, UINT32_MAX);
    pthread_t threads[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, misbehave, &storm);
    unsigned seed = 1, meddled = 0;
    for (; storm.running > 0 && !(close_early && storm.right > ROUNDS); meddled++)
        meddle(storm.pool, events, &seed);
    if (close_early)
        cistern_pool_close(storm.pool, 0, NULL);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_true(meddled > 0);
    assert_int_equal(storm.wrong, 0);
    assert_true(storm.right > (close_early ? ROUNDS : THREADS * ROUNDS / 2));
    cistern_events_free(events);
    cistern_pool_close(storm.pool, 60, NULL);
    cistern_stats stats = stats_of(storm.pool);
    assert_int_equal(stats.total + stats.waiting, 0);
    assert_int_equal(stats.acquired, stats.released);
    cistern_pool_unref(storm.pool);
}

static void stays_right_under_timeouts_kills_and_resizes(void **state) {
    (void)state;
    weather(false);
}

static void closes_at_once_under_load(void **state) {
    (void)state;
    weather(true);
}

static void *raise_signal(void *signal) {
    cistern_signal_raise(signal);
    return NULL;
}

static cistern_code wait_for(cistern_call *call) {
    cistern_call_wait(call);
    cistern_error *error = cistern_call_take_error(call);
    cistern_code code = cistern_error_code(error);
    cistern_error_free(error);
    cistern_call_free(call);
    return code;
}

static void a_signal_ends_waits_until_it_is_lowered(void **state) {
    (void)state;
    cistern_signal *signal = cistern_signal_new();
    cistern_call *call = cistern_call_signal(signal, INFINITY, NULL);
    pthread_t thread;
    pthread_create(&thread, NULL, raise_signal, signal);
    assert_int_equal(wait_for(call), CISTERN_OK);
    pthread_join(thread, NULL);
    assert_int_equal(wait_for(cistern_call_signal(signal, 0, NULL)), CISTERN_OK);
    cistern_signal_lower(signal);
    assert_int_equal(wait_for(cistern_call_signal(signal, 0.001, NULL)), CISTERN_PENDING);
    cistern_signal_unref(signal);
}

static void a_killed_stream_is_busy_until_it_has_failed(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("max", "1"));
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_request start =
        CISTERN_INIT(cistern_request, .verb = CISTERN_STREAM, .sql = "select generate_series(1, 3000000)");
    cistern_request fetch = CISTERN_INIT(cistern_request, .verb = CISTERN_FETCH);
    assert_int_equal(wait_for(cistern_call_conn(conn, NULL, &start, NULL)), CISTERN_OK);
    assert_int_equal(cistern_pool_kill(pool, NULL), 1);
    assert_int_equal(cistern_conn_state(conn), CISTERN_CONN_BUSY);
    assert_int_equal(wait_for(cistern_call_conn(conn, NULL, &fetch, NULL)), CISTERN_CANCELLED);
    assert_int_equal(cistern_conn_state(conn), CISTERN_CONN_GONE);
    cistern_release(conn);
    close_pool(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_results_and_errors),
        cmocka_unit_test(takes_structs_from_an_older_header),
        cmocka_unit_test(unsets_an_option),
        cmocka_unit_test(keeps_a_views_settings_to_itself),
        cmocka_unit_test(a_lease_outlives_the_last_reference),
        cmocka_unit_test(event_loops_on_several_threads_share_a_pool),
        cmocka_unit_test(stays_right_under_timeouts_kills_and_resizes),
        cmocka_unit_test(closes_at_once_under_load),
        cmocka_unit_test(a_signal_ends_waits_until_it_is_lowered),
        cmocka_unit_test(a_killed_stream_is_busy_until_it_has_failed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
