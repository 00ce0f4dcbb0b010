/* Kinds of work that must not starve each other, and keys, on a fake clock. */
#include "pool_rig.h"

#include "pool/state.h"

/* Callers that arrive at a steady pace, whatever became of the earlier ones. */
typedef struct {
    const char *client, *work, *key;
    bool numbered; /* each has a client name of its own */
    bool shares;
    uint64_t tables;
    cs_time gap, hold;
    cs_time next;
    int count;
    rig_caller *callers[4096];
} flow;

static void offer(cs_time duration, flow *const *flows, size_t count) {
    static int serial;
    for (cs_time end = rig.now + duration; rig.now < end; rig_run(MS)) {
        for (flow *const *each = flows; each != flows + count; each++) {
            flow *self = *each;
            if (rig.now < self->next)
                continue;
            char name[32];
            (void)snprintf(name, sizeof name, "user %d", serial++);
            assert_in_range(self->count, 0, CS_COUNT(self->callers) - 1);
            self->next = rig.now + self->gap;
            rig_caller *caller = rig_caller_new(self->numbered ? name : self->client, self->hold);
            caller->waiter.tables = self->tables;
            caller->waiter.share_key = self->shares ? &rig : NULL;
            self->callers[self->count++] = rig_ask(rig_doing(caller, self->work, self->key));
        }
    }
}

#define OFFER(duration, ...) offer(duration, (flow *[]){__VA_ARGS__}, CS_COUNT(((flow *[]){__VA_ARGS__})))
#define FLOW(name, ...)                                                                                      \
    static flow name;                                                                                        \
    name = (flow) {                                                                                          \
        __VA_ARGS__                                                                                          \
    }

static int refused(const flow *self, cistern_code code) {
    int count = 0;
    for (int i = 0; i < self->count; i++)
        count += self->callers[i]->code == code;
    return count;
}

static int holding(const flow *self) {
    int count = 0;
    for (int i = 0; i < self->count; i++)
        count += self->callers[i]->state == CALLER_HOLDING;
    return count;
}

static void assert_all_served_within(const flow *self, cs_time wait) {
    assert_true(self->count > 0);
    for (int i = 0; i < self->count; i++) {
        const rig_caller *caller = self->callers[i];
        assert_int_equal(caller->code, CISTERN_OK);
        assert_in_range((caller->answered ? caller->answered : rig.now) - caller->waiter.arrived, 0, wait);
    }
}

static void assert_served_in_order(const flow *self) {
    cs_time latest = 0;
    for (int i = 0; i < self->count; i++) {
        if (self->callers[i]->slot_id) {
            assert_true(self->callers[i]->answered >= latest);
            latest = self->callers[i]->answered;
        }
    }
    assert_true(latest > 0);
}

static rig_caller *call(const char *client, const char *work, const char *key, cs_time hold) {
    return rig_ask(rig_doing(rig_caller_new(client, hold), work, key));
}

static cistern_kind_info kind_named(const char *name) {
    static cistern_kind_info kinds[CISTERN_MAX_KINDS];
    size_t count = cs_pool_kinds(rig.pool, kinds, CS_COUNT(kinds), rig.now);
    for (size_t i = 0; i < count; i++)
        if (strcmp(kinds[i].name, name) == 0)
            return kinds[i];
    fail_msg("there is no kind %s", name);
    return kinds[0];
}

/* ---- Kinds ---- */

static void browse_through_a_lock(const char *options, flow *browse, flow *order) {
    rig_start(options);
    OFFER(2 * SECOND, browse, order);
    order->hold = FOREVER;
    OFFER(3 * SECOND, browse, order);
    assert_all_served_within(browse, 30 * MS);
    assert_true(holding(order) > 0 && refused(order, CISTERN_TIMEOUT) > 0);
    rig_stop(NULL);
}

static void join_fleet(int64_t share) {
    rig_start("min=8 max=24 acquire_timeout=1");
    cs_pool_set_fleet(rig.pool, &(cs_fleet){.members = 8, .share = share}, "share", rig.now);
    rig_settle();
}

TEST(keeps_the_last_of_a_share_from_orders_that_other_members_have_begun_to_block) {
    for (int64_t share = 3; share <= 6; share++) {
        FLOW(browse, .work = "browse", .gap = 60 * MS, .hold = 10 * MS);
        FLOW(order, .work = "order", .gap = 300 * MS, .hold = 50 * MS);
        join_fleet(share);
        OFFER(2050 * MS, &browse, &order);
        order.next = rig.now;
        order.gap = 8 * MS;
        order.hold = FOREVER;
        OFFER(SECOND, &browse, &order);
        assert_all_served_within(&browse, 10 * MS);
        assert_int_equal(holding(&order), share - 1);
        rig_stop(NULL);
    }
}

TEST(refuses_no_slow_work_that_needs_the_last_of_a_share) {
    FLOW(browse, .work = "browse", .gap = 60 * MS, .hold = 2 * MS);
    FLOW(order, .work = "order", .gap = 20 * MS, .hold = 50 * MS);
    join_fleet(3);
    OFFER(20 * SECOND, &browse, &order);
    assert_all_served_within(&order, 500 * MS);
    assert_all_served_within(&browse, 50 * MS);
}

TEST(keeps_serving_one_statement_while_a_lock_stops_another) {
    static const char *const pools[] = {"min=2 max=2", "min=3 max=3", "max=10", "min=24 max=24"};
    for (size_t i = 0; i < CS_COUNT(pools); i++) {
        char options[64];
        (void)snprintf(options, sizeof options, "acquire_timeout=1 %s", pools[i]);
        FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
        FLOW(order, .work = "order", .gap = 13 * MS, .hold = 3 * MS);
        browse_through_a_lock(options, &browse, &order);
    }
}

TEST(does_so_when_every_caller_has_another_name) {
    FLOW(browse, .numbered = true, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .numbered = true, .work = "order", .gap = 13 * MS, .hold = 3 * MS);
    browse_through_a_lock("acquire_timeout=1 max=6", &browse, &order);
}

TEST(does_so_for_two_clients_of_one_statement) {
    FLOW(browse, .client = "browse", .work = "same", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .client = "order", .work = "same", .gap = 13 * MS, .hold = 3 * MS);
    browse_through_a_lock("acquire_timeout=1 max=4", &browse, &order);
}

TEST(does_so_for_two_statements_of_one_client) {
    FLOW(browse, .client = "shop", .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .client = "shop", .work = "order", .gap = 13 * MS, .hold = 3 * MS);
    browse_through_a_lock("acquire_timeout=1 max=4", &browse, &order);
}

TEST(does_so_within_a_clients_cap) {
    FLOW(browse, .client = "shop", .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .client = "shop", .work = "order", .gap = 13 * MS, .hold = 3 * MS);
    browse_through_a_lock("acquire_timeout=1 min=8 max=24 shop:max=4", &browse, &order);
}

TEST(does_so_when_the_lock_stops_that_statement_for_each_of_several_tenants) {
    static const char *const tenants[] = {"a", "b", "c", "d", "e", "f", "g", "h"};
    rig_start("acquire_timeout=1 min=6 max=6");
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .work = "order", .gap = 20 * MS, .hold = 3 * MS);
    for (size_t i = 0; i < 200; i++) {
        order.client = tenants[i % CS_COUNT(tenants)];
        order.hold = i < 100 ? order.hold : FOREVER;
        OFFER(20 * MS, &browse, &order);
    }
    assert_all_served_within(&browse, 30 * MS);
    assert_true(refused(&order, CISTERN_TIMEOUT) > 0);
}

TEST(does_so_when_the_lock_stops_more_statements_than_there_are_connections) {
    rig_start("acquire_timeout=1 min=6 max=6");
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .gap = 30 * MS, .hold = 3 * MS);
    for (int i = 0; i < 150; i++) {
        char work[32];
        (void)snprintf(work, sizeof work, "statement %d", i % 12);
        order.work = work;
        order.hold = i < 50 ? order.hold : FOREVER;
        OFFER(30 * MS, &browse, &order);
    }
    assert_all_served_within(&browse, 30 * MS);
    assert_true(refused(&order, CISTERN_TIMEOUT) > 0);
}

TEST(serves_a_kind_that_first_comes_while_others_are_stuck) {
    rig_start("acquire_timeout=1 min=10 max=10");
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .work = "order", .gap = 30 * MS, .hold = 3 * MS);
    FLOW(cart, .work = "cart", .gap = 20 * MS, .hold = 3 * MS);
    FLOW(login, .work = "login", .gap = 300 * MS, .hold = 3 * MS);
    OFFER(SECOND, &browse, &order, &cart);
    order.hold = cart.hold = FOREVER;
    OFFER(2 * SECOND, &browse, &order, &cart);
    OFFER(SECOND, &browse, &order, &cart, &login);
    assert_all_served_within(&login, 0);
}

TEST(leaves_room_when_stuck_callers_all_come_at_once) {
    rig_start("min=8 max=8 acquire_timeout=1");
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    OFFER(200 * MS, &browse);
    rig_caller *last = NULL;
    for (int i = 0; i < 50; i++)
        last = call(NULL, "order", NULL, FOREVER);
    OFFER(2 * SECOND, &browse);
    assert_all_served_within(&browse, 0);
    assert_contains(last->message, "its kind is slow or stuck, so the idle ones are left to others");
}

TEST(leaves_room_when_the_lock_finds_the_pool_full_of_quick_work) {
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(order, .work = "order", .gap = 2 * MS, .hold = 22 * MS);
    browse_through_a_lock("acquire_timeout=1 min=10 max=10", &browse, &order);
}

TEST(sheds_the_kind_that_is_overloaded_and_keeps_its_order) {
    rig_start("min=10 max=10 acquire_timeout=1");
    FLOW(browse, .work = "browse", .gap = 5 * MS, .hold = 4 * MS);
    FLOW(report, .work = "report", .gap = 900 * MS, .hold = 600 * MS);
    FLOW(order, .work = "order", .gap = 10 * MS, .hold = 150 * MS);
    OFFER(8 * SECOND, &browse, &report, &order);
    assert_all_served_within(&browse, 150 * MS);
    assert_all_served_within(&report, 150 * MS);
    assert_true(refused(&order, CISTERN_OVERLOADED) > 200);
    assert_in_range(holding(&order), 6, 9);
    assert_served_in_order(&order);
}

TEST(clears_the_queue_of_quick_work_that_steps_up_beside_a_jam) {
    rig_start("min=24 max=24 acquire_timeout=1");
    FLOW(browse, .work = "browse", .gap = 20 * MS, .hold = 13 * MS);
    FLOW(order, .work = "order", .gap = 3 * MS, .hold = 100 * MS);
    OFFER(2 * SECOND, &browse, &order);
    browse.gap = MS;
    OFFER(2 * SECOND, &browse, &order);
    assert_all_served_within(&browse, 50 * MS);
}

TEST(makes_room_in_a_full_queue_for_another_kind) {
    rig_start("max=1 max_waiting=10");
    rig_caller *last = NULL;
    for (int i = 0; i < 11; i++)
        last = call(NULL, "order", NULL, 10 * MS);
    rig_caller *browse = call(NULL, "browse", NULL, MS);
    assert_int_equal(last->code, CISTERN_OVERLOADED);
    rig_run(25 * MS);
    assert_true(browse->state == CALLER_DONE && browse->code == CISTERN_OK);
}

TEST(gives_overloaded_kinds_equal_shares_and_leaves_none_idle) {
    rig_start("min=12 max=12 acquire_timeout=1");
    FLOW(big, .work = "big", .gap = 2 * MS, .hold = 61 * MS);
    FLOW(small, .work = "small", .gap = 7 * MS, .hold = 59 * MS);
    OFFER(3 * SECOND, &big, &small);
    assert_int_equal(holding(&big), 6);
    assert_int_equal(holding(&small), 6);
}

TEST(gives_a_client_no_more_for_having_more_statements) {
    rig_start("min=12 max=12 acquire_timeout=1");
    FLOW(first, .client = "many", .work = "first", .gap = 5 * MS, .hold = 61 * MS);
    FLOW(second, .client = "many", .work = "second", .gap = 5 * MS, .hold = 63 * MS);
    FLOW(only, .client = "one", .work = "third", .gap = 5 * MS, .hold = 59 * MS);
    OFFER(3 * SECOND, &first, &second, &only);
    assert_in_range(holding(&only), 5, 7);
}

TEST(keeps_the_order_of_a_clients_statements) {
    rig_start("max=1");
    FLOW(all, .count = 0);
    for (; all.count < 20; all.count++)
        all.callers[all.count] = call("shop", all.count % 3 ? "read" : "write", NULL, MS);
    rig_run(SECOND);
    assert_all_served_within(&all, 20 * MS);
    assert_served_in_order(&all);
}

TEST(gives_the_whole_pool_to_a_kind_that_is_alone_or_comes_to_be) {
    rig_start("max=10 acquire_timeout=10");
    FLOW(order, .numbered = true, .work = "order", .gap = 10 * MS, .hold = 200 * MS);
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    OFFER(SECOND, &order);
    assert_int_equal(holding(&order), 10);
    OFFER(2 * SECOND, &order, &browse);
    assert_in_range(holding(&order), 8, 9);
    OFFER(1100 * MS, &order);
    assert_int_equal(holding(&order), 10);
}

TEST(does_not_refuse_a_program_that_queries_and_then_takes_every_connection) {
    rig_start("min=4 max=4 acquire_timeout=20ms");
    FLOW(setup, .work = "insert", .gap = 100 * MS, .hold = MS);
    OFFER(2901 * MS, &setup);
    rig_run(MS);
    FLOW(leases, .work = "script.lua:9", .gap = MS, .hold = FOREVER);
    OFFER(4 * MS, &leases);
    rig_run(SECOND);
    assert_int_equal(holding(&leases), 4);
}

TEST(serves_slow_work_now_and_then_behind_a_lease_that_lasts) {
    rig_start("max=2 acquire_timeout=5");
    call(NULL, "leader.lua:3", NULL, FOREVER);
    FLOW(browse, .work = "browse", .gap = 50 * MS, .hold = MS);
    FLOW(report, .work = "report", .gap = 2 * SECOND, .hold = 100 * MS);
    OFFER(10 * SECOND, &browse, &report);
    assert_all_served_within(&report, 1100 * MS);
    assert_all_served_within(&browse, 100 * MS);
}

TEST(refuses_no_slow_work_for_room_in_a_pool_that_has_enough_for_all) {
    rig_start("min=4 max=4 acquire_timeout=1");
    FLOW(browse, .work = "browse", .gap = 10 * MS, .hold = 5 * MS);
    FLOW(search, .work = "search", .gap = 31 * MS, .hold = 100 * MS);
    OFFER(30 * SECOND, &browse, &search);
    assert_all_served_within(&search, 500 * MS);
    assert_all_served_within(&browse, 100 * MS);
}

TEST(suspects_no_statement_of_a_lock_on_a_table_that_it_does_not_name) {
    rig_start("acquire_timeout=1 min=10 max=10");
    FLOW(read, .tables = 2, .gap = 20 * MS, .hold = 2 * MS);
    FLOW(write, .tables = 4, .gap = 10 * MS, .hold = 3 * MS);
    for (int i = 0; i < 500; i++) {
        char names[2][32];
        (void)snprintf(names[0], sizeof names[0], "read %d", i / 2 % 20);
        (void)snprintf(names[1], sizeof names[1], "write %d", i % 10);
        read.work = names[0];
        write.work = names[1];
        write.hold = i < 200 ? write.hold : FOREVER;
        OFFER(10 * MS, &read, &write);
    }
    assert_all_served_within(&read, 0);
    assert_true(refused(&write, CISTERN_TIMEOUT) > 0);
}

TEST(takes_new_statements_for_slow_after_others_that_were) {
    rig_start("acquire_timeout=5 min=6 max=6");
    FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
    FLOW(report, .gap = 50 * MS, .hold = SECOND);
    OFFER(SECOND, &browse);
    for (int i = 0; i < 80; i++) {
        char work[32];
        (void)snprintf(work, sizeof work, "report %d", i);
        report.work = work;
        report.tables = UINT64_C(1) << i % 64;
        OFFER(50 * MS, &browse, &report);
    }
    assert_all_served_within(&browse, 0);
    assert_in_range(holding(&report), 4, 5);
}

TEST(keeps_no_connection_from_brief_work_for_a_health_check) {
    rig_start("min=2 max=2");
    call(NULL, "leader.lua:3", NULL, FOREVER);
    FLOW(health, .work = "select ?", .gap = SECOND, .hold = MS);
    FLOW(search, .work = "search", .gap = 200 * MS, .hold = 40 * MS);
    OFFER(10 * SECOND, &health, &search);
    assert_all_served_within(&search, MS);
    assert_all_served_within(&health, 40 * MS);
}

TEST(charges_each_statement_on_a_shared_connection_to_its_own_kind) {
    rig_start("max=1 pipeline=4");
    static const char *const works[] = {"first", "second", "third"};
    for (size_t i = 0; i < CS_COUNT(works); i++) {
        rig_caller *caller = rig_doing(rig_caller_new(NULL, (cs_time)(i + 1) * 10 * MS), works[i], NULL);
        caller->waiter.share_key = &rig;
        rig_ask(caller);
    }
    rig_run(15 * MS);
    assert_true(kind_named("first").busy == 0 && kind_named("second").busy == 1 && rig_stats()->shared == 2);
    rig_run(SECOND);
    for (size_t i = 0; i < CS_COUNT(works); i++) {
        assert_int_equal(kind_named(works[i]).released, 1);
        assert_float_equal(kind_named(works[i]).hold_seconds, 0.01 * (double)(i + 1), 1e-6);
    }
}

TEST(keeps_stuck_statements_off_the_connections_that_are_left_to_others) {
    FLOW(browse, .shares = true, .work = "browse", .gap = 3 * MS, .hold = 2 * MS);
    FLOW(order, .shares = true, .work = "order", .gap = 13 * MS, .hold = 3 * MS);
    browse_through_a_lock("acquire_timeout=1 min=6 max=6 pipeline=4", &browse, &order);
}

TEST(lets_a_priority_or_a_reserve_outrank_it) {
    static const char *const rules[] = {"min=4 max=4 order:priority=1", "min=4 max=4 order:reserve=4"};
    for (size_t i = 0; i < CS_COUNT(rules); i++) {
        rig_start(rules[i]);
        FLOW(browse, .work = "browse", .gap = 9 * MS, .hold = 2 * MS);
        FLOW(order, .client = "order", .work = "order", .gap = 13 * MS, .hold = FOREVER);
        OFFER(SECOND, &browse);
        OFFER(SECOND, &browse, &order);
        assert_int_equal(holding(&order), 4);
        rig_stop(NULL);
    }
}

TEST(applies_a_rule_that_names_a_statement_to_those_with_no_rule_of_their_own) {
    rig_start("min=8 max=8 vip:max=3 *:max=6");
    FLOW(order, .numbered = true, .work = "order", .gap = MS, .hold = 50 * MS);
    FLOW(vip, .client = "vip", .work = "order", .gap = MS, .hold = 50 * MS);
    OFFER(20 * MS, &order);
    assert_true(rig_decide("order:max=2"));
    OFFER(200 * MS, &order, &vip);
    assert_int_equal(holding(&order), 2);
    assert_int_equal(holding(&vip), 3);
    assert_true(rig_decide("order:max=2 *:deny=true"));
    assert_int_equal(call("stranger", "order", NULL, MS)->code, CISTERN_DENIED);
    assert_true(rig_decide("order:deny=true"));
    assert_int_equal(call("vip", "order", NULL, MS)->code, CISTERN_DENIED);
    assert_int_not_equal(call("vip", "browse", NULL, MS)->code, CISTERN_DENIED);
}

TEST(takes_the_timeout_of_the_view_then_the_rule_then_the_pool) {
    rig_start("max=1 acquire_timeout=3 report:acquire_timeout=1");
    call(NULL, NULL, NULL, FOREVER);
    rig_caller *plain = call(NULL, "browse", NULL, MS), *ruled = call(NULL, "report", NULL, MS);
    rig_caller *own = rig_caller_new("report", MS);
    own->waiter.timeout = 2 * SECOND;
    rig_ask(own);
    cs_time start = rig.now;
    rig_run(4 * SECOND);
    assert_int_equal(ruled->answered - start, SECOND);
    assert_int_equal(own->answered - start, 2 * SECOND);
    assert_int_equal(plain->answered - start, 3 * SECOND);
}

TEST(counts_each_kind) {
    rig_start("max=1 max_waiting=2 acquire_timeout=150ms");
    for (int i = 0; i < 4; i++)
        call("shop", "order", NULL, 100 * MS);
    rig_run(160 * MS);
    call(NULL, "browse", NULL, MS);
    cistern_kind_info shop = kind_named("shop"), browse = kind_named("browse");
    assert_true(shop.is_client && shop.arrivals == 4 && shop.acquired == 2 && shop.released == 1);
    assert_true(shop.timeouts == 1 && shop.rejected == 1 && shop.busy == 1 && shop.waiting == 0);
    assert_float_equal(shop.hold_seconds, 0.1, 1e-6);
    assert_float_equal(shop.busy_seconds, 0.16, 1e-6);
    assert_float_equal(shop.wait.sum, 0.1, 1e-6);
    assert_true(!browse.is_client && browse.waiting == 1);
}

TEST(keeps_a_bounded_number_of_kinds_and_the_rule_of_one_past_them) {
    rig_start("max=1 banned:deny=true");
    FLOW(all, .count = 0);
    for (; all.count < 1000; all.count++) {
        char work[32];
        (void)snprintf(work, sizeof work, "statement %d", all.count);
        all.callers[all.count] = call(NULL, work, NULL, MS);
    }
    assert_int_equal(cs_pool_kinds(rig.pool, NULL, 0, rig.now), CISTERN_MAX_KINDS);
    assert_in_range(rig.pool->works.table.count, 1, 256);
    assert_int_equal(kind_named("(other)").waiting, 1000 - (CISTERN_MAX_KINDS - 1));
    assert_int_equal(call(NULL, "banned", NULL, MS)->code, CISTERN_DENIED);
    all.callers[all.count++] = call(NULL, "statement 5", NULL, MS);
    rig_run(2 * SECOND);
    assert_int_equal(rig.served, 1001);
    assert_served_in_order(&all);
    call(NULL, "new", NULL, MS);
    assert_int_equal(kind_named("new").busy, 1);
}

/* ---- Keys ---- */

TEST(holds_a_key_to_its_max_in_order_while_others_pass) {
    rig_start("min=8 max=8 acquire_timeout=1");
    FLOW(hot, .work = "order", .key = "sku 1", .gap = 10 * MS, .hold = 50 * MS);
    FLOW(other, .work = "order", .key = "sku 2", .gap = 10 * MS, .hold = 5 * MS);
    for (int i = 0; i < 300; i++) {
        hot.work = i % 3 ? "order" : "restock";
        OFFER(10 * MS, &hot, &other);
        assert_in_range(holding(&hot), 1, 2);
    }
    assert_served_in_order(&hot);
    assert_all_served_within(&other, 0);
    assert_true(refused(&hot, CISTERN_OVERLOADED) > 50);
}

TEST(leaves_room_for_other_keys_when_hot_ones_could_fill_the_pool) {
    static const char *const keys[] = {"1", "2", "3", "4"};
    rig_start("min=4 max=4 acquire_timeout=1");
    FLOW(hot, .work = "order", .gap = 10 * MS, .hold = 200 * MS);
    FLOW(other, .work = "order", .key = "cold", .gap = 30 * MS, .hold = 5 * MS);
    for (size_t i = 0; i < 500; i++) {
        hot.key = keys[i % CS_COUNT(keys)];
        other.count = i == 100 ? 0 : other.count; /* by then it is known which are hot */
        OFFER(10 * MS, &hot, &other);
    }
    assert_all_served_within(&other, 0);
    assert_int_equal(holding(&hot), 3);
}

TEST(passes_a_key_on_when_its_waiter_leaves_or_its_max_rises) {
    rig_start("min=4 max=4 max_per_key=1 acquire_timeout=1");
    rig_caller *first = call(NULL, NULL, "k", FOREVER), *second = call(NULL, NULL, "k", FOREVER);
    rig_caller *third = call(NULL, NULL, "k", FOREVER), *fourth = call(NULL, NULL, "k", FOREVER);
    rig_caller *fifth = call(NULL, NULL, "k", FOREVER);
    rig_leave(second);
    rig_leave(first);
    assert_true(third->state == CALLER_HOLDING && fourth->state == CALLER_WAITING);
    assert_true(rig_decide("max_per_key=2"));
    assert_int_equal(fourth->state, CALLER_HOLDING);
    rig_run(2 * SECOND);
    assert_contains(fifth->message, "its key is at the max_per_key of 2");
}

TEST(lets_others_have_a_key_whose_first_waiter_is_at_its_cap) {
    rig_start("min=4 max=4 max_per_key=1 batch:max=1");
    rig_caller *first = call("batch", NULL, NULL, FOREVER), *second = call("batch", NULL, "k", FOREVER);
    rig_caller *other = call("checkout", NULL, "k", FOREVER);
    assert_int_equal(other->state, CALLER_HOLDING);
    rig_leave(first);
    assert_int_equal(second->state, CALLER_WAITING);
    rig_leave(other);
    assert_int_equal(second->state, CALLER_HOLDING);
}

TEST(grows_as_fast_for_callers_with_a_key) {
    rig_start("min=0 max=26 max_per_key=false");
    for (int i = 0; i < 26; i++)
        call(NULL, NULL, "k", FOREVER);
    rig_run(3 * rig.connect_time);
    assert_int_equal(rig_stats()->busy, 26);
}

TEST(serves_other_keys_beside_more_hot_ones_than_it_keeps) {
    rig_start("min=10 max=10 acquire_timeout=1");
    FLOW(hot, .work = "order", .gap = MS, .hold = 50 * MS);
    FLOW(other, .work = "order", .gap = 50 * MS, .hold = 50 * MS);
    for (int i = 0; i < 3000; i++) {
        char keys[2][32];
        (void)snprintf(keys[0], sizeof keys[0], "hot %d", i % 50);
        (void)snprintf(keys[1], sizeof keys[1], "other %d", i);
        hot.key = keys[0];
        other.key = keys[1];
        other.count = i == 1500 ? 0 : other.count; /* by then it is known which are hot */
        OFFER(MS, &hot, &other);
    }
    assert_all_served_within(&other, 50 * MS);
}

TEST(lists_the_hottest_keys_and_forgets_them) {
    static cistern_key_info keys[CISTERN_MAX_HOT_KEYS];
    rig_start("min=8 max=8");
    call(NULL, NULL, "calm", 10 * MS);
    for (int i = 0; i < 9; i++)
        call(NULL, NULL, i < 3 ? "warm" : "hot", 10 * MS);
    assert_int_equal(cs_pool_keys(rig.pool, keys, CS_COUNT(keys), rig.now), 2);
    assert_string_equal(keys[0].key, "hot");
    assert_true(keys[0].busy == 2 && keys[0].waiting == 4 && keys[1].waiting == 1);
    rig_run(11 * SECOND);
    assert_int_equal(cs_pool_keys(rig.pool, keys, CS_COUNT(keys), rig.now), 0);
}

TEST(keeps_nothing_of_keys_but_the_few_that_were_hot) {
    rig_start("min=4 max=4");
    for (int i = 0; i < 3000; i++) {
        char key[32];
        (void)snprintf(key, sizeof key, "sku %d", i);
        for (int crowd = i < 2000 ? 3 : 1; crowd > 0; crowd--)
            call(NULL, "order", key, MS);
        rig_run(3 * MS);
    }
    assert_int_equal(rig.served, 7000);
    assert_int_equal(rig.pool->keys.table.count, CISTERN_MAX_HOT_KEYS);
    assert_in_range(rig.pool->works.table.count, 1, 256);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(keeps_serving_one_statement_while_a_lock_stops_another),
        RIG_TEST(keeps_the_last_of_a_share_from_orders_that_other_members_have_begun_to_block),
        RIG_TEST(refuses_no_slow_work_that_needs_the_last_of_a_share),
        RIG_TEST(does_so_when_every_caller_has_another_name),
        RIG_TEST(does_so_for_two_clients_of_one_statement),
        RIG_TEST(does_so_for_two_statements_of_one_client),
        RIG_TEST(does_so_within_a_clients_cap),
        RIG_TEST(does_so_when_the_lock_stops_that_statement_for_each_of_several_tenants),
        RIG_TEST(does_so_when_the_lock_stops_more_statements_than_there_are_connections),
        RIG_TEST(serves_a_kind_that_first_comes_while_others_are_stuck),
        RIG_TEST(leaves_room_when_stuck_callers_all_come_at_once),
        RIG_TEST(leaves_room_when_the_lock_finds_the_pool_full_of_quick_work),
        RIG_TEST(sheds_the_kind_that_is_overloaded_and_keeps_its_order),
        RIG_TEST(clears_the_queue_of_quick_work_that_steps_up_beside_a_jam),
        RIG_TEST(makes_room_in_a_full_queue_for_another_kind),
        RIG_TEST(gives_overloaded_kinds_equal_shares_and_leaves_none_idle),
        RIG_TEST(gives_a_client_no_more_for_having_more_statements),
        RIG_TEST(keeps_the_order_of_a_clients_statements),
        RIG_TEST(gives_the_whole_pool_to_a_kind_that_is_alone_or_comes_to_be),
        RIG_TEST(does_not_refuse_a_program_that_queries_and_then_takes_every_connection),
        RIG_TEST(serves_slow_work_now_and_then_behind_a_lease_that_lasts),
        RIG_TEST(refuses_no_slow_work_for_room_in_a_pool_that_has_enough_for_all),
        RIG_TEST(suspects_no_statement_of_a_lock_on_a_table_that_it_does_not_name),
        RIG_TEST(takes_new_statements_for_slow_after_others_that_were),
        RIG_TEST(keeps_no_connection_from_brief_work_for_a_health_check),
        RIG_TEST(charges_each_statement_on_a_shared_connection_to_its_own_kind),
        RIG_TEST(keeps_stuck_statements_off_the_connections_that_are_left_to_others),
        RIG_TEST(lets_a_priority_or_a_reserve_outrank_it),
        RIG_TEST(applies_a_rule_that_names_a_statement_to_those_with_no_rule_of_their_own),
        RIG_TEST(takes_the_timeout_of_the_view_then_the_rule_then_the_pool),
        RIG_TEST(counts_each_kind),
        RIG_TEST(keeps_a_bounded_number_of_kinds_and_the_rule_of_one_past_them),
        RIG_TEST(holds_a_key_to_its_max_in_order_while_others_pass),
        RIG_TEST(leaves_room_for_other_keys_when_hot_ones_could_fill_the_pool),
        RIG_TEST(passes_a_key_on_when_its_waiter_leaves_or_its_max_rises),
        RIG_TEST(lets_others_have_a_key_whose_first_waiter_is_at_its_cap),
        RIG_TEST(grows_as_fast_for_callers_with_a_key),
        RIG_TEST(serves_other_keys_beside_more_hot_ones_than_it_keeps),
        RIG_TEST(lists_the_hottest_keys_and_forgets_them),
        RIG_TEST(keeps_nothing_of_keys_but_the_few_that_were_hot),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
