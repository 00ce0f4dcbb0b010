/* Listeners through the C API, from several threads at once. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "cistern.h"

enum {
    READERS = 3,
    NOTIFICATIONS = 200,
    PATIENCE = 30
};

static int open_pool(void **state) {
    cistern_options *options = cistern_options_new();
    cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL);
    cistern_options_set(options, "acquire_timeout", "30", NULL);
    *state = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    return !*state;
}

static int close_pool(void **state) {
    bool closed = cistern_pool_close(*state, PATIENCE, NULL);
    cistern_pool_unref(*state);
    return !closed;
}

static void run(cistern_pool *pool, const char *sql) {
    cistern_result *result = cistern_query(pool, NULL, sql, NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
}

static cistern_listener *listen_to(cistern_pool *pool, const char *channel) {
    cistern_listener *listener = cistern_listener_new(pool, NULL);
    assert_non_null(listener);
    assert_true(cistern_listen(listener, &channel, 1, 0, NULL));
    return listener;
}

typedef struct {
    cistern_listener *listener;
    atomic_int seen[NOTIFICATIONS + 1], closed;
    cistern_signal *complete;
    atomic_int count;
} tally;

static void *read_until_closed(void *argument) {
    tally *tally = argument;
    cistern_error *error = NULL;
    for (cistern_notification *found; (found = cistern_listener_wait(tally->listener, PATIENCE, &error));) {
        tally->seen[strtol(found->payload, NULL, 10)]++;
        cistern_notification_free(found);
        if (++tally->count == NOTIFICATIONS)
            cistern_signal_raise(tally->complete);
    }
    tally->closed += cistern_error_code(error) == CISTERN_CLOSED;
    cistern_error_free(error);
    return NULL;
}

static void each_notification_reaches_one_reader_while_channels_change(void **state) {
    tally tally = {.listener = listen_to(*state, "work"), .complete = cistern_signal_new()};
    pthread_t readers[READERS];
    for (int i = 0; i < READERS; i++)
        assert_int_equal(pthread_create(&readers[i], NULL, read_until_closed, &tally), 0);
    for (int n = 1; n <= NOTIFICATIONS; n++) {
        char sql[64];
        snprintf(sql, sizeof sql, "notify work, '%d'", n);
        assert_true(cistern_listen(tally.listener, &(const char *){"other"}, 1, 0, NULL));
        cistern_unlisten(tally.listener, "other");
        run(*state, sql);
    }
    cistern_call *call = cistern_call_signal(tally.complete, PATIENCE, NULL);
    cistern_call_wait(call);
    cistern_call_free(call);
    assert_true(cistern_pool_close(*state, PATIENCE, NULL));
    for (int i = 0; i < READERS; i++)
        pthread_join(readers[i], NULL);
    for (int n = 1; n <= NOTIFICATIONS; n++)
        assert_int_equal(tally.seen[n], 1);
    assert_int_equal(tally.closed, READERS);
    cistern_listener_free(tally.listener);
    cistern_signal_unref(tally.complete);
}

static void a_killed_backend_gives_a_gap(void **state) {
    cistern_listener *listener = listen_to(*state, "killed");
    run(*state, "select pg_terminate_backend(pid) from pg_stat_activity "
                "where query = 'listen \"killed\"' and datname = current_database()");
    cistern_notification *found = cistern_listener_wait(listener, PATIENCE, NULL);
    assert_true(found && found->gap && !found->channel);
    cistern_notification_free(found);
    run(*state, "notify killed");
    cistern_call *call = cistern_call_notification(listener, PATIENCE, NULL);
    cistern_call_wait(call);
    assert_null(cistern_call_take_error(call));
    cistern_call_free(call);
    cistern_listener_free(listener);
}

static void calls_outlive_their_listener(void **state) {
    cistern_listener *listener = cistern_listener_new(*state, NULL);
    cistern_call_free(cistern_call_listen(listener, &(const char *){"abandoned"}, 1, 0, NULL));
    cistern_call *call = cistern_call_notification(listener, PATIENCE, NULL);
    cistern_listener_free(listener);
    cistern_call_wait(call);
    cistern_error *error = cistern_call_take_error(call);
    assert_int_equal(cistern_error_code(error), CISTERN_CLOSED);
    cistern_error_free(error);
    cistern_call_free(call);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(each_notification_reaches_one_reader_while_channels_change, open_pool,
                                        close_pool),
        cmocka_unit_test_setup_teardown(a_killed_backend_gives_a_gap, open_pool, close_pool),
        cmocka_unit_test_setup_teardown(calls_outlive_their_listener, open_pool, close_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
