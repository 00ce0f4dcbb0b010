/* Leases that pass the pool's lock by a shortcut: nothing but their speed may tell them from others. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api_kit.h"
#include "engine/engine.h"

enum {
    THREADS = 6,
    TURNS = 3000
};

static cistern_pool *warm_pool(cistern_options *options) {
    cistern_pool *pool = open_pool(options);
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    return pool;
}

static bool has_shortcut(cistern_pool *pool) {
    cs_lock_own(pool);
    bool any = !cs_list_empty(&pool->shortcuts);
    cs_unlock(pool);
    return any;
}

/* Acquires and releases until the lease is left lying by a shortcut. Returns how many turns that took. */
static uint64_t put_one_down(cistern_pool *pool) {
    for (uint64_t turns = 1; turns < 100000; turns++) {
        cistern_release(cistern_acquire(pool, NULL, NULL));
        if (has_shortcut(pool))
            return turns;
    }
    return 0;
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
    uint64_t turns = put_one_down(pool);
    assert_true(turns > 0);
    poll(NULL, 0, 20);
    cistern_stats stats = stats_of(pool);
    uint64_t counts[] = {stats.arrivals, stats.acquired, stats.released, stats.wait.count, stats.hold.count};
    for (size_t i = 0; i < CS_COUNT(counts); i++)
        assert_int_equal(counts[i], TURNS + turns);
    assert_int_equal(stats.idle, 2);
    assert_float_equal(stats.busy_seconds, stats.hold.sum, 1e-5);
    close_pool(pool);
}

static void a_connection_is_idle_from_when_it_was_put_down(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1", "check_after", "40ms"));
    for (int round = 0; round < 3; round++) {
        assert_true(put_one_down(pool) > 0);
        poll(NULL, 0, 50);
        cistern_connection_info info = {.size = sizeof info};
        assert_int_equal(cistern_pool_connections(pool, &info, 1), 1);
        assert_true(info.idle_for >= 0.05);
        cs_lock(pool);
        bool unchecked = cs_pool_can_lend(pool->logic, cs_now());
        cs_unlock(pool);
        assert_false(unchecked);
    }
    close_pool(pool);
}

static void *put_down_and_exit(void *pool) {
    return put_one_down(pool) ? pool : NULL;
}

static void another_thread_gets_the_connection_without_queueing(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1", "max", "1", "max_waiting", "0"));
    for (int round = 0; round < 20; round++) {
        pthread_t thread;
        void *succeeded;
        pthread_create(&thread, NULL, put_down_and_exit, pool);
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
    cistern_pool *pool = warm_pool(OPTIONS("min", "1"));
    cistern_view view = CISTERN_INIT(cistern_view, .client = "reports", .acquire_timeout = 0.001);
    put_one_down(pool);
    cistern_conn *conn = cistern_acquire(pool, &view, NULL);
    assert_string_equal(conn->client, "reports");
    cistern_release(conn);

    cistern_pool_pause(pool, true);
    assert_null(cistern_acquire(pool, &view, NULL));
    cistern_pool_pause(pool, false);

    put_one_down(pool);
    cistern_options *options = cistern_options_new();
    assert_true(cistern_options_set_client(options, "*", "deny", "true", NULL));
    assert_true(cistern_pool_configure(pool, options, NULL));
    cistern_options_free(options);
    assert_null(cistern_acquire(pool, NULL, NULL));
    close_pool(pool);
}

static void a_child_does_not_pick_up_its_parents_lease(void **state) {
    (void)state;
    cistern_pool *pool = warm_pool(OPTIONS("min", "1"));
    put_one_down(pool);
    pid_t child = fork();
    if (child == 0)
        _exit(cs_pick_up(pool, &(cistern_view){0}) || has_shortcut(pool));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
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
        void *_Atomic *holder = &holders[conn->connection->slot.id % CS_COUNT(holders)];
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
        cmocka_unit_test(a_connection_is_idle_from_when_it_was_put_down),
        cmocka_unit_test(another_thread_gets_the_connection_without_queueing),
        cmocka_unit_test(a_waiter_goes_before_the_last_holder),
        cmocka_unit_test(what_a_lease_left_is_cleaned_before_the_next),
        cmocka_unit_test(a_pause_a_rule_and_another_name_apply_at_once),
        cmocka_unit_test(a_child_does_not_pick_up_its_parents_lease),
        cmocka_unit_test(threads_never_share_a_connection),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
