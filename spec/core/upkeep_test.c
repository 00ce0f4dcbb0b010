/* Many pools in one process: what they share, and that none waits for another. */
#include <arpa/inet.h>
#include <dirent.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "api_kit.h"

enum {
    POOLS = 12
};

#define AWAIT(condition)                                                                                     \
    for (double deadline = cistern_now() + 60; !(condition); usleep(2000))                                   \
    assert_true(cistern_now() < deadline)

/* The entries of one of this process's folders for which `counts` holds. */
static int count(const char *folder, bool (*counts)(const char *entry)) {
    DIR *directory = opendir(folder);
    int found = 0;
    for (const struct dirent *entry; (entry = readdir(directory));)
        found += entry->d_name[0] != '.' && counts(entry->d_name);
    closedir(directory);
    return found;
}

static bool is_our_thread(const char *entry) {
    char path[320], name[16] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry);
    FILE *file = fopen(path, "r");
    if (!file)
        return false;
    bool is_ours = fgets(name, sizeof name, file) && strncmp(name, "cistern-", 8) == 0;
    fclose(file);
    return is_ours;
}

static bool is_bell_or_poller(const char *entry) {
    char path[320], target[32] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%s", entry);
    return readlink(path, target, sizeof target - 1) > 0 && strstr(target, "anon_inode:[event");
}

static int threads(void) {
    return count("/proc/self/task", is_our_thread);
}

static int descriptors(void) {
    return count("/proc/self/fd", is_bell_or_poller);
}

static void run(cistern_pool *pool, const char *sql) {
    cistern_result *result = cistern_query(pool, NULL, sql, NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
}

static cistern_pool *open_ready(void) {
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1", "acquire_timeout", "60"));
    assert_true(cistern_pool_wait_ready(pool, 60, NULL));
    return pool;
}

static void idle_pools_share_two_threads_and_two_descriptors_until_the_last_ends(void **state) {
    (void)state;
    assert_true(cistern_loop_fd(NULL) >= 0);
    int own = descriptors();
    cistern_pool *pools[POOLS];
    for (int i = 0; i < POOLS; i++)
        pools[i] = open_ready();
    AWAIT(threads() == 2 && descriptors() == own + 2);
    for (int i = 0; i < POOLS; i++) {
        run(pools[i], "select 1");
        close_pool(pools[i]);
    }
    AWAIT(threads() == 0 && descriptors() == own);
}

/* Each pool numbers its connections from 1. */
static void a_hang_up_reaches_only_its_own_pool(void **state) {
    (void)state;
    cistern_pool *first = open_ready(), *victim = open_ready(), *last = open_ready();
    cistern_connection_info info = {.size = sizeof info};
    assert_int_equal(cistern_pool_connections(victim, &info, 1), 1);
    char sql[64];
    snprintf(sql, sizeof sql, "select pg_terminate_backend(%d)", info.backend_pid);
    run(first, sql);
    AWAIT(stats_of(victim).closed_by[CISTERN_CLOSE_BROKEN] == 1 && stats_of(victim).idle == 1);
    assert_int_equal(stats_of(first).closed + stats_of(last).closed, 0);
    close_pool(first);
    close_pool(victim);
    close_pool(last);
}

static void *come_and_go(void *failed) {
    for (int i = 0; i < 100; i++) {
        cistern_options *options = cistern_options_new();
        cistern_options_set(options, "url", getenv("CISTERN_TEST_URL"), NULL);
        cistern_options_set(options, "min", "0", NULL);
        cistern_pool *pool = cistern_pool_new(options, NULL);
        *(atomic_int *)failed += !pool || !cistern_pool_close(pool, 60, NULL);
        cistern_pool_unref(pool);
        cistern_options_free(options);
    }
    return NULL;
}

static void a_pool_may_start_as_the_last_one_ends(void **state) {
    (void)state;
    atomic_int failed = 0;
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, come_and_go, &failed), 0);
    come_and_go(&failed);
    pthread_join(other, NULL);
    assert_int_equal(failed, 0);
    AWAIT(threads() == 0);
}

static atomic_int at_gate;
static atomic_bool gate_is_open;

static void wait_at_gate(void *context) {
    (void)context;
    for (at_gate++; !gate_is_open;)
        usleep(2000);
    at_gate--;
}

static void fetch_at_gate(void *context, cistern_pool *pool, uint64_t id) {
    wait_at_gate(context);
    cistern_pool_end_fetch(pool, id, NULL, "too late");
}

/* Whichever thread lets go of the pool last waits in its `release`, so this is not the test's own. */
static void *drop(void *pool) {
    cistern_pool_unref(pool);
    return NULL;
}

static void fetch_at_once(void *context, cistern_pool *pool, uint64_t id) {
    (void)context;
    cistern_pool_end_fetch(pool, id, NULL, "there are none");
}

static cistern_pool *open_with(const cistern_credentials_source *source) {
    cistern_options *options = OPTIONS("connect_timeout", "600");
    assert_true(cistern_options_set_credentials(options, source, NULL));
    return open_pool(options);
}

/* `host` gets a socket that takes connections and never answers. */
static cistern_pool *open_on_silent_host(int *host) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    *host = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(*host, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(*host, 8), 0);
    assert_int_equal(getsockname(*host, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    char url[64];
    snprintf(url, sizeof url, "postgres://nobody@127.0.0.1:%d/none", ntohs(address.sin_port));
    cistern_options *options = OPTIONS("url", url, "connect_timeout", "600");
    cistern_pool *pool = cistern_pool_new(options, NULL);
    cistern_options_free(options);
    assert_non_null(pool);
    return pool;
}

static void stuck_pools_hold_up_no_connect_cancel_expiry_or_close_of_another(void **state) {
    (void)state;
    int host;
    cistern_pool *silent = open_on_silent_host(&host);
    cistern_pool *fetching = open_with(&CISTERN_INIT(cistern_credentials_source, .fetch = fetch_at_gate));
    cistern_pool *freed =
        open_with(&CISTERN_INIT(cistern_credentials_source, .fetch = fetch_at_once, .release = wait_at_gate));
    pthread_t dropper;
    assert_int_equal(pthread_create(&dropper, NULL, drop, freed), 0);
    AWAIT(at_gate == 2 && stats_of(silent).connecting > 0);

    cistern_pool *pool = open_pool(OPTIONS("min", "0", "idle_timeout", "0.01", "acquire_timeout", "60"));
    cistern_view view = CISTERN_INIT(cistern_view, .query_timeout = 0.02);
    assert_null(cistern_query(pool, &view, "select pg_sleep(600)", NULL, 0, NULL));
    AWAIT(stats_of(pool).cancels > 0 && stats_of(pool).closed_by[CISTERN_CLOSE_IDLE] > 0);
    close_pool(pool);

    assert_int_equal(at_gate, 2);
    assert_true(stats_of(silent).connecting > 0);
    close_pool(silent);
    close(host);
    gate_is_open = true;
    pthread_join(dropper, NULL);
    AWAIT(at_gate == 0);
    close_pool(fetching);
    AWAIT(threads() == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(idle_pools_share_two_threads_and_two_descriptors_until_the_last_ends),
        cmocka_unit_test(a_hang_up_reaches_only_its_own_pool),
        cmocka_unit_test(a_pool_may_start_as_the_last_one_ends),
        cmocka_unit_test(stuck_pools_hold_up_no_connect_cancel_expiry_or_close_of_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
