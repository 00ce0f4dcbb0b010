/* Atomics through the public C API, on a real PostgreSQL. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "api_kit.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define STEP(text, ...) CISTERN_INIT(cistern_step, .sql = (text), __VA_ARGS__)
#define TAKE "update stock set n = n - 1 where n > 0"
#define CONFLICT "do $$ begin raise serialization_failure; end $$"

enum {
    BUYERS = 4
};

static cistern_pool *open_shop(cistern_options *options) {
    cistern_pool *pool = open_pool(options);
    cistern_step steps[] = {STEP("drop table if exists stock, orders"),
                            STEP("create table stock as select 40 as n"),
                            STEP("create table orders (note text)")};
    cistern_result *result = cistern_atomic(pool, NULL, steps, 3, NULL, NULL);
    assert_non_null(result);
    cistern_result_free(result);
    return pool;
}

static void assert_books(cistern_pool *pool, const char *wanted) {
    cistern_result *result = cistern_query(
        pool, NULL, "select n || '+' || (select count(*) from orders) from stock", NULL, 0, NULL);
    assert_string_equal(cistern_result_value(result, 0, 0, NULL), wanted);
    cistern_result_free(result);
}

static void assert_failure(cistern_error *error, cistern_code code, const char *outcome) {
    assert_int_equal(cistern_error_code(error), code);
    assert_string_equal(cistern_error_detail(error, "outcome"), outcome);
    cistern_error_free(error);
}

TEST(gives_a_part_for_each_step_and_no_trace_of_the_counting) {
    cistern_pool *pool = open_shop(OPTIONS("min", "1"));
    cistern_param note = {.data = "7", .length = 1, .type = 20};
    cistern_step steps[] = {
        STEP(TAKE, .expect = 1),
        STEP("insert into orders values ($1) returning $1 and more", .params = &note, .count = 1, .expect = 1,
             .sql_length = strlen("insert into orders values ($1) returning $1")),
    };
    cistern_result *result = cistern_atomic(pool, NULL, steps, 2, NULL, NULL);
    assert_string_equal(cistern_result_tag(result), "UPDATE 1");
    assert_int_equal(cistern_result_rows(result) + cistern_result_columns(result), 0);
    assert_null(cistern_result_value(result, 0, 0, NULL));
    const cistern_result *order = cistern_result_next(result);
    assert_int_equal(cistern_result_columns(order), 1);
    assert_int_equal(cistern_result_column_type(order, 0), 20);
    assert_string_equal(cistern_result_value(order, 0, 0, NULL), "7");
    assert_null(cistern_result_value(order, 0, 1, NULL));
    assert_null(cistern_result_column_name(order, 1));
    assert_null(cistern_result_next(order));
    cistern_result_free(result);

    cistern_conn *conn = cistern_acquire(pool, NULL, NULL);
    cistern_error *error = NULL;
    steps[1] = STEP("table stock", .has_expect = true);
    assert_null(cistern_conn_atomic(conn, NULL, steps, 2, NULL, &error));
    assert_string_equal(cistern_error_name(error), "unexpected_rows");
    assert_string_equal(cistern_error_detail(error, "step"), "2");
    assert_string_equal(cistern_error_detail(error, "actual"), "1");
    assert_failure(error, CISTERN_UNEXPECTED_ROWS, "rolled_back");
    assert_int_equal(cistern_conn_state(conn), CISTERN_CONN_IDLE);
    cistern_release(conn);
    assert_books(pool, "39+1");
    close_pool(pool);
}

TEST(refuses_what_only_c_can_ask) {
    cistern_pool *pool = open_pool(OPTIONS("min", "0"));
    cistern_step good = STEP("select 1");
    cistern_param *nulls = calloc(CISTERN_MAX_PARAMETERS, sizeof *nulls);
    cistern_step wide = STEP("select $65535", .params = nulls, .count = CISTERN_MAX_PARAMETERS);
    const struct {
        const cistern_step *steps;
        size_t count;
        cistern_transaction options;
        const char *cause;
    } cases[] = {
        {NULL, 0, {0}, "at least one step"},
        {&good, CISTERN_MAX_STEPS + 1, {0}, "at most 1024"},
        {&(cistern_step){.sql = "select 1"}, 1, {0}, "CISTERN_INIT"},
        {&STEP(NULL), 1, {0}, "step 1: the request has no SQL"},
        {&STEP("select 1", .expect = -1), 1, {0}, "expect must be a count"},
        {(cistern_step[]){wide, wide}, 2, {0}, "parameters in all"},
        {(cistern_step[]){good, STEP("commit")}, 2, {0}, "step 2: an atomic is one whole transaction"},
        {&good, 1, CISTERN_INIT(cistern_transaction, .isolation = 99), "unknown isolation"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        cistern_error *error = NULL;
        assert_null(cistern_atomic(pool, NULL, cases[i].steps, cases[i].count, &cases[i].options, &error));
        assert_non_null(strstr(cistern_error_message(error), cases[i].cause));
        assert_failure(error, CISTERN_INVALID, "not_sent");
    }
    assert_int_equal(stats_of(pool).arrivals, 0);
    free(nulls);
    close_pool(pool);
}

TEST(takes_an_array_of_shorter_steps) {
    cistern_pool *pool = open_pool(OPTIONS("min", "0"));
    const struct {
        size_t size;
        const char *sql;
    } steps[] = {{sizeof *steps, "select 1"}, {sizeof *steps, "select 2"}};
    cistern_result *result = cistern_atomic(pool, NULL, (const cistern_step *)steps, 2, NULL, NULL);
    assert_string_equal(cistern_result_value(cistern_result_next(result), 0, 0, NULL), "2");
    cistern_result_free(result);
    close_pool(pool);
}

static atomic_int sold, misled;

static void *buy_until_sold_out(void *pool) {
    cistern_step steps[] = {STEP(TAKE, .expect = 1), STEP("insert into orders default values")};
    cistern_transaction options =
        CISTERN_INIT(cistern_transaction, .isolation = CISTERN_SERIALIZABLE, .retries = 1000);
    cistern_error *error = NULL;
    for (cistern_result *result; (result = cistern_atomic(pool, NULL, steps, 2, &options, &error)); sold++)
        cistern_result_free(result);
    misled += cistern_error_code(error) != CISTERN_UNEXPECTED_ROWS;
    cistern_error_free(error);
    return NULL;
}

TEST(sells_exactly_the_stock_to_threads_that_conflict) {
    cistern_pool *pool = open_shop(OPTIONS("min", "3", "max", "3", "acquire_timeout", "60"));
    pthread_t threads[BUYERS];
    for (int i = 0; i < BUYERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, buy_until_sold_out, pool), 0);
    for (int i = 0; i < BUYERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(sold, 40);
    assert_int_equal(misled, 0);
    assert_books(pool, "0+40");
    close_pool(pool);
}

/* From an event loop, up to the pause after its third try. */
static cistern_call *start_retrying(cistern_pool *pool, cistern_conn *conn) {
    cistern_step steps[] = {STEP(TAKE, .expect = 1), STEP(CONFLICT)};
    cistern_transaction options = CISTERN_INIT(cistern_transaction, .retries = 1000);
    cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC, .steps = steps,
                                           .step_count = 2, .transaction = &options);
    struct pollfd loop = {.fd = cistern_loop_fd(NULL), .events = POLLIN};
    uint64_t errors = stats_of(pool).errors;
    cistern_call *call =
        conn ? cistern_call_conn(conn, NULL, &request, NULL) : cistern_call_pool(pool, NULL, &request, NULL);
    while (stats_of(pool).errors < errors + 3) {
        assert_int_equal(poll(&loop, 1, 60000), 1);
        cistern_loop_run();
    }
    assert_false(cistern_call_done(call));
    return call;
}

TEST(can_be_left_or_stopped_between_its_tries) {
    cistern_pool *pool = open_shop(OPTIONS("min", "1", "max", "1", "acquire_timeout", "60"));
    for (int leased = 0; leased < 2; leased++) {
        cistern_conn *conn = leased ? cistern_acquire(pool, NULL, NULL) : NULL;
        cistern_call_free(start_retrying(pool, conn));

        cistern_call *call = start_retrying(pool, conn);
        cistern_kill kill = CISTERN_INIT(cistern_kill);
        assert_int_equal(cistern_pool_kill(pool, &kill), 1);
        cistern_call_wait(call);
        cistern_error *error = cistern_call_take_error(call);
        assert_int_equal(cistern_error_code(error), CISTERN_CANCELLED);
        assert_string_not_equal(cistern_error_detail(error, "outcome"), "not_sent");
        cistern_error_free(error);
        cistern_call_free(call);
        cistern_release(conn);
        assert_books(pool, "40+0");
    }
    close_pool(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_a_part_for_each_step_and_no_trace_of_the_counting),
        cmocka_unit_test(refuses_what_only_c_can_ask),
        cmocka_unit_test(takes_an_array_of_shorter_steps),
        cmocka_unit_test(sells_exactly_the_stock_to_threads_that_conflict),
        cmocka_unit_test(can_be_left_or_stopped_between_its_tries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
