/* A pool that stands in for a program's own connections: one attempt, dismissal, and giving up. */
#include "pool_rig.h"

static void dismiss_all(cs_time after) {
    for (cs_slot_state state = 0; state < CS_SLOT_CLOSING; state++)
        CS_EACH(link, cs_pool_slots(rig.pool, state))
            cs_pool_dismiss(rig.pool, CS_CONTAINER(link, cs_slot, link), rig.now + after);
    rig_settle();
}

static rig_caller *call_once(void) {
    cs_pool_try_once(rig.pool, rig.now);
    rig_settle();
    return rig_call(NULL, MS);
}

static void go_down(const char *options) {
    rig_start(options);
    rig.server = SERVER_REFUSES;
    rig_kill_connections();
    rig_call(NULL, MS);
    rig_run(3 * SECOND);
    assert_true(rig_stats()->down);
}

static int connects_in(cs_time duration) {
    int before = rig.connects;
    rig_run(duration);
    return rig.connects - before;
}

TEST(one_attempt_fails_at_once_and_is_not_repeated) {
    rig_start("min=0");
    rig.server = SERVER_REFUSES;
    for (int attempt = 1; attempt <= 3; attempt++) {
        rig_caller *caller = call_once();
        rig_run(2 * rig.connect_time);
        assert_int_equal(caller->code, CISTERN_UNAVAILABLE);
        rig_run(10 * SECOND);
        assert_int_equal(rig.connects, attempt);
    }
    rig.server = SERVER_UP;
    call_once();
    rig_run(2 * rig.connect_time);
    assert_int_equal(rig.served, 1);
}

TEST(one_attempt_does_not_wait_for_the_backoff) {
    go_down("min=0");
    rig.server = SERVER_UP;
    call_once();
    rig_run(2 * rig.connect_time);
    assert_int_equal(rig.served, 1);
}

TEST(after_a_connect_has_worked_callers_wait_out_a_restart) {
    rig_start("min=0 idle_timeout=1");
    call_once();
    rig_run(5 * SECOND);
    rig.server = SERVER_REFUSES;
    rig_call(NULL, MS);
    rig_run(500 * MS);
    rig.server = SERVER_UP;
    rig_run(2 * SECOND);
    assert_int_equal(rig.served, 2);
}

TEST(a_dismissed_connection_closes_unless_it_is_lent_first) {
    rig_start("min=0");
    rig_crowd(2, NULL, SECOND);
    rig_run(2 * SECOND);
    dismiss_all(20 * MS);
    rig_run(10 * MS);
    assert_int_equal(rig_stats()->idle, 2);
    rig_call(NULL, MS);
    int ticks = rig.ticks;
    rig_run(SECOND);
    assert_int_equal(rig_stats()->total, 1);
    assert_int_equal(rig.connects, 2);
    assert_in_range(rig.ticks - ticks, 1, 5);
}

TEST(a_dismissed_connect_serves_its_caller_or_else_closes) {
    rig_start("min=0");
    rig.connect_time = 100 * MS;
    rig_call(NULL, SECOND);
    rig_caller *leaver = rig_call(NULL, MS);
    dismiss_all(20 * MS);
    rig_leave(leaver);
    rig_run(2 * SECOND);
    assert_int_equal(rig.served, 1);
    assert_int_equal(rig.connects, 2);
    assert_int_equal(rig_stats()->total, 1);
}

TEST(only_old_and_dismissed_connections_close_early) {
    rig_start("min=0");
    cs_time before = rig.now;
    rig_call(NULL, MS);
    rig_run(SECOND);
    assert_false(cs_pool_close_dismissed(rig.pool, rig.now, rig.now));
    dismiss_all(20 * MS);
    assert_false(cs_pool_close_dismissed(rig.pool, before, rig.now));
    assert_true(cs_pool_close_dismissed(rig.pool, rig.now, rig.now));
    rig_settle();
    assert_int_equal(rig_stats()->idle, 0);
}

TEST(a_pool_gives_up_when_its_time_has_come_and_only_for_that_outage) {
    go_down("min=0 idle_timeout=1");
    cs_pool_give_up(rig.pool, rig.now + 5 * SECOND);
    rig_settle();
    assert_true(connects_in(5 * SECOND + 100 * MS) > 0);
    assert_int_equal(connects_in(60 * SECOND), 0);
    rig.server = SERVER_UP;
    rig_call(NULL, MS);
    rig_run(5 * SECOND);
    assert_int_equal(rig.served, 1);
    rig.server = SERVER_REFUSES;
    rig_call(NULL, MS);
    rig_run(60 * SECOND);
    assert_true(connects_in(5 * SECOND) > 0);
}

TEST(a_pool_with_a_min_never_gives_up) {
    go_down("min=1");
    cs_pool_give_up(rig.pool, rig.now);
    rig_settle();
    assert_in_range(connects_in(10 * SECOND), 5, 25);
    assert_true(rig_stats()->down);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(one_attempt_fails_at_once_and_is_not_repeated),
        RIG_TEST(one_attempt_does_not_wait_for_the_backoff),
        RIG_TEST(after_a_connect_has_worked_callers_wait_out_a_restart),
        RIG_TEST(a_dismissed_connection_closes_unless_it_is_lent_first),
        RIG_TEST(a_dismissed_connect_serves_its_caller_or_else_closes),
        RIG_TEST(only_old_and_dismissed_connections_close_early),
        RIG_TEST(a_pool_gives_up_when_its_time_has_come_and_only_for_that_outage),
        RIG_TEST(a_pool_with_a_min_never_gives_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
