/* What a pool may open, and keep, beyond its share of a budget. */
#include "pool_rig.h"

static rig_caller *keep_house(cs_time hold) {
    rig_caller *asker = rig_caller_new(NULL, hold);
    asker->waiter.internal = true;
    return rig_ask(asker);
}

static void give_share(int64_t share) {
    cs_pool_set_fleet(rig.pool, &(cs_fleet){.members = 2, .share = share}, "share", rig.now);
    rig_settle();
}

TEST(a_member_renews_on_one_more_which_no_caller_gets) {
    rig_start("max=3 limit=3 acquire_timeout=60");
    give_share(3);
    rig_crowd(5, NULL, FOREVER);
    rig_run(SECOND);
    const rig_caller *askers[] = {keep_house(100 * MS), keep_house(100 * MS)};
    rig_run(2 * SECOND);
    assert_true(askers[0]->slot_id && askers[1]->slot_id);
    assert_int_equal(rig.most_total, 4);
    assert_int_equal(rig_stats()->total, 3);
    assert_int_equal(rig_stats()->waiting, 2);
}

TEST(a_member_that_exits_does_not_wait_for_a_release) {
    rig_start("max=1");
    give_share(1);
    rig_call(NULL, FOREVER);
    rig_run(SECOND);
    const rig_caller *asker = keep_house(MS);
    cs_pool_hasten(rig.pool, rig.now);
    rig_settle();
    rig_run(100 * MS);
    assert_true(asker->slot_id);
}

TEST(a_member_that_took_the_server_for_down_finds_it_again) {
    rig_start("min=0 max=2");
    give_share(2);
    rig_call(NULL, FOREVER);
    rig_run(100 * MS);
    rig_call(NULL, MS);
    rig_run(100 * MS);
    rig.server = SERVER_REFUSES;
    cs_slot *idle = CS_CONTAINER(cs_pool_slots(rig.pool, CS_SLOT_IDLE)->next, cs_slot, link);
    cs_pool_condemn(rig.pool, idle, CISTERN_CLOSE_BROKEN, rig.now);
    assert_true(rig_configure("max=1"));
    keep_house(MS);
    rig_run(5 * SECOND);
    assert_true(rig_stats()->down);
    rig.server = SERVER_UP;
    rig_run(2 * SECOND);
    const rig_caller *asker = keep_house(MS);
    rig_run(SECOND);
    assert_int_not_equal(asker->slot_id, 0);
}

TEST(a_slow_renewal_does_not_keep_callers_from_the_only_connection) {
    rig_start("min=1");
    give_share(1);
    keep_house(2 * SECOND);
    const rig_caller *caller = rig_call(NULL, MS);
    rig_run(SECOND);
    assert_int_not_equal(caller->slot_id, 0);
    rig_run(2 * SECOND);
    assert_int_equal(rig_stats()->total, 1);
}

TEST(a_cut_leaves_one_connection_beside_slow_leases_until_they_end) {
    rig_start("min=6 max=6");
    give_share(6);
    rig_crowd(4, NULL, 10 * SECOND);
    rig_run(SECOND);
    give_share(2);
    rig_crowd(20, NULL, 10 * MS);
    rig_run(SECOND);
    assert_int_equal(rig.served, 24);
    assert_int_equal(rig_stats()->total, 5);
    assert_int_equal(cs_pool_needs(rig.pool).held, 5);
    rig_run(10 * SECOND);
    assert_int_equal(rig_stats()->total, 2);
}

TEST(a_cut_takes_effect_although_slow_leases_keep_coming) {
    rig_start("min=6 max=6 acquire_timeout=60");
    give_share(6);
    rig_crowd(40, NULL, 2 * SECOND);
    rig_run(SECOND);
    give_share(2);
    rig_run(4 * SECOND);
    assert_int_equal(rig_stats()->total, 2);
}

TEST(a_cut_does_not_bring_reclaim_after_into_force) {
    rig_start("min=1 max=10 reclaim_after=1 max_hold=60");
    const rig_caller *holder = rig_call(NULL, FOREVER);
    rig_run(10 * MS);
    give_share(1);
    assert_int_equal(cs_pool_hold_limit(rig.pool, holder->waiter.slot, cs_pool_settings(rig.pool)->max_hold),
                     60 * SECOND);
    rig_call(NULL, MS);
    assert_int_equal(cs_pool_hold_limit(rig.pool, holder->waiter.slot, cs_pool_settings(rig.pool)->max_hold),
                     60 * SECOND);
}

static int64_t refused_early(cs_time joining) {
    rig_start("acquire_timeout=1");
    cs_pool_set_fleet(rig.pool, &(cs_fleet){.members = 2, .share = 1, .joining_until = rig.now + joining}, "",
                      rig.now);
    rig_settle();
    for (int i = 0; i < 180; i++) {
        rig_call(NULL, 20 * MS);
        rig_run(5 * MS);
    }
    int64_t count = rig.refused[CISTERN_OVERLOADED];
    rig_stop(NULL);
    return count;
}

TEST(a_newcomer_refuses_nobody_early_while_its_share_may_grow) {
    assert_true(refused_early(0) > 0);
    assert_int_equal(refused_early(3 * SECOND), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_member_renews_on_one_more_which_no_caller_gets),
        RIG_TEST(a_member_that_exits_does_not_wait_for_a_release),
        RIG_TEST(a_member_that_took_the_server_for_down_finds_it_again),
        RIG_TEST(a_slow_renewal_does_not_keep_callers_from_the_only_connection),
        RIG_TEST(a_cut_leaves_one_connection_beside_slow_leases_until_they_end),
        RIG_TEST(a_cut_takes_effect_although_slow_leases_keep_coming),
        RIG_TEST(a_cut_does_not_bring_reclaim_after_into_force),
        RIG_TEST(a_newcomer_refuses_nobody_early_while_its_share_may_grow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
