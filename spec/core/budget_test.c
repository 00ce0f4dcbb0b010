/* Members of a budget on a real server, so that the sanitizers see their threads. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "budget/ledger.h"
#include "pool_rig.h"

enum {
    TOTAL = 6,
    CALLERS = 6
};

static atomic_bool stopping;
static atomic_int failures, answers;

static cistern_pool *join(void) {
    cistern_options *options = rig_options("max=8 acquire_timeout=60 budget.name=threads budget.total=6");
    assert_true(cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL));
    cistern_pool *pool = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    assert_non_null(pool);
    return pool;
}

static void *call(void *pool) {
    while (!stopping) {
        cistern_result *result = cistern_query(pool, NULL, "select pg_sleep(0.01)", NULL, 0, NULL);
        failures += !result;
        answers += !!result;
        cistern_result_free(result);
    }
    return NULL;
}

static void await_total(cistern_pool *pool, int64_t total) {
    cistern_stats stats = {.size = sizeof stats};
    for (double give_up = cistern_now() + 30; cistern_now() < give_up; usleep(2000)) {
        cistern_pool_stats(pool, &stats);
        if (stats.total == total && stats.fleet_share == total)
            return;
    }
    fail_msg("a share of %d and %d connections, not %d", (int)stats.fleet_share, (int)stats.total,
             (int)total);
}

TEST(members_share_a_total_under_load_and_close) {
    cistern_pool *pools[] = {join(), join()};
    pthread_t threads[2 * CALLERS];
    for (size_t i = 0; i < CS_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, call, pools[i % 2]), 0);
    await_total(pools[0], TOTAL / 2);
    await_total(pools[1], TOTAL / 2);
    stopping = true;
    for (size_t i = 0; i < CS_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    assert_true(answers > 0);
    assert_int_equal(failures, 0);
    for (size_t i = 0; i < CS_COUNT(pools); i++) {
        assert_true(cistern_pool_close(pools[i], 30, NULL));
        cistern_pool_unref(pools[i]);
    }
}

static void execute(cistern_conn *conn, const char *sql) {
    cistern_error *error = NULL;
    cistern_result *result = cistern_conn_query(conn, NULL, sql, NULL, 0, &error);
    if (!result)
        fail_msg("%s", cistern_error_message(error));
    cistern_result_free(result);
}

/* Looks as if others had watched for long. */
static int64_t silent_after(cistern_conn *watcher, cs_time patience) {
    int64_t silent;
    execute(watcher, "update cistern.members_v1 set backends = backends || 1000006000 where budget = 'full'");
    assert_true(cs_ledger_check_silent(watcher, "full", patience, &silent, NULL));
    return silent;
}

TEST(a_member_that_had_no_room_to_connect_is_ended_only_after_long_patience) {
    cistern_options *options = rig_options("min=0");
    assert_true(cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL));
    cistern_pool *pool = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    cistern_conn *frozen = cistern_acquire(pool, NULL, NULL), *watcher = cistern_acquire(pool, NULL, NULL);
    cistern_result *pid = cistern_conn_query(frozen, NULL, "select array[pg_backend_pid()]", NULL, 0, NULL);
    cs_renewal renewal = {.budget = "full", .host = "", .pool = "", .total = 1, .held = 1, .lasts = SECOND};
    renewal.backends = cistern_result_value(pid, 0, 0, NULL);
    assert_true(cs_ledger_renew(frozen, &renewal, &(cs_standing){0}, NULL));
    cistern_result_free(pid);
    /* A superuser still connects, but watchers go by the limit. */
    execute(watcher, "alter role session_user connection limit 1");
    execute(frozen, "begin");
    execute(frozen, "select pg_advisory_xact_lock(7)");

    execute(watcher, "select pg_sleep(5.1)");
    assert_int_equal(silent_after(watcher, 600 * SECOND), 1);
    execute(watcher, "select 1 / count(*) from cistern.members_v1 where 1000000000 = any (backends)");
    assert_int_equal(silent_after(watcher, 4 * SECOND), 1);
    execute(watcher, "select pg_advisory_xact_lock(7)");
    execute(watcher, "alter role session_user connection limit -1");
    assert_null(cistern_conn_query(frozen, NULL, "commit", NULL, 0, NULL));
    cistern_release(frozen);
    cistern_release(watcher);
    assert_true(cistern_pool_close(pool, 30, NULL));
    cistern_pool_unref(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(members_share_a_total_under_load_and_close),
        cmocka_unit_test(a_member_that_had_no_room_to_connect_is_ended_only_after_long_patience),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
