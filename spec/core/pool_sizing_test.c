/* How many connections exist: growth, retirement, checks and outages. */
#include "pool_rig.h"

static cs_slot *first(cs_slot_state state) {
    return CS_CONTAINER(cs_pool_slots(rig.pool, state)->next, cs_slot, link);
}

static void steady_load(int per_millisecond, cs_time hold, cs_time duration) {
    for (cs_time end = rig.now + duration; rig.now < end; rig_run(MS))
        rig_crowd(per_millisecond, NULL, hold);
}

TEST(warms_min_at_the_first_tick) {
    rig_make("min=5", 1);
    rig_settle();
    assert_int_equal(rig.connects, 0);
    assert_false(cs_pool_ready(rig.pool));
    rig_run(10 * MS);
    assert_int_equal(rig_stats()->idle, 5);
    assert_true(cs_pool_ready(rig.pool) && rig_stats()->warmed);
}

TEST(a_short_burst_causes_no_connection_storm) {
    rig_start("min=5 max=50");
    rig.connect_time = 150 * MS;
    rig_crowd(50, NULL, 2 * MS);
    rig_run(SECOND);
    assert_int_equal(rig.served, 50);
    assert_in_range(rig.most_total, 5, 8);
}

TEST(lasting_demand_reaches_max_in_a_few_connect_times) {
    rig_start("min=5 max=50");
    rig.connect_time = 150 * MS;
    rig_crowd(80, NULL, FOREVER);
    rig_run(4 * rig.connect_time);
    assert_int_equal(rig_stats()->busy, 50);
    assert_int_equal(rig.most_total, 50);
}

TEST(a_raised_min_is_reached_in_a_few_connect_times) {
    rig_start("");
    assert_true(rig_decide("min=64"));
    rig_run(3 * rig.connect_time);
    assert_int_equal(rig_stats()->idle, 64);
}

TEST(spare_connections_age_out_and_min_stays_open) {
    rig_start("min=8 idle_timeout=1 max_lifetime=false");
    assert_true(rig_configure("min=2"));
    steady_load(1, MS / 2, 2 * SECOND);
    assert_int_equal(rig_stats()->total, 2);
    rig.ticks = 0;
    rig_run(3600 * SECOND);
    assert_int_equal(rig_stats()->opened, 8);
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_IDLE], 6);
    assert_in_range(rig.ticks, 0, 2);
}

TEST(lifetimes_end_spread_out) {
    rig_start("min=50 max=50 max_lifetime=10");
    uint64_t before = 0;
    for (int i = 0; i < 100; i++) {
        rig_run(100 * MS);
        assert_in_range(rig_stats()->closed - before, 0, 8);
        before = rig_stats()->closed;
    }
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_LIFETIME], 50);
    rig_run(100 * MS);
    assert_int_equal(rig_stats()->idle, 50);
}

TEST(those_kept_past_their_lifetime_retire_one_by_one) {
    rig_start("min=6 max=6 max_lifetime=100");
    cs_pool_hold(rig.pool, NULL, true, rig.now);
    rig_run(200 * SECOND);
    cs_pool_hold(rig.pool, NULL, false, rig.now);
    rig_run(SECOND / 2);
    for (uint64_t retired = 0; retired <= 6; retired++) {
        assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_LIFETIME], retired);
        rig_run(SECOND);
    }
    assert_int_equal(rig_stats()->idle, 6);
}

TEST(retires_after_max_uses) {
    rig_start("max=1 max_uses=3");
    rig_crowd(10, NULL, MS);
    rig_run(SECOND);
    assert_int_equal(rig.served, 10);
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_USES], 3);
}

TEST(shrinking_interrupts_nobody_and_growing_serves_waiters) {
    rig_start("min=5 max=5");
    rig_crowd(50, NULL, SECOND);
    assert_true(rig_configure("min=20 max=50"));
    rig_run(100 * MS);
    assert_int_equal(rig_stats()->busy, 50);
    assert_true(rig_configure("min=1 max=5"));
    assert_int_equal(rig_stats()->busy, 50);
    rig_run(2 * SECOND);
    assert_int_equal(rig_stats()->total, 5);
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_RESIZE], 45);
}

TEST(checks_one_stale_connection_for_each_waiter) {
    rig_start("min=10 check_after=1");
    rig_run(2 * SECOND);
    rig_crowd(2, NULL, 10 * MS);
    rig_run(5 * MS);
    assert_int_equal(rig.served, 2);
    assert_int_equal(rig.checks, 2);
    assert_int_equal(rig.connects, 10);
}

TEST(a_check_does_not_reset_the_idle_age) {
    rig_start("min=4 idle_timeout=10");
    assert_true(rig_configure("min=0"));
    rig_run(9 * SECOND);
    cs_pool_condemn(rig.pool, first(CS_SLOT_IDLE), CISTERN_CLOSE_BROKEN, rig.now);
    rig_settle();
    assert_int_equal(rig.checks, 3);
    rig_run(SECOND + 10 * MS);
    assert_int_equal(rig_stats()->total, 0);
}

TEST(frozen_connections_are_checked_together) {
    rig_start("min=20 max=20 check_after=1 connect_timeout=1");
    rig_run(2 * SECOND);
    rig.server = SERVER_FROZEN;
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(300 * MS);
    assert_int_equal(rig.checks, 20);
    rig.server = SERVER_UP;
    rig_run(800 * MS);
    assert_int_equal(caller->state, CALLER_DONE);
    assert_int_equal(caller->code, CISTERN_OK);
}

TEST(a_slot_being_cleaned_is_waited_for_unless_it_is_slow) {
    rig_start("min=1");
    for (int connects = 1; connects <= 2; connects++) {
        rig_caller *dirty = rig_call(NULL, FOREVER);
        dirty->dirty = true;
        rig_leave(dirty);
        const rig_caller *next = rig_call(NULL, MS);
        rig_run(200 * MS);
        assert_int_equal(next->state, CALLER_DONE);
        assert_int_equal(rig.connects, connects);
        rig.cleanup_time = 3 * SECOND;
    }
}

TEST(a_connection_found_dead_is_replaced_unseen) {
    rig_start("min=3 max=3");
    rig.sees_death = true;
    rig_kill_connections();
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(50 * MS);
    assert_true(caller->slot_id > 3);
    assert_int_equal(rig_stats()->acquired, 1);
    assert_int_equal(rig_stats()->idle, 3);
}

TEST(queues_through_a_quick_restart_and_fails_fast_in_a_long_outage) {
    rig_make("min=0", 1);
    rig.server = SERVER_REFUSES;
    const rig_caller *early = rig_call(NULL, MS);
    rig_run(1900 * MS);
    assert_int_equal(early->state, CALLER_WAITING);
    rig_run(200 * MS);
    assert_int_equal(early->code, CISTERN_UNAVAILABLE);
    assert_contains(early->message, "connection refused");
    assert_int_equal(rig_call(NULL, MS)->code, CISTERN_UNAVAILABLE);

    rig.connects = 0;
    rig_run(600 * SECOND);
    assert_in_range(rig.connects, 600, 1200);
    assert_int_equal(rig.events[CISTERN_EVENT_DOWN], 1);
    rig.server = SERVER_UP;
    rig_run(SECOND + 2 * rig.connect_time);
    assert_int_equal(rig.events[CISTERN_EVENT_UP], 1);
    assert_int_equal(rig_call(NULL, MS)->state, CALLER_HOLDING);
}

TEST(a_full_server_is_not_down_while_connections_work) {
    rig_start("min=1 acquire_timeout=4 max_lifetime=1");
    rig.server = SERVER_REFUSES;
    rig_call(NULL, 4500 * MS);
    const rig_caller *second = rig_call(NULL, MS);
    rig_run(SECOND);
    const rig_caller *third = rig_call(NULL, MS);
    rig_run(4 * SECOND);
    assert_int_equal(second->code, CISTERN_TIMEOUT);
    assert_contains(second->message, "1 busy");
    assert_contains(second->message, "last connect error: connection refused");
    assert_int_equal(third->slot_id, 1); /* past its lifetime, but the only one there is */
    assert_int_equal(rig.events[CISTERN_EVENT_DOWN], 0);
}

TEST(a_silent_server_is_unavailable_and_a_stuck_connect_holds_up_nobody) {
    rig_make("min=0 acquire_timeout=0.5 connect_timeout=30", 1);
    rig.server = SERVER_FROZEN;
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(900 * MS);
    assert_int_equal(caller->code, CISTERN_UNAVAILABLE);
    rig.server = SERVER_UP;
    caller = rig_call(NULL, MS);
    rig_run(200 * MS);
    assert_int_equal(caller->slot_id, 2);
}

TEST(a_pause_holds_callers_through_an_outage) {
    rig_start("min=2 acquire_timeout=10");
    cs_pool_pause(rig.pool, true, rig.now);
    rig.server = SERVER_REFUSES;
    rig_kill_connections();
    cs_pool_condemn(rig.pool, first(CS_SLOT_IDLE), CISTERN_CLOSE_BROKEN, rig.now);
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(5 * SECOND);
    rig.server = SERVER_UP;
    cs_pool_pause(rig.pool, false, rig.now);
    rig_settle();
    rig_run(50 * MS);
    assert_int_not_equal(caller->slot_id, 0);
}

TEST(a_probe_may_pass_max_but_not_limit) {
    rig_start("min=2 max=2 limit=3");
    rig_crowd(2, NULL, SECOND);
    rig.server = SERVER_REFUSES;
    cs_pool_probe(rig.pool, rig.now);
    rig_settle();
    assert_true(first(CS_SLOT_CONNECTING)->probe);
    rig_run(100 * MS);
    assert_int_equal(rig.connects, 3);
    assert_true(rig_configure("limit=2"));
    cs_pool_probe(rig.pool, rig.now);
    rig_settle();
    assert_int_equal(rig.connects, 3);
    rig_run(905 * MS);
    assert_true(first(CS_SLOT_CONNECTING)->probe);
}

TEST(renewal_keeps_a_steady_pace) {
    rig_start("min=9");
    cs_pool_replace_all(rig.pool, first(CS_SLOT_IDLE), rig.now);
    for (int i = 0; i < 300; i++) {
        rig_run(10 * MS);
        assert_in_range(rig_stats()->idle, 8, 9);
    }
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_RECONFIGURED], 8);
}

TEST(outside_sessions_count_toward_limit) {
    rig_start("min=3 max=3 limit=3");
    assert_true(cs_pool_add_outside(rig.pool, 2, rig.now));
    assert_false(cs_pool_add_outside(rig.pool, 1, rig.now));
    assert_false(cs_pool_outside_fits(rig.pool));
    rig_settle();
    rig_run(10 * MS);
    assert_true(cs_pool_outside_fits(rig.pool));
    assert_int_equal(rig_stats()->total, 1);
}

TEST(without_a_share_only_housekeeping_gets_a_connection) {
    rig_make("", 1);
    cs_pool_set_fleet(rig.pool, &(cs_fleet){.members = 9}, "joining", rig.now);
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(SECOND);
    assert_int_equal(rig.connects, 0);
    rig_caller *asker = rig_caller_new(NULL, MS);
    asker->waiter.internal = true;
    rig_ask(asker);
    rig_run(5 * SECOND);
    assert_int_equal(asker->slot_id, 1);
    assert_int_equal(rig_stats()->total, 0);
    assert_contains(caller->message, "budget");
}

TEST(closing_serves_those_who_wait_and_refuses_the_rest) {
    rig_start("max=2");
    rig_crowd(6, NULL, 10 * MS);
    cs_pool_close(rig.pool, false, rig.now);
    assert_int_equal(rig_call(NULL, MS)->code, CISTERN_CLOSED);
    rig_run(15 * MS);
    cs_pool_close(rig.pool, true, rig.now);
    rig_settle();
    rig_run(15 * MS);
    assert_int_equal(rig.served, 4);
    assert_int_equal(rig.refused[CISTERN_CLOSED], 3);
    assert_int_equal(rig_stats()->closed_by[CISTERN_CLOSE_POOL_CLOSED], 2);
}

TEST(a_transient_pool_keeps_nothing_and_does_not_retry) {
    rig_make("min=5", 1);
    cs_pool_set_transient(rig.pool, true, rig.now);
    rig_call(NULL, MS);
    rig_run(100 * MS);
    assert_int_equal(rig_stats()->opened, 1);
    assert_int_equal(rig_stats()->total, 0);
    rig.server = SERVER_REFUSES;
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(rig.connect_time);
    assert_int_equal(caller->code, CISTERN_UNAVAILABLE);
}

TEST(a_forked_child_starts_afresh_with_the_same_settings) {
    rig_start("min=1 max=1 a:max=1");
    assert_true(rig_decide("max=3"));
    rig_call("a", MS);
    rig_run(10 * MS);
    cs_slot *parents = first(CS_SLOT_IDLE);
    cs_pool_forget(rig.pool, 2, rig.now);
    free(parents);
    assert_int_equal(rig_stats()->total + (int64_t)rig_stats()->acquired, 0);
    rig_crowd(2, "a", FOREVER);
    rig_run(100 * MS);
    assert_int_equal(rig_stats()->max, 3);
    assert_int_equal(rig_stats()->busy, 1);
}

TEST(a_sample_describes_its_interval) {
    rig_start("min=10");
    steady_load(1, 4 * MS, 100 * MS);
    cistern_stats before = *rig_stats();
    steady_load(1, 4 * MS, SECOND);
    cistern_sample sample = CISTERN_INIT(cistern_sample, .interval = 0);
    cistern_sample_between(&before, rig_stats(), &sample);
    assert_float_equal(sample.interval, 1, 1e-6);
    assert_float_equal(sample.arrival_rate, 1000, 1);
    assert_float_equal(sample.throughput, 1000, 1);
    assert_float_equal(sample.utilization, 0.4, 1e-3);
    assert_float_equal(sample.hold_mean, 0.004, 1e-6);
    assert_float_equal(sample.wait_p99, 0, 1e-9);
    assert_string_equal(cistern_close_reason_name(CISTERN_CLOSE_POOL_CLOSED), "pool_closed");
    assert_null(cistern_close_reason_name(CISTERN_CLOSE_POOL_CLOSED + 1));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(warms_min_at_the_first_tick),
        RIG_TEST(a_short_burst_causes_no_connection_storm),
        RIG_TEST(lasting_demand_reaches_max_in_a_few_connect_times),
        RIG_TEST(a_raised_min_is_reached_in_a_few_connect_times),
        RIG_TEST(spare_connections_age_out_and_min_stays_open),
        RIG_TEST(lifetimes_end_spread_out),
        RIG_TEST(those_kept_past_their_lifetime_retire_one_by_one),
        RIG_TEST(retires_after_max_uses),
        RIG_TEST(shrinking_interrupts_nobody_and_growing_serves_waiters),
        RIG_TEST(checks_one_stale_connection_for_each_waiter),
        RIG_TEST(a_check_does_not_reset_the_idle_age),
        RIG_TEST(frozen_connections_are_checked_together),
        RIG_TEST(a_slot_being_cleaned_is_waited_for_unless_it_is_slow),
        RIG_TEST(a_connection_found_dead_is_replaced_unseen),
        RIG_TEST(queues_through_a_quick_restart_and_fails_fast_in_a_long_outage),
        RIG_TEST(a_full_server_is_not_down_while_connections_work),
        RIG_TEST(a_silent_server_is_unavailable_and_a_stuck_connect_holds_up_nobody),
        RIG_TEST(a_pause_holds_callers_through_an_outage),
        RIG_TEST(a_probe_may_pass_max_but_not_limit),
        RIG_TEST(renewal_keeps_a_steady_pace),
        RIG_TEST(outside_sessions_count_toward_limit),
        RIG_TEST(without_a_share_only_housekeeping_gets_a_connection),
        RIG_TEST(closing_serves_those_who_wait_and_refuses_the_rest),
        RIG_TEST(a_transient_pool_keeps_nothing_and_does_not_retry),
        RIG_TEST(a_forked_child_starts_afresh_with_the_same_settings),
        RIG_TEST(a_sample_describes_its_interval),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
