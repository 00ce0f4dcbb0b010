/* Sockets that stay in a loop's poller while other threads use or close them. */
#include "pool_rig.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <unistd.h>

#include "loop/loop.h"

typedef struct {
    int ours, theirs;
    cs_polled polled;
    cs_source source;
    int reports;
    int poller; /* of the last thread to watch it */
    atomic_bool may_close;
} pair;

static void open_pair(pair *p) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    *p = (pair){.ours = ends[0], .theirs = ends[1]};
}

static void close_pair(pair *p) {
    close(p->ours);
    close(p->theirs);
    cs_polled_clear(&p->polled);
}

static void count_report(cs_source *source, unsigned causes) {
    CS_CONTAINER(source, pair, source)->reports += (causes & CS_SOURCE_SOCKET) != 0;
}

/* Watches for one turn, and leaves the socket in this thread's poller. */
static void *watch_once(void *argument) {
    pair *p = argument;
    p->poller = cistern_loop_fd(NULL);
    cs_source_add(cs_loop_current(NULL), &p->source, count_report);
    int failure = cs_source_watch(&p->source, p->ours, &p->polled, false, false);
    cistern_loop_run();
    cs_source_remove(&p->source);
    return failure ? p : NULL;
}

static void watch_on_new_thread(pair *p) {
    pthread_t thread;
    void *failed;
    assert_int_equal(pthread_create(&thread, NULL, watch_once, p), 0);
    pthread_join(thread, &failed);
    assert_null(failed);
}

static bool is_woken_by_input(const pair *p) {
    assert_int_equal(write(p->theirs, "x", 1), 1);
    return poll(&(struct pollfd){.fd = cistern_loop_fd(NULL), .events = POLLIN}, 1, 0) == 1;
}

TEST(reports_input_that_came_between_two_watches) {
    pair p;
    open_pair(&p);
    assert_null(watch_once(&p));
    assert_true(is_woken_by_input(&p));
    cistern_loop_run();
    assert_int_equal(p.reports, 0);
    assert_null(watch_once(&p));
    assert_int_equal(p.reports, 1);
    close_pair(&p);
}

TEST(is_not_woken_for_a_socket_that_another_loop_has_taken) {
    pair p;
    open_pair(&p);
    assert_null(watch_once(&p));
    watch_on_new_thread(&p);
    assert_false(is_woken_by_input(&p));
    assert_null(watch_once(&p));
    assert_int_equal(p.reports, 1);
    close_pair(&p);
}

TEST(frees_the_loop_of_an_ended_thread_with_its_last_socket) {
    pair p;
    open_pair(&p);
    cistern_loop_fd(NULL);
    watch_on_new_thread(&p);
    int poller = p.poller;
    assert_null(watch_once(&p));
    assert_int_equal(fcntl(poller, F_GETFD), -1);
    watch_on_new_thread(&p);
    close_pair(&p);
    assert_int_equal(fcntl(p.poller, F_GETFD), -1);
}

/* A relaxed flag orders nothing, so ThreadSanitizer reports any earlier use of the socket by the loop. */
static void *close_when_told(void *argument) {
    pair *p = argument;
    while (!atomic_load_explicit(&p->may_close, memory_order_relaxed))
        sched_yield();
    close(p->ours);
    return NULL;
}

TEST(leaves_alone_a_socket_that_another_thread_may_close) {
    pair p;
    open_pair(&p);
    assert_null(watch_once(&p));
    pthread_t closer;
    assert_int_equal(pthread_create(&closer, NULL, close_when_told, &p), 0);
    bool woken = is_woken_by_input(&p);
    cistern_loop_run();
    atomic_store_explicit(&p.may_close, true, memory_order_relaxed);
    pthread_join(closer, NULL);
    assert_true(woken);
    assert_int_equal(p.reports, 0);
    close(p.theirs);
    cs_polled_clear(&p.polled);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reports_input_that_came_between_two_watches),
        cmocka_unit_test(is_not_woken_for_a_socket_that_another_loop_has_taken),
        cmocka_unit_test(frees_the_loop_of_an_ended_thread_with_its_last_socket),
        cmocka_unit_test(leaves_alone_a_socket_that_another_thread_may_close),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
