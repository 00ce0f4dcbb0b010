/* Millions of seeded random steps, with the pool's rules checked after each. POOL_SEED repeats one run. */
#include "pool_rig.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum {
    RUNS = 6
};
#else
enum {
    RUNS = 200
};
#endif
enum {
    STEPS = 10000
};

static unsigned short dice[3];
static bool allocations_fail;

static int below(int bound) {
    return (int)(nrand48(dice) % bound);
}

#define ANY(array) ((array)[below(CS_COUNT(array))])

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__wrap_malloc(size_t size);
void *__wrap_calloc(size_t count, size_t size);

void *__wrap_malloc(size_t size) {
    return allocations_fail && below(8) == 0 ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size) {
    return allocations_fail && below(8) == 0 ? NULL : __real_calloc(count, size);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static const char *const sizes[] = {
    "max=1",         "max=3",        "min=0 max=8",          "min=6",
    "min=2 max=16",  "max=40",       "max_waiting=0",        "max_waiting=20",
    "pipeline=4",    "pipeline=1",   "acquire_timeout=50ms", "acquire_timeout=3",
    "max_per_key=1", "max_per_key=3"};
static const char *const rules[] = {
    "no-clients",
    "read:max=1 write:priority=3 write:acquire_timeout=20ms report:deny=true",
    "a:max=1 b:priority=5 c:reserve=1",
    "*:max=2 a:reserve=2 a:max=3",
    "*:deny=true a: b:max=0 10.0.0.0/8:max=2",
    "a:max=1 a:on_violation=revoke b:max=1 b:on_violation=refuse *:max_waiting=1",
    "a:priority=-1 b:priority=2 c:priority=1 c:max=1 c:on_violation=log"};
static const char *const others[] = {
    "limit=16",           "limit=64",   "idle_timeout=200ms", "idle_timeout=60", "max_lifetime=1",
    "max_lifetime=false", "max_uses=2", "max_uses=false",     "check_after=0",   "check_after=1"};
static const char *const clients[] = {NULL, NULL, "a", "a", "b", "c", "d", "10.0.0.1", "10.0.0.2", "(other)"};
static const char *const works[] = {NULL, "read", "read", "write", "report"};
static const char *const keys[] = {NULL, NULL, NULL, NULL, NULL, "hot", "hot", "warm"};
static const cs_time spans[] = {0, MS / 10, MS, MS, 2 * MS, 5 * MS, 20 * MS, 300 * MS};

static cs_link *any_link(cs_link *list) {
    cs_link *link = list->next;
    for (int skip = below(4); skip > 0 && link->next != list; skip--)
        link = link->next;
    return link == list ? NULL : link;
}

static cs_slot *any_slot(void) {
    return (cs_slot *)any_link(cs_pool_slots(rig.pool, (cs_slot_state)below(CS_SLOT_STATES)));
}

static void arrive(void) {
    rig_caller *caller = rig_doing(rig_caller_new(ANY(clients), ANY(spans)), ANY(works), ANY(keys));
    caller->kept = false;
    caller->dirty = below(10) == 0;
    caller->waiter.internal = below(40) == 0;
    caller->waiter.share_key = below(2) && !caller->waiter.internal && !caller->waiter.key ? &rig : NULL;
    allocations_fail = below(100) == 0;
    rig_ask(caller);
    allocations_fail = false;
}

static void configure_without_memory(void) {
    cistern_options *options = rig_options(ANY(rules));
    allocations_fail = true;
    if (below(2))
        cs_pool_configure(rig.pool, options, rig.now, NULL);
    else
        cs_pool_decide(rig.pool, options, NULL, rig.now, NULL);
    allocations_fail = false;
    cistern_options_free(options);
}

static void change_settings(void) {
    switch (below(8)) {
    case 0:
        rig_configure(below(2) ? ANY(sizes) : ANY(rules));
        break;
    case 1:
        rig_configure(ANY(others));
        break;
    case 2:
        rig_decide(below(2) ? ANY(sizes) : ANY(rules));
        break;
    case 3:
        rig_override(below(2) ? ANY(sizes) : NULL, ANY(spans));
        break;
    case 4:
        cs_pool_set_fleet(rig.pool,
                          below(2) ? NULL : &(cs_fleet){.members = 2, .share = below(12), .spare = below(2)},
                          "", rig.now);
        break;
    case 5:
        configure_without_memory();
        break;
    case 6:
        rig_decide(NULL);
        break;
    default:
        cs_pool_pause(rig.pool, below(4) == 0, rig.now);
    }
}

static void disturb(void) {
    static const rig_server servers[] = {SERVER_UP, SERVER_UP,      SERVER_UP,
                                         SERVER_UP, SERVER_REFUSES, SERVER_FROZEN};
    cs_slot *slot = any_slot();
    cs_link *caller = any_link(&rig.callers);
    switch (below(9)) {
    case 0:
        rig.server = ANY(servers);
        break;
    case 1:
        rig_kill_connections();
        rig.sees_death = below(2);
        break;
    case 2:
        if (slot)
            cs_pool_condemn(rig.pool, slot, below(2) ? CISTERN_CLOSE_BROKEN : CISTERN_CLOSE_KILLED, rig.now);
        break;
    case 3:
        cs_pool_probe(rig.pool, rig.now);
        break;
    case 4:
        cs_pool_replace_all(rig.pool, slot, rig.now);
        break;
    case 5:
        rig.connect_time = ANY(spans) + MS;
        rig.cleanup_time = ANY(spans);
        rig.check_time = ANY(spans);
        rig.close_time = ANY(spans);
        break;
    case 6:
        rig_run(below(3000) * MS);
        break;
    default:
        if (caller)
            rig_leave(CS_CONTAINER(caller, rig_caller, link));
    }
}

/* Whatever happened, the pool comes back whole once the trouble ends, and then closes to nothing. */
static void recover_and_close(void) {
    rig.server = SERVER_UP;
    rig.connect_time = rig.check_time = rig.close_time = rig.cleanup_time = MS;
    cs_pool_pause(rig.pool, false, rig.now);
    cs_pool_set_fleet(rig.pool, NULL, "", rig.now);
    rig_settle();
    rig_run(4 * SECOND);
    assert_true(rig_decide(NULL) && rig_override(NULL, 0));
    assert_true(rig_configure("no-clients min=3 max=12 limit=12 max_uses=false max_lifetime=false "
                              "idle_timeout=60 acquire_timeout=3"));
    rig_run(30 * SECOND); /* by when no other work is expected */
    assert_true(cs_list_empty(&rig.callers));
    assert_in_range(rig_stats()->idle, 3, 12);
    rig.sees_death = true;
    rig_crowd(12, NULL, SECOND);
    rig_run(500 * MS);
    assert_int_equal(cs_pool_count(rig.pool, CS_SLOT_BUSY), 12);
    cs_pool_close(rig.pool, false, rig.now);
    rig_settle();
    rig_run(2 * SECOND);
    assert_int_equal(rig_stats()->total, 0);
    assert_int_equal(rig_stats()->acquired, rig_stats()->released);
}

static unsigned current_seed;

static void run(unsigned seed) {
    current_seed = seed;
    dice[0] = 0x330E;
    dice[1] = (unsigned short)seed;
    dice[2] = (unsigned short)(seed >> 16);
    rig_make("connect_timeout=1 acquire_timeout=1", seed);
    rig.mask = seed % 4 == 0 ? ~0U : 0;
    int busyness = 30 + below(50);
    for (int i = 0; i < STEPS; i++) {
        int roll = below(100);
        if (roll < busyness)
            arrive();
        else if (roll < 96)
            rig_run(ANY(spans) / 4);
        else if (roll < 98)
            change_settings();
        else
            disturb();
        rig_settle();
    }
    assert_true(rig.served > 0);
    recover_and_close();
    rig_stop(NULL);
}

static int name_the_seed(void **state) {
    if (rig.pool)
        print_error("repeat with POOL_SEED=%u\n", current_seed);
    return rig_stop(state);
}

TEST(keeps_its_rules_under_any_schedule) {
    const char *chosen = getenv("POOL_SEED");
    for (unsigned seed = 1; seed <= (chosen ? 1 : RUNS); seed++)
        run(chosen ? (unsigned)strtoul(chosen, NULL, 10) : seed);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(keeps_its_rules_under_any_schedule, name_the_seed)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
