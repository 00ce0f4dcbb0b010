/* Blocking leases, taken in quick turns by one thread and by several. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "api_kit.h"
#include "base/list.h"

enum {
    THREADS = 6,
    TURNS = 3000
};

static cistern_pool *warm_pool(cistern_options *options) {
    cistern_pool *pool = open_pool(options);
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    return pool;
}

static bool take_one_turn(cistern_pool *pool) {
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    bool taken = conn != NULL;
    cistern_release(conn);
    return taken;
}

static bool answers(cistern_conn *conn, const char *sql, const char *expected) {
    cistern_result *result = cistern_conn_query(conn, NULL, sql, NULL, 0, NULL);
    bool right = result && (!expected || strcmp(cistern_result_value(result, 0, 0, NULL), expected) == 0);
    cistern_result_free(result);
    return right;
}

static void every_turn_is_counted_and_none_shows_as_busy(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "2"));
    for (int i = 0; i < TURNS; i++)
        cistern_release(cistern_acquire(pool, NULL, NULL));
    poll(NULL, 0, 20);
    cistern_stats stats = stats_of(pool);
    uint64_t counts[] = {stats.arrivals, stats.acquired, stats.released, stats.wait.count, stats.hold.count};
    for (size_t i = 0; i < CS_COUNT(counts); i++)
        assert_int_equal(counts[i], TURNS);
    assert_int_equal(stats.idle, 2);
    assert_float_equal(stats.busy_seconds, stats.hold.sum, 1e-5);
    close_pool(pool);
}

static void a_connection_is_idle_from_when_it_was_released(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1", "check_after", "40ms"));
    for (int round = 0; round < 3; round++) {
        assert_true(take_one_turn(pool));
        poll(NULL, 0, 50);
        cistern_connection_info info = {.size = sizeof info};
        assert_int_equal(cistern_pool_connections(pool, &info, 1), 1);
        assert_true(info.idle_for >= 0.05);
    }
    close_pool(pool);
}

static void *take_one_turn_and_exit(void *pool) {
    return take_one_turn(pool) ? pool : NULL;
}

static void another_thread_gets_the_connection_without_queueing(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1", "max_waiting", "0"));
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        void *succeeded;
        pthread_create(&thread, NULL, take_one_turn_and_exit, pool);
        pthread_join(thread, &succeeded);
        assert_non_null(succeeded);
        cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
        assert_non_null(conn);
        cistern_release(conn);
    }
    close_pool(pool);
}

static void a_waiter_goes_before_the_last_holder(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1"));
    cistern_view hasty = CISTERN_INIT(cistern_view, .acquire_timeout = 0.001);
    for (int round = 0; round < 20; round++) {
        cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
        cistern_call *waiter = cistern_call_acquire(pool, NULL, NULL);
        cistern_release(conn);
        assert_null(cistern_acquire(pool, &hasty, NULL));
        assert_true(cistern_call_done(waiter));
        cistern_call_free(waiter);
    }
    close_pool(pool);
}

static void what_a_lease_left_is_cleaned_before_the_next(void **state) {
    (void)state;
    static const char *const habits[] = {"begin", "set work_mem = '1MB'", "select 1"};
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1", "init_sql", "set work_mem = '9MB'"));
    for (size_t round = 0; round < 30; round++) {
        cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
        assert_true(answers(conn, "show work_mem", "9MB"));
        assert_int_equal(cistern_conn_state(conn), CISTERN_CONN_IDLE);
        assert_true(answers(conn, habits[round % CS_COUNT(habits)], NULL));
        cistern_release(conn);
    }
    close_pool(pool);
}

static void a_pause_a_rule_and_another_name_apply_at_once(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1"));
    cistern_view view = CISTERN_INIT(cistern_view, .client = "reports", .acquire_timeout = 0.001);
    take_one_turn(pool);
    cistern_conn *conn = cistern_acquire(pool, &view, NULL);
    cistern_connection_info info = {.size = sizeof info};
    assert_int_equal(cistern_pool_connections(pool, &info, 1), 1);
    assert_string_equal(info.client, "reports");
    cistern_release(conn);

    cistern_pool_pause(pool, true);
    assert_null(cistern_acquire(pool, &view, NULL));
    cistern_pool_pause(pool, false);

    take_one_turn(pool);
    cistern_options *options = cistern_options_new();
    assert_true(cistern_options_set_client(options, "*", "deny", "true", NULL));
    assert_true(cistern_pool_configure(pool, options, NULL));
    cistern_options_free(options);
    assert_null(cistern_acquire(pool, NULL, NULL));
    close_pool(pool);
}

static int ended;

static void note_place(void *place) {
    *(int *)place = ended++;
}

static void waiters_with_one_deadline_time_out_in_their_order(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1"));
    cistern_pool_pause(pool, true);
    cistern_view view = CISTERN_INIT(cistern_view, .deadline = cistern_now() + 0.05);
    cistern_call *calls[8];
    int places[CS_COUNT(calls)];
    for (size_t i = 0; i < CS_COUNT(calls); i++) {
        calls[i] = cistern_call_acquire(pool, &view, NULL);
        cistern_call_notify(calls[i], note_place, &places[i]);
    }
    for (size_t i = 0; i < CS_COUNT(calls); i++) {
        cistern_call_wait(calls[i]);
        assert_int_equal(places[i], i);
        cistern_call_free(calls[i]);
    }
    close_pool(pool);
}

static atomic_int running, wrong;

/* The mark would be another thread's if two leases ever had one connection. */
static void *take_turns(void *pool) {
    static void *_Atomic holders[64];
    for (int turn = 0; turn < TURNS; turn++) {
        cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
        if (!conn) {
            wrong++;
            continue;
        }
        void *_Atomic *holder = &holders[cistern_conn_backend(conn).id % CS_COUNT(holders)];
        wrong += atomic_exchange(holder, &turn) != NULL;
        wrong += turn % 100 == 0 && !answers(conn, "select 7", "7");
        wrong += atomic_exchange(holder, NULL) != &turn;
        cistern_release(conn);
    }
    running--;
    return NULL;
}

static void threads_never_share_a_connection(void **state) {
    (void)state;
    static const char *const sizes[] = {"2", "8"};
    for (size_t i = 0; i < CS_COUNT(sizes); i++) {
        cistern_pool *pool = warm_pool(OPTIONS("min", sizes[i], "max", sizes[i], "acquire_timeout", "60"));
        pthread_t threads[THREADS];
        running = THREADS;
        for (size_t n = 0; n < THREADS; n++)
            pthread_create(&threads[n], NULL, take_turns, pool);
        for (double busy_seconds = 0; running > 0; poll(NULL, 0, 1)) {
            cistern_stats stats = stats_of(pool);
            assert_in_range(stats.acquired - stats.released, 0, THREADS);
            assert_true(stats.busy_seconds > busy_seconds - 1e-9);
            busy_seconds = stats.busy_seconds;
        }
        for (size_t n = 0; n < THREADS; n++)
            pthread_join(threads[n], NULL);
        assert_int_equal(wrong, 0);
        assert_int_equal(stats_of(pool).released, THREADS * TURNS);
        close_pool(pool);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_turn_is_counted_and_none_shows_as_busy),
        cmocka_unit_test(a_connection_is_idle_from_when_it_was_released),
        cmocka_unit_test(another_thread_gets_the_connection_without_queueing),
        cmocka_unit_test(a_waiter_goes_before_the_last_holder),
        cmocka_unit_test(what_a_lease_left_is_cleaned_before_the_next),
        cmocka_unit_test(a_pause_a_rule_and_another_name_apply_at_once),
        cmocka_unit_test(waiters_with_one_deadline_time_out_in_their_order),
        cmocka_unit_test(threads_never_share_a_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
