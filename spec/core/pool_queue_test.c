/* Who gets a connection: order, overload and client rules. */
#include "pool_rig.h"

TEST(serves_in_order_of_arrival) {
    rig_start("max=1 a:max=5");
    const rig_caller *callers[9];
    static const char *const names[] = {"a", "b", NULL};
    for (int i = 0; i < 9; i++)
        callers[i] = rig_call(names[i % 3], MS);
    rig_run(SECOND);
    for (int i = 1; i < 9; i++)
        assert_int_equal(callers[i]->answered - callers[i - 1]->answered, MS);
}

TEST(lends_the_most_recently_used) {
    rig_start("min=3");
    rig_call(NULL, MS);
    const rig_caller *last = rig_call(NULL, 2 * MS);
    rig_run(10 * MS);
    assert_int_equal(rig_call(NULL, MS)->slot_id, last->slot_id);
}

TEST(runs_up_to_max_queues_up_to_max_waiting_and_refuses_the_rest) {
    rig_make("min=0 max=3 max_waiting=4", 1);
    rig_crowd(7, NULL, 100 * MS);
    const rig_caller *extra = rig_call(NULL, MS);
    assert_int_equal(extra->code, CISTERN_OVERLOADED);
    assert_true(extra->retry_after > 0);
    rig_run(SECOND);
    assert_int_equal(rig.served, 7);
    assert_int_equal(rig_stats()->rejected, 1);
    assert_contains(rig.last_event[CISTERN_EVENT_REJECTED], "code=overloaded");
}

TEST(a_timeout_reports_the_counts) {
    rig_start("max=1 acquire_timeout=100ms");
    rig_call(NULL, FOREVER);
    for (int i = 0; i < 30; i++) {
        rig_crowd(1, NULL, MS);
        rig_run(50 * MS);
    }
    rig_run(SECOND);
    assert_int_equal(rig_stats()->timeouts, 30);
    assert_contains(rig.last_event[CISTERN_EVENT_TIMEOUT], "after 100 ms waiting for a connection (1 busy");
}

TEST(lasting_overload_is_refused_early_and_throughput_holds) {
    rig_start("min=4 max=4 acquire_timeout=200ms");
    for (int i = 0; i < 4000; i++) {
        if (i == 1000)
            rig.served = rig.refused[CISTERN_TIMEOUT] = 0;
        rig_crowd(2, NULL, 10 * MS);
        rig_run(MS);
    }
    assert_in_range(rig.served, 1195, 1205);
    assert_int_equal(rig.refused[CISTERN_TIMEOUT], 0);
    assert_in_range(rig_stats()->waiting, 40, 80);
    rig_caller *patient = rig_caller_new(NULL, MS);
    patient->waiter.deadline = rig.now + SECOND;
    assert_int_equal(rig_ask(patient)->state, CALLER_WAITING);
}

TEST(heavy_overload_does_not_fill_the_queue_in_waves) {
    rig_start("min=1 max=1 acquire_timeout=500ms");
    for (int i = 0; i < 4000; i++) {
        if (i == 1200)
            rig.refused[CISTERN_TIMEOUT] = 0;
        rig_crowd(1, NULL, 20 * MS);
        rig_run(MS);
    }
    assert_int_equal(rig.refused[CISTERN_TIMEOUT], 0);
}

TEST(a_burst_that_can_be_served_in_time_is_never_refused) {
    rig_start("min=4 max=4");
    rig_crowd(1000, NULL, 10 * MS);
    for (int i = 0; i < 200; i++) {
        rig_crowd(1, NULL, 10 * MS);
        rig_run(20 * MS);
    }
    assert_int_equal(rig_stats()->rejected + rig_stats()->timeouts, 0);
}

TEST(a_client_at_its_cap_blocks_nobody) {
    rig_start("min=4 max=4 max_waiting=5 reports:max=1");
    rig_crowd(20, "reports", FOREVER);
    assert_int_equal(rig_stats()->waiting, 5);
    rig_crowd(3, "web", 10 * MS);
    const rig_caller *queued = rig_call("web", MS);
    rig_run(20 * MS);
    assert_int_not_equal(queued->slot_id, 0);
    rig_run(5 * SECOND);
    assert_contains(rig.last_event[CISTERN_EVENT_TIMEOUT], "client \"reports\" is at the max of 1");
}

TEST(a_range_shares_its_cap_and_the_default_rule_caps_each_client) {
    rig_start("min=10 10.2.0.0/16:max=2 *:max=1");
    static const char *const names[] = {"10.2.0.1", "10.2.0.2", "10.2.0.3", "a", "a", "b", NULL, NULL};
    for (size_t i = 0; i < CS_COUNT(names); i++)
        rig_call(names[i], FOREVER);
    assert_int_equal(rig_stats()->busy, 5);
    assert_true(rig_configure("10.2.0.0/16:max=1 10.2.0.0/16:shared=false *:max=4 *:shared=true"));
    assert_int_equal(rig_stats()->busy, 7);
}

TEST(a_reserve_is_kept_open_and_free) {
    rig_start("min=0 max=6 checkout:reserve=2");
    assert_int_equal(rig_stats()->idle, 2);
    rig_crowd(20, "browse", FOREVER);
    rig_run(100 * MS);
    assert_int_equal(rig_stats()->busy, 4);
    assert_int_equal(rig_call("checkout", FOREVER)->state, CALLER_HOLDING);
    assert_int_equal(rig_call("checkout", FOREVER)->state, CALLER_HOLDING);
    assert_int_equal(rig_call("checkout", FOREVER)->state, CALLER_WAITING);
}

TEST(a_reserve_that_no_longer_fits_is_cut_and_reported) {
    rig_start("max=6 checkout:reserve=4");
    assert_true(rig_decide("max=3"));
    assert_contains(rig.last_event[CISTERN_EVENT_RESIZE], "reserve_cut=2");
    rig_crowd(3, "browse", FOREVER);
    assert_int_equal(rig.served, 1);
}

TEST(priority_goes_first_but_starves_nobody) {
    rig_start("max=1 vip:priority=10");
    rig_call(NULL, MS);
    const rig_caller *plain = rig_call(NULL, MS);
    cs_time start = rig.now;
    rig_crowd(20, "vip", 10 * MS);
    for (int i = 0; i < 200; i++) {
        rig_crowd(1, "vip", 10 * MS);
        rig_run(10 * MS);
    }
    assert_in_range(plain->answered - start, SECOND, SECOND + 100 * MS);
    assert_int_equal(plain->code, CISTERN_OK);
}

TEST(a_full_queue_makes_room_for_a_higher_priority) {
    rig_start("max=1 max_waiting=3 vip:priority=1");
    rig_crowd(3, NULL, MS);
    const rig_caller *newest = rig_call(NULL, MS);
    assert_int_equal(rig_call("vip", MS)->state, CALLER_WAITING);
    assert_int_equal(newest->code, CISTERN_OVERLOADED);
    assert_int_equal(rig_call(NULL, MS)->code, CISTERN_OVERLOADED);
}

TEST(a_violation_is_logged_refused_or_punished_as_the_rule_says) {
    rig_start("min=10 a:max=1 a:on_violation=log b:max=1 b:on_violation=refuse c:max=2 c:on_violation=revoke "
              "d:max=1 d:max_waiting=1");
    rig_call("a", FOREVER);
    assert_int_equal(rig_call("a", FOREVER)->state, CALLER_HOLDING);
    assert_contains(rig.last_event[CISTERN_EVENT_VIOLATION],
                    "client=a rule=a reason=max action=log level=none");
    const rig_caller *bystander = rig_call("b", FOREVER);
    assert_int_equal(rig_call("b", FOREVER)->code, CISTERN_DENIED);
    const rig_caller *first = rig_call("c", FOREVER), *second = rig_call("c", FOREVER);
    const rig_caller *third = rig_call("c", FOREVER);
    rig_run(10 * MS);
    assert_true(first->revoked && second->revoked && !third->revoked && !bystander->revoked);
    assert_int_equal(third->state, CALLER_HOLDING);
    rig_crowd(2, "d", FOREVER);
    assert_int_equal(rig_call("d", FOREVER)->code, CISTERN_OVERLOADED);
}

TEST(violations_are_logged_at_a_bounded_rate) {
    rig_start("a:deny=true a:log_interval=1 quiet:deny=true quiet:log=false *:deny=true");
    rig_crowd(100, "a", MS);
    rig_crowd(100, "quiet", MS);
    assert_int_equal(rig.events[CISTERN_EVENT_VIOLATION], 1);
    rig_run(SECOND);
    rig_crowd(1, "a", MS);
    assert_contains(rig.last_event[CISTERN_EVENT_VIOLATION], "suppressed=99");
    for (int i = 0; i < 1000; i++) {
        char name[16];
        (void)snprintf(name, sizeof name, "n%d", i);
        rig_crowd(1, name, MS);
    }
    assert_in_range(rig.events[CISTERN_EVENT_VIOLATION], 3, 20);
}

TEST(new_rules_apply_to_those_already_holding_and_waiting) {
    rig_start("min=3 max=3");
    rig_caller *holder = rig_call("a", FOREVER);
    rig_crowd(2, "a", FOREVER);
    const rig_caller *capped = rig_call("a", MS), *denied = rig_call("b", MS),
                     *other = rig_call("c", FOREVER);
    assert_true(rig_configure("a:max=2 b:deny=true"));
    assert_int_equal(denied->code, CISTERN_DENIED);
    rig_leave(holder);
    assert_int_equal(capped->state, CALLER_WAITING);
    assert_int_equal(other->state, CALLER_HOLDING);
}

TEST(figures_stay_bounded_however_many_names_there_are) {
    rig_start("late:priority=1");
    for (int i = 0; i < 20000; i++) {
        char name[16];
        (void)snprintf(name, sizeof name, "n%d", i);
        rig_crowd(1, name, 0);
        rig_run(1);
    }
    rig_call("late", FOREVER);
    static cistern_client_info clients[600] = {{.size = sizeof clients[0]}};
    assert_int_equal(cs_pool_clients(rig.pool, clients, 600), 514);
    assert_string_equal(clients[512].name, "late");
    assert_int_equal(clients[512].busy, 1);
    assert_string_equal(clients[513].name, "(other)");
    assert_int_equal(clients[513].acquired, 20000 - 512);
}

TEST(a_lease_may_sit_unused_for_less_above_the_warning_level) {
    rig_start("min=10 max_hold=60 reclaim_after=2 warn_at=0.5 reports:max_hold=30");
    const cs_slot *report = rig_call("reports", FOREVER)->waiter.slot,
                  *plain = rig_call(NULL, FOREVER)->waiter.slot;
    rig_crowd(3, NULL, FOREVER);
    assert_int_equal(cs_pool_hold_limit(rig.pool, report, cs_pool_settings(rig.pool)->max_hold), 30 * SECOND);
    assert_int_equal(cs_pool_hold_limit(rig.pool, plain, cs_pool_settings(rig.pool)->max_hold), 60 * SECOND);
    rig_crowd(1, NULL, FOREVER);
    assert_int_equal(cs_pool_hold_limit(rig.pool, report, cs_pool_settings(rig.pool)->max_hold), 2 * SECOND);
}

static const rig_caller *call_sharing(const char *client, const void *key) {
    rig_caller *caller = rig_caller_new(client, 10 * MS);
    caller->waiter.share_key = key;
    return rig_ask(caller);
}

TEST(shares_a_connection_only_when_none_can_be_had_and_only_in_turn) {
    rig_start("min=2 max=2 pipeline=4");
    assert_int_not_equal(call_sharing("a", &rig)->slot_id, call_sharing("a", &rig)->slot_id);
    assert_int_equal(call_sharing("a", &rig)->state, CALLER_HOLDING);
    assert_int_equal(call_sharing("b", &rig)->state, CALLER_WAITING);
    assert_int_equal(call_sharing("a", &rig)->state, CALLER_WAITING);
    assert_int_equal(rig_stats()->shared, 1);
    rig_run(SECOND);
    assert_int_equal(rig_stats()->released, 5);
}

TEST(housekeeping_goes_first_and_is_outside_rules_pauses_and_figures) {
    rig_start("max=1 a: *:deny=true");
    rig_crowd(3, "a", 10 * MS);
    cs_pool_pause(rig.pool, true, rig.now);
    rig_caller *internal = rig_caller_new(NULL, MS);
    internal->waiter.internal = true;
    rig_ask(internal);
    rig_run(100 * MS);
    assert_int_equal(internal->slot_id, 1);
    assert_int_equal(rig_stats()->acquired, 1);
    assert_int_equal(rig_stats()->waiting, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(serves_in_order_of_arrival),
        RIG_TEST(lends_the_most_recently_used),
        RIG_TEST(runs_up_to_max_queues_up_to_max_waiting_and_refuses_the_rest),
        RIG_TEST(a_timeout_reports_the_counts),
        RIG_TEST(lasting_overload_is_refused_early_and_throughput_holds),
        RIG_TEST(heavy_overload_does_not_fill_the_queue_in_waves),
        RIG_TEST(a_burst_that_can_be_served_in_time_is_never_refused),
        RIG_TEST(a_client_at_its_cap_blocks_nobody),
        RIG_TEST(a_range_shares_its_cap_and_the_default_rule_caps_each_client),
        RIG_TEST(a_reserve_is_kept_open_and_free),
        RIG_TEST(a_reserve_that_no_longer_fits_is_cut_and_reported),
        RIG_TEST(priority_goes_first_but_starves_nobody),
        RIG_TEST(a_full_queue_makes_room_for_a_higher_priority),
        RIG_TEST(a_violation_is_logged_refused_or_punished_as_the_rule_says),
        RIG_TEST(violations_are_logged_at_a_bounded_rate),
        RIG_TEST(new_rules_apply_to_those_already_holding_and_waiting),
        RIG_TEST(figures_stay_bounded_however_many_names_there_are),
        RIG_TEST(a_lease_may_sit_unused_for_less_above_the_warning_level),
        RIG_TEST(shares_a_connection_only_when_none_can_be_had_and_only_in_turn),
        RIG_TEST(housekeeping_goes_first_and_is_outside_rules_pauses_and_figures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
