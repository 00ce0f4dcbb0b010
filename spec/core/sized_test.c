/* Callers that were built against shorter structs. Each ends at a page that cannot be touched, and is tried
 * at every length that it could have had. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api_kit.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define EACH_SIZE(size, type, least) for (size_t size = (least); size <= sizeof(type); size += sizeof(size_t))

enum {
    ROOM = 1 << 16
};

/* `count` entries of `size` bytes, which last until the next call with that `slot`. */
static void *cut(int slot, const void *whole, size_t size, size_t count) {
    static char *rooms[3];
    if (!rooms[slot]) {
        rooms[slot] =
            mmap(NULL, 2 * (size_t)ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_int_equal(mprotect(rooms[slot] + ROOM, ROOM, PROT_NONE), 0);
    }
    char *start = memset(rooms[slot] + ROOM - size * count, 0, size * count);
    if (whole)
        memcpy(start, whole, size);
    return memcpy(start, &size, sizeof size);
}

static cistern_error *count_run(void *counter) {
    ++*(int *)counter;
    return NULL;
}

static void count_event(void *counter, const cistern_workers_event *event) {
    (void)event;
    ++*(_Atomic int *)counter;
}

static void finish(cistern_workers *workers) {
    cistern_workers_shutdown(workers, 0);
    assert_true(cistern_workers_wait(workers, 60, NULL));
    cistern_workers_unref(workers);
}

TEST(settings_that_a_caller_lacks_keep_their_values) {
    EACH_SIZE(size, cistern_workers_settings, offsetof(cistern_workers_settings, limit)) {
        cistern_workers_settings *settings = cut(0, NULL, size, 1), whole = {.size = sizeof whole};
        cistern_workers_preset(CISTERN_PRESET_CACHED, settings);
        assert_int_equal(settings->size, size);
        cistern_workers *workers = cistern_workers_new("old", settings, NULL, NULL);
        assert_non_null(workers);
        cistern_workers_configured(workers, &whole);
        assert_true(whole.max == 1024 && whole.queue == 65536 && whole.submit_timeout == 5);

        whole.on_full = CISTERN_WAIT;
        assert_true(cistern_workers_configure(workers, &whole, NULL));
        cistern_workers_configured(workers, settings);
        assert_int_equal(settings->size, size);
        settings->max = 3;
        assert_true(cistern_workers_configure(workers, settings, NULL));
        cistern_workers_configured(workers, &whole);
        assert_true(whole.max == 3 && whole.on_full == CISTERN_WAIT);
        finish(workers);
    }
}

TEST(tasks_hooks_and_statistics_of_workers) {
    int runs = 0, expected = 0;
    cistern_workers_settings single = {.size = sizeof single};
    cistern_workers_preset(CISTERN_PRESET_SINGLE, &single);
    EACH_SIZE(hooks_size, cistern_workers_hooks, sizeof(size_t)) {
        _Atomic int events = 0;
        cistern_workers_hooks hooks = {
            .context = (void *)&events, .mask = 1 << CISTERN_WORKERS_TASK_END, .event = count_event};
        cistern_workers *workers = cistern_workers_new("old", &single, cut(0, &hooks, hooks_size, 1), NULL);
        int before = expected;
        EACH_SIZE(size, cistern_task, offsetof(cistern_task, release)) {
            const cistern_task *task = cut(1, &(cistern_task){.run = count_run, .argument = &runs}, size, 1);
            assert_true(cistern_workers_execute(workers, task, NULL));
            cistern_future *future = cistern_workers_submit(workers, task, NULL);
            assert_true(cistern_future_wait(future, 60, NULL));
            cistern_future_unref(future);
            assert_int_equal(runs, expected += 2);
        }
        EACH_SIZE(size, cistern_workers_stats, offsetof(cistern_workers_stats, limit)) {
            cistern_workers_stats *stats = cut(1, NULL, size, 1);
            cistern_workers_read_stats(workers, stats);
            assert_true(stats->size == size && stats->max == 1);
        }
        finish(workers);
        assert_int_equal(events, hooks_size > offsetof(cistern_workers_hooks, event) ? expected - before : 0);
    }
}

static void finish_call(cistern_call *call) {
    assert_non_null(call);
    cistern_call_wait(call);
    assert_null(cistern_call_take_error(call));
    cistern_call_free(call);
}

TEST(what_a_pool_reads) {
    cistern_pool *pool = open_pool(OPTIONS("min", "0", "max", "1", "acquire_timeout", "60"));
    EACH_SIZE(view_size, cistern_view, sizeof(size_t)) {
        const cistern_view *view = cut(0, NULL, view_size, 1);
        EACH_SIZE(size, cistern_request, offsetof(cistern_request, sql_length)) {
            const cistern_request *request =
                cut(1, &(cistern_request){.verb = CISTERN_QUERY, .sql = "select 1"}, size, 1);
            finish_call(cistern_call_pool(pool, view, request, NULL));
            cistern_conn *conn = cistern_acquire(pool, view, NULL);
            finish_call(cistern_call_conn(conn, view, request, NULL));
            cistern_release(conn);
        }
    }
    EACH_SIZE(size, cistern_kill, offsetof(cistern_kill, client))
    assert_int_equal(cistern_pool_kill(pool, cut(0, &(cistern_kill){.id = 999}, size, 1)), 0);
    EACH_SIZE(size, cistern_attachment, offsetof(cistern_attachment, context))
    assert_true(cistern_pool_attach(pool, cut(0, &(cistern_attachment){.kind = "old"}, size, 1), NULL));
    close_pool(pool);
}

TEST(what_a_pool_writes) {
    cistern_pool *pool = open_pool(OPTIONS("min", "2", "max", "2", "acquire_timeout", "60"));
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    cistern_result_free(
        cistern_query(pool, &CISTERN_INIT(cistern_view, .client = "a"), "select 1", NULL, 0, NULL));
    cistern_result_free(
        cistern_query(pool, &CISTERN_INIT(cistern_view, .client = "b"), "select 2", NULL, 0, NULL));
    EACH_SIZE(size, cistern_client_info, sizeof(size_t))
    assert_true(cistern_pool_clients(pool, cut(0, NULL, size, 2), 2) >= 2);
    EACH_SIZE(size, cistern_connection_info, sizeof(size_t))
    assert_int_equal(cistern_pool_connections(pool, cut(0, NULL, size, 2), 2), 2);
    EACH_SIZE(size, cistern_statement_info, sizeof(size_t))
    assert_int_equal(cistern_pool_statements(pool, cut(0, NULL, size, 2), 2), 2);
    EACH_SIZE(size, cistern_stats, offsetof(cistern_stats, limit)) {
        cistern_stats *before = cut(0, NULL, size, 1), *after = cut(1, NULL, size, 1);
        cistern_pool_stats(pool, before);
        cistern_pool_stats(pool, after);
        assert_true(after->size == size && after->max == 2);
        EACH_SIZE(sample_size, cistern_sample, offsetof(cistern_sample, arrival_rate)) {
            cistern_sample *sample = cut(2, NULL, sample_size, 1);
            cistern_sample_between(before, after, sample);
            assert_true(sample->size == sample_size && sample->interval >= 0);
        }
    }
    close_pool(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(settings_that_a_caller_lacks_keep_their_values),
        cmocka_unit_test(tasks_hooks_and_statistics_of_workers),
        cmocka_unit_test(what_a_pool_reads),
        cmocka_unit_test(what_a_pool_writes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
