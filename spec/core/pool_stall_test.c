/* Early refusal around a stall, on a fake clock: one that passes refuses nobody, and overload is still seen.
 */
#include "pool_rig.h"

enum {
    MOST_CLIENTS = 200
};

/* One line's callers. They come every `gap`, or else each of `clients` calls again once it is done. */
typedef struct {
    const char *client, *work, *key;
    cs_time hold, gap, timeout;
    int clients;
    bool escapes; /* the lock does not stop it */
    cs_time next;
    rig_caller *latest[MOST_CLIENTS];
} flow;

typedef struct {
    flow *flows;
    size_t count;
} traffic;

#define TRAFFIC(...) ((traffic){(flow[]){__VA_ARGS__}, CS_COUNT(((flow[]){__VA_ARGS__}))})
#define EACH_STALL(length) for (cs_time length = SECOND; (length) <= 3 * SECOND; (length) += SECOND)

static rig_caller *call(const flow *self) {
    rig_caller *caller = rig_doing(rig_caller_new(self->client, self->hold), self->work, self->key);
    caller->waiter.timeout = self->timeout;
    caller->waiter.tables = self->escapes ? 2 : 1;
    return rig_ask(caller);
}

static void arrive(flow *self) {
    for (int i = 0; i < self->clients; i++)
        if (!self->latest[i] || self->latest[i]->state == CALLER_DONE)
            self->latest[i] = call(self);
    if (self->gap && rig.now >= self->next) {
        self->next = rig.now + self->gap;
        call(self);
    }
}

static void play(traffic load, cs_time duration, bool is_locked) {
    for (cs_time end = rig.now + duration; rig.now < end; rig_run(MS)) {
        for (size_t i = 0; i < load.count; i++)
            arrive(&load.flows[i]);
        if (!is_locked)
            continue;
        CS_EACH(link, &rig.callers) {
            rig_caller *caller = CS_CONTAINER(link, rig_caller, link);
            if (caller->state == CALLER_HOLDING && caller->waiter.tables == 1)
                caller->ends = end + caller->hold;
        }
    }
}

static void run(traffic load, cs_time duration) {
    play(load, duration, false);
}

static void lock(traffic load, cs_time duration) {
    play(load, duration, true);
}

static void assert_nobody_failed(void) {
    assert_true(rig.served > 0);
    if (rig_stats()->rejected + rig_stats()->timeouts > 0)
        fail_msg("%d refused, %d timed out: %s", (int)rig_stats()->rejected, (int)rig_stats()->timeouts,
                 rig.last_event[CISTERN_EVENT_REJECTED]);
}

static void bear_a_lock(const char *options, traffic load, cs_time length) {
    rig_start(options);
    run(load, SECOND);
    lock(load, length);
    assert_true(rig_stats()->waiting >= 20);
    run(load, 5 * SECOND);
    assert_nobody_failed();
    rig_stop(NULL);
}

/* ---- A stall that passes ---- */

TEST(a_lock_refuses_nobody_in_a_line_that_was_empty) {
    EACH_STALL(length)
    bear_a_lock("min=4 max=4", TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 20 * MS}), length);
}

TEST(a_lock_refuses_nobody_in_lines_that_are_never_empty) {
    EACH_STALL(length)
    bear_a_lock("min=4 max=4",
                TRAFFIC({.work = "read", .clients = 60, .hold = 20 * MS},
                        {.work = "write", .clients = 20, .hold = 30 * MS},
                        {.work = "list", .gap = 50 * MS, .hold = 20 * MS}),
                length);
}

TEST(a_lock_refuses_nobody_in_a_pool_of_one) {
    EACH_STALL(length)
    bear_a_lock("min=1 max=1", TRAFFIC({.work = "read", .clients = 80, .hold = 10 * MS}), length);
}

TEST(a_line_that_is_slow_while_the_others_catch_up_refuses_nobody) {
    EACH_STALL(length)
    bear_a_lock(
        "min=6 max=6",
        TRAFFIC(
            {.work = "read", .gap = 12 * MS, .hold = 20 * MS}, {.work = "a", .gap = 50 * MS, .hold = 20 * MS},
            {.work = "b", .gap = 50 * MS, .hold = 20 * MS}, {.work = "c", .gap = 50 * MS, .hold = 20 * MS},
            {.work = "d", .gap = 50 * MS, .hold = 20 * MS}, {.work = "e", .gap = 50 * MS, .hold = 20 * MS}),
        length);
}

TEST(a_line_that_the_lock_only_leaves_short_of_connections_refuses_nobody) {
    EACH_STALL(length) {
        rig_start("min=8 max=8");
        traffic load = TRAFFIC({.work = "token", .gap = 8 * MS, .hold = 40 * MS, .escapes = true},
                               {.work = "write", .hold = 10 * MS, .clients = 7});
        run((traffic){&load.flows[1], 1}, 100 * MS);
        lock(load, length);
        load.flows[1].clients = 0;
        run(load, 5 * SECOND);
        assert_nobody_failed();
        rig_stop(NULL);
    }
}

TEST(a_key_that_stands_still_while_the_pool_moves_refuses_nobody) {
    EACH_STALL(length)
    bear_a_lock("min=12 max=12",
                TRAFFIC({.work = "order", .key = "sku 1", .gap = 20 * MS, .hold = 10 * MS},
                        {.work = "order", .clients = 20, .hold = 10 * MS, .escapes = true}),
                length);
}

TEST(a_capped_client_that_stands_still_while_the_pool_moves_refuses_nobody) {
    EACH_STALL(length)
    bear_a_lock("min=8 max=8 a:max=1",
                TRAFFIC({.client = "a", .work = "read", .clients = 80, .hold = 10 * MS},
                        {.work = "read", .clients = 20, .hold = 10 * MS, .escapes = true}),
                length);
}

TEST(a_quick_restart_of_the_server_refuses_nobody) {
    rig_start("min=4 max=4");
    traffic load = TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 20 * MS});
    run(load, SECOND);
    rig.sees_death = true;
    rig.server = SERVER_REFUSES;
    rig_kill_connections();
    run(load, 900 * MS);
    rig.server = SERVER_UP;
    run(load, 4 * SECOND);
    assert_nobody_failed();
}

TEST(one_lock_after_another_refuses_nobody) {
    rig_start("min=4 max=4");
    traffic load = TRAFFIC({.work = "read", .clients = 80, .hold = 20 * MS},
                           {.work = "write", .gap = 30 * MS, .hold = 20 * MS});
    EACH_STALL(length) {
        run(load, SECOND);
        lock(load, length);
    }
    run(load, 3 * SECOND);
    assert_nobody_failed();
}

TEST(callers_in_a_hurry_get_no_patient_one_refused) {
    rig_start("min=4 max=4");
    traffic load = TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 20 * MS},
                           {.work = "read", .gap = 100 * MS, .hold = 20 * MS, .timeout = 200 * MS});
    run(load, SECOND);
    lock(load, 2 * SECOND);
    run(load, 4 * SECOND);
    assert_true(rig.refused[CISTERN_OVERLOADED] > 0);
    CS_EACH(link, &rig.finished) {
        const rig_caller *caller = CS_CONTAINER(link, rig_caller, link);
        assert_true(caller->code == CISTERN_OK || caller->waiter.timeout);
    }
}

/* ---- Overload that lasts ---- */

static void assert_refused_early(traffic load, cs_time duration) {
    rig.refused[CISTERN_TIMEOUT] = rig.refused[CISTERN_OVERLOADED] = 0;
    run(load, duration);
    assert_int_equal(rig.refused[CISTERN_TIMEOUT], 0);
    assert_true(rig.refused[CISTERN_OVERLOADED] > 50);
}

TEST(overload_that_comes_after_a_stall_times_nobody_out) {
    rig_start("min=2 max=2");
    traffic load = TRAFFIC({.work = "read", .gap = 100 * MS, .hold = 50 * MS});
    run(load, SECOND);
    lock(load, 2 * SECOND);
    run(load, 2 * SECOND);
    load.flows[0].gap = 10 * MS;
    assert_refused_early(load, 10 * SECOND);
}

TEST(a_stall_lets_no_wave_into_a_line_that_is_overloaded) {
    rig_start("min=2 max=2");
    traffic load = TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 50 * MS});
    run(load, 6 * SECOND);
    lock(load, 500 * MS);
    assert_refused_early(load, 8 * SECOND);
}

TEST(overload_that_begins_with_a_stall_is_refused_once_that_is_past) {
    rig_start("min=2 max=2");
    traffic load = TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 10 * MS});
    run(load, SECOND);
    load.flows[0].hold = 50 * MS;
    lock(load, 2 * SECOND);
    run(load, 4800 * MS);
    assert_true(rig.refused[CISTERN_OVERLOADED] > 0);
    run(load, 5 * SECOND);
    assert_refused_early(load, 6 * SECOND);
}

TEST(a_lease_that_is_kept_and_work_that_is_slow_by_nature_are_no_stall) {
    rig_start("min=4 max=4");
    rig_ask(rig_doing(rig_caller_new(NULL, FOREVER), "leader", NULL));
    traffic load = TRAFFIC({.work = "read", .gap = 100 * MS, .hold = 50 * MS},
                           {.work = "report", .clients = 1, .hold = 800 * MS});
    run(load, 15 * SECOND);
    load.flows[0].gap = 10 * MS;
    assert_refused_early(load, 10 * SECOND);
}

TEST(a_line_that_stands_still_for_the_sake_of_others_is_no_stall) {
    rig_start("min=2 max=2 vip:priority=1");
    traffic load = TRAFFIC({.work = "read", .gap = 10 * MS, .hold = 50 * MS});
    run(load, 300 * MS);
    rig_crowd(20, "vip", 50 * MS);
    run(load, 2500 * MS);
    assert_true(rig.refused[CISTERN_OVERLOADED] > 0);
}

TEST(a_line_that_always_moves_in_jerks_is_refused_early) {
    rig_start("min=4 max=4");
    rig_crowd(3, NULL, 800 * MS);
    traffic load = TRAFFIC({.gap = 50 * MS, .hold = 800 * MS});
    run(load, 15 * SECOND);
    rig.refused[CISTERN_TIMEOUT] = 0;
    run(load, 15 * SECOND);
    assert_in_range(rig.refused[CISTERN_TIMEOUT], 0, 8);
    assert_true(rig.refused[CISTERN_OVERLOADED] > 200);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_lock_refuses_nobody_in_a_line_that_was_empty),
        RIG_TEST(a_lock_refuses_nobody_in_lines_that_are_never_empty),
        RIG_TEST(a_lock_refuses_nobody_in_a_pool_of_one),
        RIG_TEST(a_line_that_is_slow_while_the_others_catch_up_refuses_nobody),
        RIG_TEST(a_line_that_the_lock_only_leaves_short_of_connections_refuses_nobody),
        RIG_TEST(a_key_that_stands_still_while_the_pool_moves_refuses_nobody),
        RIG_TEST(a_capped_client_that_stands_still_while_the_pool_moves_refuses_nobody),
        RIG_TEST(a_quick_restart_of_the_server_refuses_nobody),
        RIG_TEST(one_lock_after_another_refuses_nobody),
        RIG_TEST(callers_in_a_hurry_get_no_patient_one_refused),
        RIG_TEST(overload_that_comes_after_a_stall_times_nobody_out),
        RIG_TEST(a_stall_lets_no_wave_into_a_line_that_is_overloaded),
        RIG_TEST(overload_that_begins_with_a_stall_is_refused_once_that_is_past),
        RIG_TEST(a_lease_that_is_kept_and_work_that_is_slow_by_nature_are_no_stall),
        RIG_TEST(a_line_that_stands_still_for_the_sake_of_others_is_no_stall),
        RIG_TEST(a_line_that_always_moves_in_jerks_is_refused_early),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
