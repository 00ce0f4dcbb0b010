/* A kill by holder, through the public API. */
#include "api_kit.h"

static cistern_connection_info listed(cistern_pool *pool) {
    cistern_connection_info info = {.size = sizeof info};
    assert_int_equal(cistern_pool_connections(pool, &info, 1), 1);
    return info;
}

static size_t kill_holder(cistern_pool *pool, const cistern_connection_info *info) {
    return cistern_pool_kill(pool, &CISTERN_INIT(cistern_kill, .holder = info->holder));
}

static bool works(cistern_conn *conn) {
    cistern_result *result = cistern_conn_query(conn, NULL, "select 1", NULL, 0, NULL);
    bool answered = result != NULL;
    cistern_result_free(result);
    return answered;
}

static void tells_one_threads_leases_apart(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1"));
    for (int round = 0; round < 200; round++) {
        cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
        cistern_connection_info earlier = listed(pool);
        assert_true(works(conn));
        cistern_release(conn);
        conn = cistern_acquire(pool, NULL, NULL);
        assert_int_equal(kill_holder(pool, &earlier), 0);
        assert_true(works(conn));
        cistern_release(conn);
    }
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_connection_info present = listed(pool);
    assert_true(works(conn));
    assert_int_equal(kill_holder(pool, &present), 1);
    assert_false(works(conn));
    cistern_release(conn);
    close_pool(pool);
}

static void reads_no_holder_from_a_struct_that_ends_before_it(void **state) {
    (void)state;
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1"));
    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_kill which = {.size = offsetof(cistern_kill, holder), .id = listed(pool).id, .holder = "beyond"};
    assert_int_equal(cistern_pool_kill(pool, &which), 1);
    cistern_release(conn);
    close_pool(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tells_one_threads_leases_apart),
        cmocka_unit_test(reads_no_holder_from_a_struct_that_ends_before_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
