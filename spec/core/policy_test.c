/* libcistern-lua's API, on a real database, with its threads under the sanitizers. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "cistern-lua.h"
#include "workers_kit.h"

static char path[] = "/tmp/cistern-policy-XXXXXX";
static cistern_pool *pool;

static void write_policy(const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0);
    assert_int_equal(fclose(file), 0);
}

static cistern_stats stats(void) {
    cistern_stats now = {.size = sizeof now};
    cistern_pool_stats(pool, &now);
    return now;
}

static cistern_policy_status status(void) {
    cistern_policy_status now = {.size = sizeof now};
    assert_true(cistern_pool_policy_status(pool, &now));
    return now;
}

static int64_t workers_max(cistern_workers *workers) {
    cistern_workers_stats now = {.size = sizeof now};
    cistern_workers_read_stats(workers, &now);
    return now.max;
}

#define SETTINGS(...) (&CISTERN_INIT(cistern_policy_settings, .path = path, .interval = 0.005, __VA_ARGS__))

static int open_pool(void **state) {
    (void)state;
    cistern_options *options = cistern_options_new();
    cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL);
    pool = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    return !pool;
}

static int close_pool(void **state) {
    (void)state;
    bool closed = cistern_pool_close(pool, PATIENCE, NULL);
    cistern_pool_unref(pool);
    return !closed;
}

TEST(a_script_sizes_the_pool_and_its_workers_until_it_is_removed) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_DEFAULT, &settings);
    cistern_workers *workers = cistern_workers_new("tasks", &settings, NULL, NULL);
    write_policy("local sizes = require('cistern.policy').calendar { timezone = 'Asia/Shanghai',\n"
                 "  { name = 'always', from = '00:00', to = '24:00', max = 7, workers = { max = 1 } } }\n"
                 "return function(s) return s.params.on and s.server and sizes(s) end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(.params = "{ on = true }", .workers = workers), NULL));
    cistern_policy_decision decision = {.size = sizeof decision};
    EVENTUALLY(cistern_pool_decisions(pool, &decision, 1) == 1);
    assert_string_equal(decision.reason, "always");
    assert_int_equal(stats().max, 7);
    assert_int_equal(workers_max(workers), 1);

    assert_true(cistern_pool_set_policy(pool, NULL, NULL));
    EVENTUALLY(stats().max == 10 && workers_max(workers) == settings.max);
    assert_string_equal(status().hash, "");
    cistern_workers_unref(workers);
}

static void assert_refused(const cistern_policy_settings *settings, const char *cause) {
    cistern_error *error = NULL;
    assert_false(cistern_pool_set_policy(pool, settings, &error));
    assert_int_equal(cistern_error_code(error), CISTERN_INVALID);
    assert_non_null(strstr(cistern_error_message(error), cause));
    cistern_error_free(error);
}

static void order(const char *sql) {
    cistern_result *result = cistern_query(pool, NULL, sql, NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
}

static void set_budget(const char *name, const char *value) {
    cistern_options *options = cistern_options_new();
    assert_true(cistern_options_set(options, name, value, NULL));
    assert_true(strcmp(value, "false") == 0 || cistern_options_set(options, "budget.total", "30", NULL));
    assert_true(cistern_pool_configure(pool, options, NULL));
    cistern_options_free(options);
}

TEST(the_parameters_of_a_fleet_stand_in_for_its_own_while_it_is_a_member) {
    order("create schema cistern");
    order("create table cistern.params_taken_v1 (budget text, member bigint, last_order bigint,"
          " primary key (budget, member))");
    order("create table cistern.params_v1 as select 'shop' as budget, 1::bigint as last_order,"
          " '{\"sizes\": [3, 8]}'::jsonb as params");
    write_policy("return function(s) return { min = s.params.min, max = s.params.sizes[2] } end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(.params = "{ min = 1, sizes = { 1, 5 } }"), NULL));
    EVENTUALLY(stats().max == 5);
    set_budget("budget.name", "shop");
    EVENTUALLY(stats().max == 8);
    assert_int_equal(stats().min, 1);
    set_budget("budget.name", "false");
    EVENTUALLY(stats().max == 5);
}

static bool sees_a_blocker(void) {
    cistern_view view = CISTERN_INIT(cistern_view, .query_timeout = 0.5);
    assert_null(cistern_query(pool, &view, "select pg_advisory_xact_lock(1)", NULL, 0, NULL));
    return stats().max == 7;
}

TEST(a_script_sees_who_holds_a_lock_that_its_pool_waits_for) {
    write_policy("return function(s)\n"
                 "  local blocker = s.locks and s.locks.blockers[1]\n"
                 "  return blocker and blocker.ours and blocker.lock == 'advisory' and { max = 7 }\n"
                 "end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(), NULL));
    cistern_conn *holder = cistern_acquire(pool, NULL, NULL);
    cistern_result_free(cistern_conn_query(holder, NULL, "select pg_advisory_lock(1)", NULL, 0, NULL));
    EVENTUALLY(sees_a_blocker());
    cistern_release(holder);
}

TEST(bad_settings_are_refused_with_their_cause) {
    write_policy("return function() end");
    assert_refused(SETTINGS(.params = "{ peak = }"), "parameters");
    assert_refused(SETTINGS(.params = "32"), "must be a table");
    assert_refused(&CISTERN_INIT(cistern_policy_settings, .path = path, .interval = -1), "interval");
    write_policy("\nreturn function(");
    assert_refused(SETTINGS(), ":2:");
    assert_false(cistern_pool_policy_status(pool, &CISTERN_INIT(cistern_policy_status, .runs = 0)));

    assert_true(cistern_pool_set_policy(pool, SETTINGS(.fallback = true), NULL));
    assert_true(stats().policy_errors > 0);
    write_policy("return function() return { max = 3 } end");
    EVENTUALLY(stats().max == 3);
}

TEST(only_the_latest_decisions_are_kept) {
    write_policy("local n = 0 return function() n = math.min(n + 1, 70) return { max = n } end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(.dry_run = true), NULL));
    EVENTUALLY(status().runs > 70);
    static cistern_policy_decision kept[100] = {{.size = sizeof kept[0]}};
    assert_int_equal(cistern_pool_decisions(pool, kept, 100), CISTERN_POLICY_DECISIONS);
    assert_int_equal(kept[0].max, 7);
    assert_int_equal(kept[CISTERN_POLICY_DECISIONS - 1].max, 70);
    assert_int_equal(stats().max, 10);
}

TEST(a_call_that_was_given_up_on_ends_safely_and_the_script_runs_again) {
    /* Each search takes far longer than its few instructions, and yet it returns. */
    write_policy("local first = true\nreturn function()\n"
                 "  while first do first = nil for i = 1, 1e6 do (('a'):rep(300)):find('a*b') end end\n"
                 "  return { max = 4 } end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(), NULL));
    EVENTUALLY(strstr(status().error, "stuck"));
    EVENTUALLY(stats().max == 4);
}

static void *meddle(void *failures) {
    for (int i = 0; i < 30; i++) {
        cistern_policy_decision decision = {.size = sizeof decision};
        bool set = cistern_pool_set_policy(pool, i % 7 == 3 ? NULL : SETTINGS(.params = "{ max = 5 }"), NULL);
        atomic_fetch_add((atomic_int *)failures, !set);
        cistern_pool_reload_policy(pool, NULL); /* refused while another thread has it removed */
        cistern_pool_decisions(pool, &decision, 1);
    }
    return NULL;
}

TEST(threads_may_change_reload_and_read_it_at_once) {
    write_policy("return function(s) return { max = s.params.max } end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(), NULL));
    pthread_t threads[3];
    atomic_int failures = 0;
    for (int i = 0; i < 3; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, meddle, (void *)&failures), 0);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(failures, 0);
    assert_true(cistern_pool_set_policy(pool, SETTINGS(.params = "{ max = 6 }"), NULL));
    EVENTUALLY(stats().max == 6);
}

static atomic_bool forks_are_over;

static bool start_nothing(void *context, cistern_pool *owner, cistern_error **error) {
    (void)context, (void)owner, (void)error;
    return true;
}

static void make_a_pool(void *context, void *argument) {
    (void)context, (void)argument;
    cistern_options *options = cistern_options_new();
    cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL);
    cistern_options_set(options, "min", "0", NULL);
    cistern_pool_unref(cistern_pool_new(options, NULL));
    cistern_options_free(options);
}

static void *read_the_status(void *unused) {
    while (!forks_are_over)
        cistern_pool_policy_status(pool, &(cistern_policy_status){.size = sizeof(cistern_policy_status)});
    return unused;
}

static void *make_pools_in_an_attachment(void *unused) {
    for (; !forks_are_over; usleep(500))
        cistern_pool_visit(pool, "maker", make_a_pool, NULL);
    return unused;
}

/* A deadlock ends the test program, at the alarm. */
TEST(a_thread_may_fork_while_others_read_the_policy_and_use_an_attachment) {
    write_policy("return function() return { max = 3 } end");
    assert_true(cistern_pool_set_policy(pool, SETTINGS(), NULL));
    assert_true(cistern_pool_attach(
        pool, &CISTERN_INIT(cistern_attachment, .kind = "maker", .start = start_nothing), NULL));
    pthread_t reader, maker;
    pthread_create(&reader, NULL, read_the_status, NULL);
    pthread_create(&maker, NULL, make_pools_in_an_attachment, NULL);
    alarm(120);
    for (int i = 0; i < 200; i++) {
        pid_t child = fork();
        if (child == 0)
            raise(SIGKILL);
        assert_int_equal(waitpid(child, NULL, 0), child);
    }
    alarm(0);
    forks_are_over = true;
    pthread_join(reader, NULL);
    pthread_join(maker, NULL);
    EVENTUALLY(stats().max == 3);
}

/* Half of its loads fail, so a second one would lose half of the scripts that were accepted. */
static void the_load_that_was_accepted_is_the_one_that_runs(void **state) {
    (void)state;
    int accepted = 0;
    for (int max = 11; max < 51; max++) {
        char text[128];
        (void)snprintf(text, sizeof text,
                       "assert(math.random() < 0.5) return function() return { max = %d } end", max);
        write_policy(text);
        if (!cistern_pool_set_policy(pool, SETTINGS(.dry_run = false), NULL))
            continue;
        accepted++;
        EVENTUALLY(stats().max == max || *status().error);
        assert_string_equal(status().error, "");
    }
    assert_true(accepted > 0);
}

#define ON_A_POOL(test) cmocka_unit_test_setup_teardown(test, open_pool, close_pool)

int main(void) {
    int fd = mkstemp(path);
    if (fd < 0)
        return 1;
    close(fd);
    const struct CMUnitTest tests[] = {
        ON_A_POOL(a_script_sizes_the_pool_and_its_workers_until_it_is_removed),
        ON_A_POOL(the_parameters_of_a_fleet_stand_in_for_its_own_while_it_is_a_member),
        ON_A_POOL(a_script_sees_who_holds_a_lock_that_its_pool_waits_for),
        ON_A_POOL(bad_settings_are_refused_with_their_cause),
        ON_A_POOL(the_load_that_was_accepted_is_the_one_that_runs),
        ON_A_POOL(only_the_latest_decisions_are_kept),
        ON_A_POOL(a_call_that_was_given_up_on_ends_safely_and_the_script_runs_again),
        ON_A_POOL(threads_may_change_reload_and_read_it_at_once),
        ON_A_POOL(a_thread_may_fork_while_others_read_the_policy_and_use_an_attachment),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failed;
}
