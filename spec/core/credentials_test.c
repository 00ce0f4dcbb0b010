/* Credentials through the C API, while threads query and the password changes. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api_kit.h"

enum {
    THREADS = 3,
    ROTATIONS = 4
};

typedef struct {
    cistern_pool *admin, *pool;
    char role[32];
    pthread_mutex_t lock; /* held from a change of the password until `version` has followed */
    int version;
    atomic_int fetches, released, served, failed, own_code;
    atomic_bool done, first_hangs, first_returned;
} store;

static void run(cistern_pool *pool, const char *sql) {
    cistern_result *result = cistern_query(pool, NULL, sql, NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
}

static void rotate(store *store) {
    char sql[128];
    pthread_mutex_lock(&store->lock);
    snprintf(sql, sizeof sql, "alter role %s password 'secret-%d'", store->role, ++store->version);
    run(store->admin, sql);
    pthread_mutex_unlock(&store->lock);
}

static void await(atomic_int *counter, int least) {
    for (double deadline = cistern_now() + 60; *counter < least; usleep(1000))
        assert_true(cistern_now() < deadline);
}

static void fetch(void *context, cistern_pool *pool, uint64_t id) {
    store *store = context;
    char password[32] = "stale";
    bool hangs = ++store->fetches == 1 && store->first_hangs;
    while (hangs && store->first_hangs)
        usleep(1000);
    cistern_error *error = NULL;
    cistern_result_free(cistern_query(pool, NULL, "select 1", NULL, 0, &error));
    store->own_code = (int)cistern_error_code(error);
    cistern_error_free(error);
    cistern_result_free(cistern_query(store->admin, NULL, "select 1", NULL, 0, NULL));
    pthread_mutex_lock(&store->lock);
    if (!hangs)
        snprintf(password, sizeof password, "secret-%d", store->version);
    pthread_mutex_unlock(&store->lock);
    cistern_pool_end_fetch(
        pool, id, &CISTERN_INIT(cistern_credentials, .user = store->role, .password = password), NULL);
    if (hangs)
        store->first_returned = true;
}

static void release(void *context) {
    ((store *)context)->released++;
}

static int set_up(void **state) {
    static int serial;
    store *store = *state = calloc(1, sizeof *store);
    char sql[128];
    pthread_mutex_init(&store->lock, NULL);
    store->admin = open_pool(OPTIONS("acquire_timeout", "60"));
    snprintf(store->role, sizeof store->role, "rotating_%d_%d", getpid(), ++serial);
    snprintf(sql, sizeof sql, "create role %s login", store->role);
    run(store->admin, sql);
    rotate(store);
    return 0;
}

static int tear_down(void **state) {
    store *store = *state;
    close_pool(store->admin);
    free(store);
    return 0;
}

static void open_with_source(store *store, cistern_options *options) {
    assert_true(cistern_options_set(options, "acquire_timeout", "60", NULL));
    assert_true(cistern_options_set_credentials(
        options,
        &CISTERN_INIT(cistern_credentials_source, .fetch = fetch, .context = store, .release = release),
        NULL));
    store->pool = open_pool(options);
}

static void close_and_await_release(store *store) {
    close_pool(store->pool);
    await(&store->released, 1);
    assert_int_equal(store->released, 1);
}

static void *query_until_done(void *argument) {
    store *store = argument;
    while (!store->done) {
        cistern_result *result = cistern_query(store->pool, NULL, "select 1", NULL, 0, NULL);
        ++*(result ? &store->served : &store->failed);
        cistern_result_free(result);
    }
    return NULL;
}

static void no_query_fails_while_the_password_changes(void **state) {
    store *store = *state;
    open_with_source(store, OPTIONS("max_uses", "2"));
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, query_until_done, store);
    for (int i = 0; i < ROTATIONS; i++) {
        await(&store->served, store->served + 10);
        int fetches = store->fetches;
        rotate(store);
        await(&store->fetches, fetches + 1);
    }
    store->done = true;
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(store->failed, 0);
    assert_int_equal(store->own_code, CISTERN_INVALID);
    assert_int_equal(stats_of(store->pool).connect_errors, 0);
    close_and_await_release(store);
}

static void a_fetch_that_hangs_stops_neither_the_next_nor_the_close(void **state) {
    store *store = *state;
    store->first_hangs = true;
    open_with_source(store, OPTIONS("connect_timeout", "0.2"));
    await(&store->fetches, 1);
    cistern_options *patient = OPTIONS("connect_timeout", "60");
    assert_true(cistern_pool_configure(store->pool, patient, NULL));
    cistern_options_free(patient);
    run(store->pool, "select 1");
    assert_true(stats_of(store->pool).credentials_errors > 0);
    close_pool(store->pool);
    assert_int_equal(store->released, 0);
    store->first_hangs = false;
    await(&store->released, 1);
    assert_true(store->first_returned);
}

static void a_master_fetches_only_for_a_connect(void **state) {
    store *store = *state;
    cistern_defer_threads(true);
    open_with_source(store, cistern_options_new());
    assert_int_equal(store->fetches, 0);
    run(store->pool, "select 1");
    rotate(store);
    run(store->pool, "select 1");
    assert_int_equal(store->fetches, 2);
    close_and_await_release(store);
    cistern_defer_threads(false);
}

static uint64_t await_fetch(cistern_pool *pool, cistern_signal *due) {
    for (;;) {
        cistern_signal_lower(due);
        uint64_t id = cistern_pool_begin_fetch(pool);
        if (id)
            return id;
        cistern_call *call = cistern_call_signal(due, 60, NULL);
        cistern_call_wait(call);
        assert_null(cistern_call_take_error(call));
        cistern_call_free(call);
    }
}

static void a_host_fetches_when_signalled_and_late_answers_are_dropped(void **state) {
    store *store = *state;
    cistern_signal *due = cistern_signal_new();
    cistern_options *options =
        OPTIONS("acquire_timeout", "60", "connect_timeout", "60", "password", "static");
    assert_false(cistern_options_set_credentials(options, &CISTERN_INIT(cistern_credentials_source), NULL));
    assert_true(cistern_options_set_credentials(options,
                                                &CISTERN_INIT(cistern_credentials_source, .due = due), NULL));
    cistern_pool *pool = open_pool(options);
    uint64_t first = await_fetch(pool, due);
    assert_int_equal(cistern_pool_begin_fetch(pool), 0);
    cistern_pool_end_fetch(pool, first, NULL, "not static!");
    assert_string_equal(stats_of(pool).credentials_error, "cannot fetch the credentials: not ***!");
    cistern_credentials right =
        CISTERN_INIT(cistern_credentials, .user = store->role, .password = "secret-1");
    cistern_pool_end_fetch(pool, await_fetch(pool, due), &right, NULL);
    cistern_pool_end_fetch(pool, first,
                           &CISTERN_INIT(cistern_credentials, .user = store->role, .password = "old"), NULL);
    run(pool, "select 1");
    assert_int_equal(stats_of(pool).credentials_fetches, 2);
    close_pool(pool);
    cistern_signal_unref(due);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(no_query_fails_while_the_password_changes),
        TEST(a_fetch_that_hangs_stops_neither_the_next_nor_the_close),
        TEST(a_master_fetches_only_for_a_connect),
        TEST(a_host_fetches_when_signalled_and_late_answers_are_dropped),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
