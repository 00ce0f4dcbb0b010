/* Options, client rules as they are written, and the layers of settings. */
#include "options/options.h"
#include "pool_rig.h"

static void refused(const char *options, const char *cause) {
    assert_false(rig_configure(options));
    assert_contains(rig_error, cause);
}

static void assert_sizes(int64_t min, int64_t max) {
    assert_int_equal(rig_stats()->min, min);
    assert_int_equal(rig_stats()->max, max);
}

static void append(void *text, const char *client, const char *name, const char *value) {
    size_t used = strlen(text);
    (void)snprintf((char *)text + used, 2048 - used, "%s:%s=%s ", client ? client : "", name ? name : "",
                   value ? value : "");
}

TEST(has_the_documented_defaults) {
    rig_start("");
    const cs_settings *settings = cs_pool_settings(rig.pool);
    assert_string_equal(settings->name, "default");
    assert_sizes(2, 10);
    assert_int_equal(settings->limit, 64);
    assert_int_equal(settings->max_waiting, 4096);
    assert_int_equal(settings->acquire_timeout, 5 * SECOND);
    assert_int_equal(settings->query_timeout, 60 * SECOND);
    assert_int_equal(settings->idle_timeout, 600 * SECOND);
    assert_int_equal(settings->max_lifetime, 1800 * SECOND);
    assert_int_equal(settings->max_hold, 300 * SECOND);
    assert_int_equal(settings->max_uses, INT64_MAX);
    assert_int_equal(settings->max_result_size, 256 << 20);
    assert_null(settings->url);
}

TEST(a_default_gives_way_to_a_chosen_size) {
    rig_start("max=1");
    assert_sizes(1, 1);
    assert_true(rig_configure("max=100"));
    assert_sizes(2, 100);
    assert_int_equal(rig_stats()->limit, 100);
    rig_stop(NULL);
    rig_start("limit=4");
    assert_sizes(2, 4);
}

TEST(reads_durations_and_sizes_as_people_write_them) {
    static const char *const cases[][3] = {
        {"max_hold", "250ms", "0.25"},  {"max_hold", "1h30m", "5400"},
        {"max_hold", " 2 MIN ", "120"}, {"max_hold", "1e-3", "0.001"},
        {"max_hold", "false", "false"}, {"max_hold", "inf", "false"},
        {"max", "10.0", "10"},          {"max_result_size", "64MB", "67108864"},
        {"reset", "Always", "always"},  {"warn_at", ".5", "0.5"},
        {"acquire_timeout", "0", "0"}};
    cistern_options *options = cistern_options_new();
    for (size_t i = 0; i < CS_COUNT(cases); i++) {
        assert_true(cistern_options_set(options, cases[i][0], cases[i][1], NULL));
        assert_string_equal(cistern_options_get(options, cases[i][0]), cases[i][2]);
    }
    cistern_options_free(options);
}

TEST(refuses_bad_options_by_cause_and_changes_nothing) {
    rig_start("min=3 max=5");
    refused("max_wating=1", "did you mean \"max_waiting\"");
    refused("clents=x", "did you mean \"clients\"");
    refused("clients=x", "cannot be set to a plain value");
    refused("max=9 min=10", "min (10) must not be more than max (9)");
    refused("max=2", "min (3) must not be more than max (2)");
    refused("limit=4", "max (5) must not be more than limit (4)");
    refused("max=0", "at least 1");
    refused("max=1e9", "at most");
    refused("max=2.5", "whole number");
    refused("max=nan", "whole number");
    refused("acquire_timeout=-1", "must not be negative");
    refused("acquire_timeout=false", "must be a duration");
    refused("acquire_timeout=inf", "finite");
    refused("query_timeout=0", "or false");
    refused("query_timeout=5parsecs", "must be a duration");
    refused("query_timeout=1m30", "must be a duration");
    refused("query_timeout=", "must be a duration");
    refused("reset=maybe", "auto, always or never");
    refused("warn_at=80", "from 0 to 1");
    refused("name=other", "cannot change");
    refused("budget.name=db", "needs a total");
    refused("budget.total=9", "needs a name");
    assert_sizes(3, 5);
    assert_int_equal(rig.events[CISTERN_EVENT_RESIZE], 0);
}

TEST(never_shows_a_secret) {
    rig_start("url=postgres://u:hunter2@h/d password=hunter2 user=u");
    static const char *const misplaced[] = {"max=postgres://u:hunter2@h", "host=postgres://u:hunter2@h",
                                            "database=password=hunter2", "max_hold=u:hunter2@h"};
    for (size_t i = 0; i < CS_COUNT(misplaced); i++) {
        assert_false(rig_configure(misplaced[i]));
        assert_null(strstr(rig_error, "hunter2"));
    }
    char text[2048] = "";
    cistern_options *configured = cs_pool_configured(rig.pool);
    cistern_options_each(configured, append, text);
    assert_contains(text, ":user=u ");
    assert_null(strstr(text, "hunter2"));
    assert_null(cistern_options_get(configured, "url"));
    assert_string_equal(cs_options_values(configured)->password, "hunter2");
    cistern_options_free(configured);
}

TEST(refuses_bad_rules_and_keeps_the_old_ones) {
    rig_start("max=4 spam:deny=true");
    static const char *const ranges[] = {"10.2.0.0/33", "10.2.0/16",   "10.2.0.300/24", "10.2.0.0/",
                                         "10.2.0.0/x",  "10.2.0.0/-1", "::1/129",       "fe80:::1/64",
                                         "10.2.0.256",  "10.2.*.*",    "2001:zz::/32"};
    for (size_t i = 0; i < CS_COUNT(ranges); i++) {
        char text[64];
        (void)snprintf(text, sizeof text, "%s:max=1", ranges[i]);
        refused(text, "malformed range");
    }
    refused("a:reserv=1", "did you mean \"reserve\"");
    refused("a:reserve=3 b:reserve=2", "add up to 5, which is more than max (4)");
    refused("a:reserve=3 a:max=2", "more than its max");
    refused("a:reserve=1 a:deny=true", "denied");
    refused("*:reserve=1 *:max=2", "shared = true");
    refused("a:max=-1", "clients[\"a\"]: max must be at least 0");
    refused("10.0.0.0/8:max=1 10.1.0.0/8:max=2", "the same range");
    assert_int_equal(rig_call("spam", MS)->code, CISTERN_DENIED);
}

TEST(matches_a_name_then_the_narrowest_range_then_the_default) {
    cistern_options *options =
        rig_options("10.0.0.0/8: 10.2.0.0/16: 10.2.0.9: 10.3.128.0/17: 2001:db8::/32: api/v1: *:");
    const cs_rules *rules = cs_options_rules(options);
    static const char *const cases[][2] = {{"10.2.0.9", "10.2.0.9"},
                                           {"10.2.7.1", "10.2.0.0/16"},
                                           {"::ffff:10.2.7.1", "10.2.0.0/16"},
                                           {"10.3.127.255", "10.0.0.0/8"},
                                           {"10.3.128.0", "10.3.128.0/17"},
                                           {"2001:DB8:1::5", "2001:db8::/32"},
                                           {"2001:db9::5", "*"},
                                           {"11.0.0.1", "*"},
                                           {"api/v1", "api/v1"},
                                           {"", "*"}};
    for (size_t i = 0; i < CS_COUNT(cases); i++)
        assert_string_equal(rules->items[cs_rules_match(rules, cases[i][0])]->name, cases[i][1]);
    cistern_options_free(options);
}

TEST(each_layer_outranks_the_one_below) {
    rig_start("min=2 max=10 limit=30");
    assert_true(rig_decide("max=20"));
    assert_true(rig_configure("max=12"));
    assert_sizes(2, 20);
    assert_true(rig_override("max=5", SECOND));
    assert_true(rig_decide("max=25"));
    assert_sizes(2, 5);
    rig_run(SECOND);
    assert_sizes(2, 25);
    assert_contains(rig.last_event[CISTERN_EVENT_RESIZE], "the override ended");
    assert_true(rig_override("min=99", SECOND));
    assert_sizes(30, 30);
    cs_pool_set_fleet(rig.pool, &(cs_fleet){.members = 2, .total = 9, .share = 3}, "share", rig.now);
    assert_sizes(3, 3);
    assert_contains(rig.last_event[CISTERN_EVENT_RESIZE], "clamped_by=budget asked_min=99");
    cs_pool_set_fleet(rig.pool, NULL, "none", rig.now);
    assert_true(rig_override(NULL, 0));
    assert_true(rig_decide(NULL));
    assert_sizes(2, 12);
}

TEST(reports_a_clamp_once_and_a_repeat_never) {
    rig_start("max=8 limit=8");
    for (int i = 0; i < 3; i++)
        assert_true(rig_decide("max=1e9"));
    assert_int_equal(rig.events[CISTERN_EVENT_RESIZE], 1);
    assert_contains(rig.last_event[CISTERN_EVENT_RESIZE], "min=2 max=8 reason=why source=policy");
    assert_contains(rig.last_event[CISTERN_EVENT_RESIZE], "clamped_by=limit");
    for (int i = 0; i < 3; i++)
        assert_true(rig_decide("max=4 reports:max=1"));
    assert_int_equal(rig.events[CISTERN_EVENT_RESIZE], 2);
}

TEST(the_newer_size_wins_when_min_and_max_cross) {
    rig_start("min=4 max=10");
    assert_true(rig_decide("max=3"));
    assert_sizes(3, 3);
    assert_true(rig_decide("min=20"));
    assert_sizes(20, 20);
    assert_true(rig_decide("max=6"));
    assert_sizes(6, 6);
    assert_false(rig_decide("min=9 max=8"));
    assert_false(rig_decide("limit=99"));
    assert_contains(rig_error, "a policy cannot set limit");
    assert_false(rig_decide("budget.total=5"));
    assert_false(rig_decide("a:reserve=7"));
    assert_false(rig_override("a:max=1", SECOND));
    assert_sizes(6, 6);
}

TEST(a_decision_can_withdraw_the_earlier_ones) {
    rig_start("");
    assert_true(rig_decide("max=20 max_waiting=1"));
    cistern_options *decision = rig_options("max=15");
    cistern_options_withdraw_others(decision);
    assert_true(cs_pool_decide(rig.pool, decision, NULL, rig.now, NULL));
    cistern_options_free(decision);
    assert_sizes(2, 15);
    assert_int_equal(rig_stats()->max_waiting, 4096);
}

TEST(a_policys_rules_leave_the_other_configured_rules_in_force) {
    rig_start("reports:max=5 *:deny=true");
    assert_true(rig_decide("reports:deny=true"));
    assert_int_equal(rig_call("reports", MS)->code, CISTERN_DENIED);
    assert_int_equal(rig_call("stranger", MS)->code, CISTERN_DENIED);
    assert_true(rig_decide("no-clients"));
    assert_int_equal(rig_call("reports", MS)->state, CALLER_HOLDING);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(has_the_documented_defaults),
        RIG_TEST(a_default_gives_way_to_a_chosen_size),
        RIG_TEST(reads_durations_and_sizes_as_people_write_them),
        RIG_TEST(refuses_bad_options_by_cause_and_changes_nothing),
        RIG_TEST(never_shows_a_secret),
        RIG_TEST(refuses_bad_rules_and_keeps_the_old_ones),
        RIG_TEST(matches_a_name_then_the_narrowest_range_then_the_default),
        RIG_TEST(each_layer_outranks_the_one_below),
        RIG_TEST(reports_a_clamp_once_and_a_repeat_never),
        RIG_TEST(the_newer_size_wins_when_min_and_max_cross),
        RIG_TEST(a_decision_can_withdraw_the_earlier_ones),
        RIG_TEST(a_policys_rules_leave_the_other_configured_rules_in_force),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
