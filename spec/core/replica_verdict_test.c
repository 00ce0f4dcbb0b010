/* What the servers' positions say of a replica, on a clock that the test moves. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "replicas/verdict.h"

#define STEP (200 * CS_MILLISECOND)

typedef struct {
    cs_trail trail;
    cs_standing standing;
    cs_time now;
} rig;

static void hear_primary(rig *rig, uint64_t flushed, uint64_t written) {
    rig->now += STEP;
    cs_trail_add(&rig->trail, "1 shop", flushed, written, rig->now);
}

static cs_replica_verdict hear_replica(rig *rig, uint64_t replayed, bool is_streaming) {
    cs_report report = {.asked_at = rig->now + 1,
                        .answered_at = rig->now + 2,
                        .replayed = replayed,
                        .received = replayed,
                        .is_standby = true,
                        .is_streaming = is_streaming,
                        .identity = "1 shop"};
    cs_standing_add(&rig->standing, &report);
    return cs_judge_replica(&rig->standing, &rig->trail, CS_SECOND, rig->now + 3);
}

static cs_replica_verdict round_at(rig *rig, uint64_t primary, uint64_t replica) {
    hear_primary(rig, primary, primary);
    return hear_replica(rig, replica, true);
}

static void an_idle_primary_gives_no_lag(void **state) {
    (void)state;
    rig rig = {0};
    for (int i = 0; i < 1000; i++) {
        cs_replica_verdict verdict = round_at(&rig, 100, 100);
        assert_string_equal(verdict.state, "serving");
        assert_true(verdict.lag == 0);
    }
    assert_string_equal(round_at(&rig, 200, 100).state, "serving");
}

static void a_long_lag_is_measured_and_made_up(void **state) {
    (void)state;
    rig rig = {0};
    round_at(&rig, 100, 100);
    for (int i = 1; i <= 10 * CS_MOST_MARKS; i++) {
        cs_replica_verdict verdict = round_at(&rig, 100 + (uint64_t)i, 100);
        assert_string_equal(verdict.state, i < 5 ? "serving" : "lagging");
        assert_true(verdict.lag <= i * 0.2 && verdict.lag >= (i - 1) * 0.19);
        assert_int_equal(rig.standing.complete_at, STEP);
    }
    assert_string_equal(round_at(&rig, 9000, 9000).state, "serving");
}

static void a_steady_delay_is_known_closely(void **state) {
    (void)state;
    rig rig = {0};
    for (uint64_t i = 1; i <= 20000; i++) {
        cs_replica_verdict verdict = round_at(&rig, i, i > 3000 ? i - 3000 : 1);
        assert_true(i <= 3000 || (verdict.lag > 599 && verdict.lag < 660));
        assert_true(i <= 3000 || rig.now - rig.standing.fresh_at < 660 * CS_SECOND);
    }
}

static void a_commit_that_is_not_flushed_is_not_taken_to_be_there(void **state) {
    (void)state;
    rig rig = {0};
    round_at(&rig, 100, 100);
    hear_primary(&rig, 100, 150);
    assert_string_equal(hear_replica(&rig, 100, true).state, "serving");
    assert_int_equal(rig.standing.complete_at, STEP);
    round_at(&rig, 150, 150);
    assert_int_equal(rig.standing.complete_at, rig.now);
}

static void one_that_stayed_with_the_old_primary_never_serves(void **state) {
    (void)state;
    rig rig = {0};
    round_at(&rig, 500, 500);
    assert_false(round_at(&rig, 400, 500).answers);
    for (uint64_t position = 450; position < 700; position += 50) {
        hear_primary(&rig, position, position);
        assert_false(cs_judge_replica(&rig.standing, &rig.trail, CS_SECOND, rig.now).answers);
        assert_false(hear_replica(&rig, 500, true).answers);
    }
    assert_string_equal(round_at(&rig, 700, 700).state, "serving");
}

static void without_the_primary_only_one_that_streams_stays_fresh(void **state) {
    (void)state;
    for (int streams = 0; streams < 2; streams++) {
        rig rig = {0};
        round_at(&rig, 100, 100);
        strcpy(rig.trail.silence, "it did not answer");
        rig.now += 10 * CS_SECOND;
        assert_string_equal(hear_replica(&rig, 100, streams).state, streams ? "serving" : "lagging");
        assert_int_equal(rig.standing.complete_at, STEP);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_idle_primary_gives_no_lag),
        cmocka_unit_test(a_long_lag_is_measured_and_made_up),
        cmocka_unit_test(a_steady_delay_is_known_closely),
        cmocka_unit_test(a_commit_that_is_not_flushed_is_not_taken_to_be_there),
        cmocka_unit_test(one_that_stayed_with_the_old_primary_never_serves),
        cmocka_unit_test(without_the_primary_only_one_that_streams_stays_fresh),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
