/* How a budget's total is divided. */
#include "budget/demand.h"
#include "pool_rig.h"

enum {
    MOST = 200
};

static cs_budget_member members[MOST];
static int64_t shares[MOST];

static void fleet(size_t count, int64_t demand, int64_t min, int64_t max) {
    for (size_t i = 0; i < count; i++)
        members[i] = (cs_budget_member){.id = 3 * (int64_t)i + 1, .demand = demand, .min = min, .max = max};
}

static int64_t divide(int64_t total, size_t count) {
    cs_budget_plan plan = cs_budget_divide(total, members, count);
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += shares[i] = cs_budget_share(&plan, &members[i]);
    return sum;
}

static int64_t for_callers(size_t i) {
    return shares[i] - cs_budget_keeps_spare(&members[i], shares[i]);
}

TEST(a_total_that_suffices_cuts_nobody) {
    fleet(4, 0, 2, 10);
    divide(44, 4);
    assert_int_equal(for_callers(3), 10);
}

TEST(full_demand_uses_the_whole_total_evenly) {
    fleet(16, 20, 2, 20);
    assert_int_equal(divide(63, 16), 63);
    assert_int_equal(for_callers(0), 4);
    assert_int_equal(for_callers(15), 3);
}

TEST(a_hot_member_borrows_even_from_the_min_of_idle_ones) {
    fleet(16, 0, 4, 20);
    members[9].demand = 20;
    assert_int_equal(divide(64, 16), 64);
    assert_int_equal(for_callers(9), 20);
}

TEST(members_with_callers_come_first_when_there_are_too_many) {
    fleet(10, 0, 2, 5);
    members[9].demand = 1;
    assert_int_equal(divide(3, 10), 3);
    assert_int_equal(shares[9], 1);
}

TEST(any_fleet_stays_within_the_total_and_is_served_as_far_as_it_allows) {
    unsigned short dice[3] = {1, 2, 3};
    for (int round = 0; round < 5000; round++) {
        size_t count = 1 + (size_t)nrand48(dice) % (round % 10 ? 12 : MOST);
        int64_t total = 1 + nrand48(dice) % 300, demand = 0, usable = 0;
        fleet(count, 0, 0, 0);
        for (size_t i = 0; i < count; i++) {
            members[i].max = 1 + nrand48(dice) % 30;
            members[i].min = nrand48(dice) % (members[i].max + 1);
            demand += members[i].demand = round % 2 ? members[i].max : nrand48(dice) % (members[i].max + 1);
        }
        assert_in_range(divide(total, count), 1, total);
        for (size_t i = 0; i < count; i++) {
            assert_in_range(for_callers(i), total >= (int64_t)count, members[i].max);
            usable += for_callers(i);
        }
        if (round % 2)
            assert_true(usable * 10 >= 8 * (demand < total ? demand : total));
    }
}

TEST(a_peak_is_remembered_for_a_while) {
    cs_demand_memory memory = {0};
    assert_int_equal(cs_demand_note(&memory, 9, 1, 100 * SECOND), 9);
    assert_int_equal(cs_demand_note(&memory, 2, 2, 102 * SECOND), 9);
    assert_int_equal(cs_demand_note(&memory, 1, 3, 104 * SECOND), 2);
    cs_demand_forget(&memory);
    assert_int_equal(cs_demand_note(&memory, 0, 3, 104 * SECOND), 0);
}

TEST(only_a_steady_flow_of_callers_can_stop) {
    cs_demand_memory steady = {0}, bursts = {0};
    cs_time now = 100 * SECOND;
    for (uint64_t step = 1; step <= 30; step++, now += 100 * MS) {
        cs_demand_note(&steady, 1, step, now);
        cs_demand_note(&bursts, 1, step / 5 * 100, now);
        assert_false(cs_demand_has_stopped(&steady, now) || cs_demand_has_stopped(&bursts, now));
    }
    assert_true(cs_demand_has_stopped(&steady, now + 100 * MS));
    assert_false(cs_demand_has_stopped(&bursts, now + 100 * MS));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_total_that_suffices_cuts_nobody),
        RIG_TEST(full_demand_uses_the_whole_total_evenly),
        RIG_TEST(a_hot_member_borrows_even_from_the_min_of_idle_ones),
        RIG_TEST(members_with_callers_come_first_when_there_are_too_many),
        RIG_TEST(a_peak_is_remembered_for_a_while),
        RIG_TEST(only_a_steady_flow_of_callers_can_stop),
        RIG_TEST(any_fleet_stays_within_the_total_and_is_served_as_far_as_it_allows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
