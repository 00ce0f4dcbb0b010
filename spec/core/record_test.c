/* A recording in virtual time, and with a disk, a clock and memory that fail. spec/record reads real ones
 * back. */
#include "pool_rig.h"

#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "api_kit.h"
#include "base/text.h"
#include "record/writer.h"

#define START 1794355200 /* 2026-11-11 */

/* ---- Faults ---- */

static atomic_long until_failure = -1, room_on_disk = -1, clock_jump;
static atomic_bool disk_hangs, is_hanging;

#define WRAP(name, parameters, arguments)                                                                    \
    void *__real_##name parameters;                                                                          \
    void *__wrap_##name parameters {                                                                         \
        return atomic_fetch_sub(&until_failure, 1) != 0 ? __real_##name arguments : NULL;                    \
    }

WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
WRAP(reallocarray, (void *old, size_t count, size_t size), (old, count, size))

ssize_t __real_pwrite(int, const void *, size_t, off_t);
ssize_t __wrap_pwrite(int fd, const void *data, size_t length, off_t offset) {
    for (is_hanging = disk_hangs; disk_hangs;)
        usleep(1000);
    if (room_on_disk == 0) {
        errno = ENOSPC;
        return -1;
    }
    if (room_on_disk > 0) {
        length = length < (size_t)room_on_disk ? length : (size_t)room_on_disk;
        room_on_disk -= (long)length;
    }
    return __real_pwrite(fd, data, length, offset);
}

int __real_clock_gettime(clockid_t, struct timespec *);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
    int status = __real_clock_gettime(clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? clock_jump : 0;
    return status;
}

/* ---- A folder ---- */

static char folder[64];
static struct {
    char *text;
    size_t files, bytes;
} found;

static glob_t list(const char *pattern) {
    char path[128];
    glob_t files = {0};
    (void)snprintf(path, sizeof path, "%s/%s", folder, pattern);
    glob(path, 0, NULL, &files);
    return files;
}

static void read_folder(void) {
    glob_t files = list("2*Z-*.cistern");
    free(found.text);
    FILE *all = open_memstream(&found.text, &found.bytes);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char block[4096];
        FILE *file = fopen(files.gl_pathv[i], "r");
        for (size_t length; (length = fread(block, 1, sizeof block, file)) > 0;)
            assert_int_equal(fwrite(block, 1, length, all), length);
        assert_int_equal(fclose(file), 0);
    }
    assert_int_equal(fclose(all), 0);
    found.files = files.gl_pathc;
    globfree(&files);
}

static size_t occurrences(const char *part) {
    size_t count = 0, length = strlen(part);
    for (const char *at = found.text; *at; at++)
        count += *at == *part && strncmp(at, part, length) == 0;
    return count;
}

static void remove_folder(void) {
    glob_t files = list("*");
    for (size_t i = 0; i < files.gl_pathc; i++)
        unlink(files.gl_pathv[i]);
    globfree(&files);
    rmdir(folder);
}

/* ---- Made-up readings ---- */

static cs_reading reading;
static cs_writer writers[3];

static int set_up(void **state) {
    (void)state;
    cs_text_copy(folder, sizeof folder, "/tmp/cistern-record-XXXXXX");
    reading = (cs_reading){.second = {.time = START, .length = 1, .max = 10}, .most_bytes = 1 << 30};
    cs_list_init(&reading.notes);
    for (size_t i = 0; i < CS_COUNT(writers); i++)
        writers[i] = (cs_writer){.folder = folder, .pool = "shop", .started = START};
    return !mkdtemp(folder);
}

static int tear_down(void **state) {
    until_failure = room_on_disk = -1;
    clock_jump = 0;
    for (size_t i = 0; i < CS_COUNT(writers); i++)
        cs_writer_release(&writers[i]);
    remove_folder();
    return rig.pool ? rig_stop(state) : 0;
}

static void add_note(cs_note_type type, cs_topic topic, const char *name, const char *text) {
    cs_note *note = malloc(sizeof *note);
    *note = (cs_note){.type = type, .topic = topic, .time = reading.time, .count = 1};
    cs_text_copy(note->text, sizeof note->text, text);
    note->fields[0] = (cistern_field){name, note->text, 0};
    cs_list_push_back(&reading.notes, &note->link);
}

static void add_kind(const char *name, uint64_t arrivals) {
    cs_kind_tally *kind = &reading.second.kinds[reading.second.count++];
    *kind = (cs_kind_tally){.name.is_client = true, .tally.arrivals = arrivals};
    cs_text_copy(kind->name.text, sizeof kind->name.text, name);
}

static int write_second(cs_writer *writer) {
    reading.time = (double)reading.second.time + 1;
    int failure = cs_writer_write(writer, &reading);
    reading.second.time++;
    reading.second.count = 0;
    return failure;
}

/* ---- Tallies ---- */

static cs_tally take_all(void) {
    cs_tally sum = {0};
    size_t count = cs_pool_take_tallies(rig.pool, reading.second.kinds, true, rig.now);
    for (size_t i = 0; i < count; i++)
        cs_tally_add(&sum, &reading.second.kinds[i].tally);
    return sum;
}

TEST(loses_no_count_when_kinds_are_forgotten) {
    rig_start("min=2 max=2");
    cs_pool_tally(rig.pool, true, rig.now);
    for (int i = 0; i < 500; i++) {
        char work[32];
        (void)snprintf(work, sizeof work, "statement %d", i);
        rig_ask(rig_doing(rig_caller_new(NULL, (1 + i % 2) * MS), work, "key"));
        rig_run(2 * MS);
    }
    cs_tally sum = take_all();
    assert_true(sum.arrivals == 500 && sum.released == 500 && sum.keyed == 500 && sum.least_hold == MS);
    assert_float_equal(sum.hold_seconds, 0.75, 1e-6);
    assert_float_equal(sum.busy_seconds, 0.75, 1e-6);
    assert_int_equal(cs_pool_take_tallies(rig.pool, reading.second.kinds, true, rig.now), 0);
}

TEST(gives_a_new_statement_a_moment_to_get_its_verdict) {
    rig_start("min=2 max=2");
    cs_pool_tally(rig.pool, true, rig.now);
    rig_caller *caller = rig_doing(rig_caller_new(NULL, FOREVER), "select ? as a, ?", NULL);
    caller->waiter.has_strings = true;
    rig_ask(caller);
    cs_kind_tally *kind = reading.second.kinds;
    assert_int_equal(cs_pool_take_tallies(rig.pool, kind, false, rig.now), 0);
    rig_run(SECOND);
    assert_int_equal(cs_pool_take_tallies(rig.pool, kind, false, rig.now), 1);
    assert_true(kind->tally.arrivals == 1 && kind->tally.busy == 1 && kind->name.verdict == CS_VERDICT_NONE);
    rig_leave(caller);
}

static cs_tally call_with_keys(int calls, int hot_keys) {
    static int next;
    for (int i = 0; i < calls; i++) {
        char key[32];
        (void)snprintf(key, sizeof key, "key %d", i % 2 ? -++next : i / 2 % hot_keys);
        rig_ask(rig_doing(rig_caller_new(NULL, MS), "update", key));
        rig_run(MS);
    }
    return take_all();
}

TEST(measures_how_concentrated_keys_are_lately) {
    rig_start("min=2 max=2");
    cs_pool_tally(rig.pool, true, rig.now);
    cs_tally sum = call_with_keys(600, 4);
    assert_float_equal(sum.hot, 300, 1e-6);
    assert_float_equal(sum.hot_keys, 4, 1e-6);
    assert_float_equal(call_with_keys(2, 1).hot, 1, 1e-6);
    rig_run(11 * SECOND);
    assert_float_equal(call_with_keys(2, 1).hot, 0, 1e-6);
}

/* ---- Scrubbing ---- */

TEST(takes_addresses_out_of_names_and_nothing_else) {
    static const char *const cases[][2] = {
        {"10.1.2.3", "(address)"},
        {"user:10.1.2.3:443", "(address)"},
        {"ip-10-1-2-3", "(address)"},
        {"from [2001:db8::1]:80 now", "from (address) now"},
        {"::1", "(address)"},
        {"fe80::1%eth0", "(address)"},
        {"ip:2001:db8::7", "(address)"},
        {"::ffff:10.1.2.3", "(address)"},
        {"tenant a.b@c.org", "tenant (address)"},
        {"a%40c.org", "(address)"},
        {"postgres://u:p@h/d", "(address)"},
        {"name = 'x'", "name = ?"},
        {"set app.user to alice", "set app.user to ?"},
        {"set app.user to\"alice\"", "set app.user to ?"},
        {"set \"app.user\"to alice", "set \"app.user\"to ?"},
        {"begin;set local app.user=alice;commit", "begin;set local app.user= ?"},
        {"update t set a = b; set app.user = alice", "update t set a = b; set app.user = ?"},
        {"SET ROLE alice", "SET ROLE ?"},
        {"set local role alice", "set local role ?"},
        {"set session authorization alice", "set session authorization ?"},
        {"set session session authorization alice", "set session session authorization ?"},
        {"set time zone japan", "set time zone ?"},
        {"alter role r set app.user to alice", "alter role r set app.user to ?"},
        {"\x0A\x4D\x01\x02", "(address)"},
        {"\xC0\xA8\x41\x42", "(address)"},
        {"\xC3\xA9t\x65", NULL},
        {"set transaction read only; update t set a = b", NULL},
        {"set topics", NULL},
        {"select a::date, b::face, ?::dec from s.t.u", NULL},
        {"select ? where a @> b and c<@d", NULL},
        {"select $1::int", NULL},
        {"update t set a = b", NULL},
        {"api/v1.2.3", NULL},
        {"shop.lua:120", NULL},
        {"the boss's report", NULL},
        {"2026-11-11", NULL},
    };
    for (size_t i = 0; i < CS_COUNT(cases); i++) {
        char out[CISTERN_NAME_SIZE];
        cs_scrub_name(cases[i][0], out);
        assert_string_equal(out, cases[i][1] ? cases[i][1] : cases[i][0]);
    }
}

TEST(takes_keys_and_literals_out_of_text) {
    static const char *const cases[][2] = {
        {"SKU 42 is hot, 420 wait", "? ? is hot, 420 wait"},
        {"xsecretive and secret", "? and ?"},
        {"a = 'it''s' or b = E'x' holds", "a = ? holds"},
        {"near 'O'Brien' now", "near ?"},
        {"do $a$ x $a$ again", "do ? again"},
        {"at \"db\" for \"me\".", "at ?."},
        {"db.prod.internal:5432 is 80% full", "(address) is 80% full"},
        {"to host=db1 password=pw, per_user=3", "to (address) (address) per_user=3"},
        {"the policy's 0.5 s at 10:30:00", "the policy's 0.5 s at 10:30:00"},
    };
    cs_key_words_learn(&reading.words, "sku 42", 6);
    cs_key_words_learn(&reading.words, "secretive", 9);
    for (size_t i = 0; i < CS_COUNT(cases); i++) {
        char out[CS_SCRUBBED_SIZE];
        cs_scrub_text(&reading.words, cases[i][0], out);
        assert_string_equal(out, cases[i][1]);
    }
}

TEST(names_a_statement_in_full_only_once_the_server_has_accepted_it) {
    static const char *const names[] = {[CS_VERDICT_NONE] = "select ...",
                                        [CS_VERDICT_NEEDLESS] = "select ? as a",
                                        [CS_VERDICT_INVALID] = "(invalid)",
                                        [CS_VERDICT_VALID] = "select ? as a"};
    for (cs_verdict verdict = 0; verdict < CS_COUNT(names); verdict++) {
        char out[CISTERN_NAME_SIZE];
        cs_scrub_kind(&writers->events.aliases, &(cs_kind_name){"select ? as a", .verdict = verdict}, out);
        assert_string_equal(out, names[verdict]);
    }
}

/* ---- Files ---- */

TEST(writes_a_second_as_the_format_says) {
    add_kind("10.0.0.1", 60);
    add_kind("10.0.0.2", 5);
    add_kind("caf\xC3\xA9 \"\\\n\xFF", 1);
    assert_int_equal(write_second(writers), 0);
    read_folder();
    assert_contains(found.text, "\"id\":1,\"name\":\"(address)\",\"named\":true}\n");
    assert_contains(found.text, "\"name\":\"caf\xC3\xA9 \\\"\\\\\\u000a?\",\"client\":true}\n");
    assert_contains(found.text, "#- $d$ %$\n");
    assert_contains(writers->file, "20261111T000000Z-");
    cs_folder_name_file(writers->file, 1835481599, "process", 2);
    assert_string_equal(writers->file, "20280229T235959Z-process-2.cistern");
}

TEST(bounds_the_bytes_of_endless_kinds_and_keeps_the_heavy_ones) {
    for (int second = 0; second < 100; second++) {
        for (int i = 0; i < 100; i++) {
            char name[32];
            (void)snprintf(name, sizeof name, "user %d %d", second, i);
            add_kind(name, 1);
        }
        add_kind(second < 90 ? "early" : "late", 50);
        assert_int_equal(write_second(writers), 0);
        uint64_t arrivals = 0;
        for (size_t i = 0; i < writers->seconds.count; i++)
            arrivals += writers->seconds.groups[i].tally.arrivals;
        assert_int_equal(arrivals, 150);
        assert_int_equal(writers->seconds.groups[0].tally.arrivals, 50);
    }
    read_folder();
    assert_in_range(found.bytes, 1000, 20000);
    assert_int_equal(occurrences("\"late\""), 1);
}

TEST(lets_no_policy_crowd_out_an_action_or_an_outage) {
    char reason[256];
    for (int second = 0; second < 60; second++) {
        for (int i = 0; i < 40; i++) {
            (void)snprintf(reason, sizeof reason, "%0150d run %d.%d", 0, second, i);
            add_note(CS_NOTE_DECISION, CS_TOPIC_DECISIONS, "reason", reason);
            add_note(CS_NOTE_POLICY_ERROR, CS_TOPIC_FAULTS, "message", reason);
        }
        add_note(CS_NOTE_ACTION, CS_TOPIC_ACTIONS, "action", "pause");
        add_note(CS_NOTE_DOWN, CS_TOPIC_OUTAGES, "cause", "none");
        reading.is_last = second == 59;
        assert_int_equal(write_second(writers), 0);
    }
    read_folder();
    assert_in_range(found.bytes, 100000, 170000);
    assert_int_equal(occurrences("\"action\":"), 60);
    assert_int_equal(occurrences("\"down\""), 60);
    assert_int_equal(occurrences("run 59.39"), 1);
    size_t skipped = 0;
    for (const char *at = found.text; (at = strstr(at, "\"count\":")); at++)
        skipped += strtoul(at + strlen("\"count\":"), NULL, 10);
    assert_int_equal(skipped + occurrences(" run "), 2 * 60 * 40);
}

static void put_file(const char *name, const char *text) {
    char path[128];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "w");
    assert_true(fputs(text, file) >= 0 && fclose(file) == 0);
}

TEST(keeps_a_shared_folder_within_its_size_and_deletes_only_its_own) {
    put_file("notes.cistern", CS_RECORDING_START);
    put_file("10010101T000000Z-0123456789abcdef-1.cistern", "somebody's");
    put_file("10010101T000000Z-0123456789abcdef-2.cistern", "somebody's");
    reading.most_bytes = 16384;
    add_note(CS_NOTE_POLICY, CS_TOPIC_SETUP, "file", "sale.lua");
    add_note(CS_NOTE_DECISION, CS_TOPIC_DECISIONS, "reason", "no bots");
    for (int second = 0; second < 900; second++) {
        add_kind("browse", 100000);
        assert_int_equal(write_second(&writers[second < 300 ? 0 : second % 3]), 0);
        if (second % 50 == 49) {
            read_folder();
            assert_in_range(found.bytes, second > 600 ? 8192 : 1, 16384);
        }
    }
    glob_t first = list("*T000000Z-*"), others = list("[n1]*");
    assert_true(first.gl_pathc == 2 && others.gl_pathc == 3);
    globfree(&first);
    globfree(&others);
    assert_int_equal(occurrences("\"browse\""), found.files);
    assert_int_equal(occurrences("sale.lua"), occurrences(writers[0].process));
    assert_int_equal(occurrences("no bots"), occurrences(writers[0].process));
    for (size_t i = 0; i < CS_COUNT(writers); i++)
        assert_contains(found.text, writers[i].process);
}

TEST(leaves_no_torn_line_on_a_full_disk_and_resumes) {
    assert_int_equal(write_second(writers), 0);
    read_folder();
    size_t before = found.bytes;
    add_note(CS_NOTE_ACTION, CS_TOPIC_ACTIONS, "action", "pause");
    for (int second = 0; second < 3; second++) {
        room_on_disk = 20;
        assert_int_equal(write_second(writers), ENOSPC);
    }
    read_folder();
    assert_true(found.bytes == before && found.files == 1);
    room_on_disk = -1;
    assert_int_equal(write_second(writers), 0);
    read_folder();
    assert_true(occurrences("pause") == 1 && occurrences("\"part\":2") == 1);
}

TEST(starts_a_new_file_when_its_own_is_gone_or_time_steps_back) {
    for (int second = 0; second < 3; second++) {
        add_kind("browse", 1);
        assert_int_equal(write_second(writers), 0);
        if (second == 0)
            remove_folder();
        reading.second.time -= second;
    }
    read_folder();
    assert_true(found.files == 2 && occurrences("browse") == 2);
}

/* ---- Real pools ---- */

static void query(cistern_pool *pool, const char *key) {
    cistern_view view = CISTERN_INIT(cistern_view, .client = "caller", .key = key);
    cistern_result *result = cistern_query(pool, &view, "select 1", NULL, 0, NULL);
    assert_non_null(result);
    cistern_result_free(result);
}

static void *query_often(void *pool) {
    for (int i = 0; i < 100; i++)
        query(pool, "key");
    return NULL;
}

TEST(is_turned_on_and_off_among_threads) {
    cistern_pool *pool = open_pool(OPTIONS("max", "2"));
    cistern_options *on = OPTIONS("record", folder), *off = OPTIONS("record", "false"),
                    *sizes = OPTIONS("max", "3");
    pthread_t threads[3];
    for (size_t i = 0; i < CS_COUNT(threads); i++)
        pthread_create(&threads[i], NULL, query_often, pool);
    for (int i = 0; i < 10; i++) {
        assert_true(cistern_pool_configure(pool, on, NULL) && cistern_pool_decide(pool, sizes, "more", NULL));
        cistern_pool_record_action(pool, "deploy", NULL);
        query(pool, NULL);
        assert_true(cistern_pool_configure(pool, off, NULL));
    }
    for (size_t i = 0; i < CS_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    assert_false(cistern_pool_decide(pool, on, "", NULL) || cistern_pool_override(pool, on, 1, "", NULL));
    close_pool(pool);
    read_folder();
    assert_true(occurrences("deploy") == 10 && occurrences("\"decision\"") == 10 &&
                occurrences("\"end\"") == 10);
    cistern_options_free(on);
    cistern_options_free(off);
    cistern_options_free(sizes);
}

TEST(keeps_the_last_of_a_flood_of_decisions_and_the_actions_among_them) {
    cistern_pool *pool = open_pool(OPTIONS("record", folder));
    for (int i = 1; i <= 1000; i++) {
        char text[16];
        (void)snprintf(text, sizeof text, "%d", i);
        cistern_options *decision = OPTIONS("max_waiting", text);
        assert_true(cistern_pool_decide(pool, decision, "a whim", NULL));
        cistern_options_free(decision);
        if (i == 500)
            cistern_pool_pause(pool, false);
    }
    close_pool(pool);
    read_folder();
    assert_true(occurrences("\"max_waiting\":\"1000\"") == 1 && occurrences("resume") == 1);
    assert_true(occurrences("skipped") > 0);
}

static void decide_max(cistern_pool *pool, const char *max, const char *reason) {
    cistern_options *decision = OPTIONS("max", max);
    assert_true(cistern_pool_decide(pool, decision, reason, NULL));
    cistern_options_free(decision);
}

static cistern_pool *open_in_a_window(void) {
    cistern_pool *pool = open_pool(OPTIONS("record", folder));
    cistern_pool_record_policy(pool, "sale.lua", "1");
    cistern_pool_record_run(pool, "noon", NULL, NULL);
    decide_max(pool, "7", "crowds");
    cistern_pool_record_run_end(pool);
    return pool;
}

TEST(notes_a_window_that_changes_no_setting_once_the_run_is_over) {
    cistern_pool *pool = open_in_a_window();
    for (int run = 0; run < 2; run++) {
        cistern_pool_record_run(pool, "teatime", NULL, NULL);
        cistern_pool_record_run_end(pool);
    }
    cistern_pool_record_run(pool, "midnight", NULL, NULL);
    close_pool(pool);
    read_folder();
    assert_int_equal(occurrences("\"decision\""), 2);
    assert_true(occurrences("teatime") == 1 && occurrences("midnight") == 0);
}

TEST(notes_no_decision_for_a_policy_that_has_not_run) {
    cistern_pool *pool = open_in_a_window();
    cistern_pool_record_run(pool, "noon", NULL, NULL);
    cistern_pool_record_policy(pool, "sale.lua", "2");
    cistern_pool_record_run_end(pool);
    close_pool(pool);
    read_folder();
    assert_int_equal(occurrences("\"decision\""), 1);
}

TEST(notes_no_window_of_a_policy_that_was_removed) {
    cistern_pool *pool = open_in_a_window();
    cistern_pool_record_policy(pool, NULL, NULL);
    cistern_pool_record_run(pool, "noon", NULL, NULL);
    cistern_pool_record_run_end(pool);
    assert_true(cistern_pool_decide(pool, NULL, "removed", NULL));
    close_pool(pool);
    read_folder();
    assert_true(occurrences("\"decision\"") == 2 && occurrences("noon") == 1);
}

TEST(hides_the_reason_of_a_run_whose_policy_is_replaced_meanwhile) {
    cistern_pool *pool = open_in_a_window();
    cistern_pool_record_run(pool, NULL, "cap alice", "cap ?");
    cistern_pool_record_policy(pool, "sale.lua", "2");
    decide_max(pool, "3", "cap alice");
    close_pool(pool);
    read_folder();
    assert_true(occurrences("alice") == 0 && occurrences("cap ?") > 0);
}

TEST(keeps_a_relative_folder_where_it_was) {
    char *before = getcwd(NULL, 0);
    assert_int_equal(chdir(folder), 0);
    cistern_options *options = OPTIONS("record", ".");
    assert_int_equal(chdir(before), 0);
    free(before);
    close_pool(open_pool(options));
    read_folder();
    assert_int_equal(occurrences("\"end\""), 1);
}

TEST(holds_up_no_query_or_close_for_a_disk_that_hangs) {
    disk_hangs = true;
    cistern_pool *pool = open_pool(OPTIONS("record", folder));
    while (!*stats_of(pool).record_error)
        query(pool, NULL), usleep(20000);
    assert_contains(stats_of(pool).record_error, "does not answer");
    close_pool(pool);
    assert_true(is_hanging);
    disk_hangs = false;
    while (read_folder(), occurrences("\"end\"") == 0)
        usleep(1000);
}

/* A line that covered the jump would give its length after a run of zeros. */
TEST(goes_on_when_the_clock_is_set) {
    for (int sign = -1; sign <= 1; sign += 2) {
        cistern_pool *pool = open_pool(OPTIONS("record", folder, "min", "0"));
        clock_jump += sign * 7200L;
        close_pool(pool);
    }
    read_folder();
    assert_int_equal(occurrences("\"end\""), 2);
    assert_int_equal(occurrences("#####"), 0);
}

TEST(survives_each_failed_allocation) {
    cistern_pool *pool = open_pool(OPTIONS("min", "1", "max", "1"));
    cistern_options *on = OPTIONS("record", folder), *off = OPTIONS("record", "false");
    query(pool, NULL);
    long failing = 0;
    for (bool failed = true; failed; failing++) {
        until_failure = failing;
        cistern_pool_configure(pool, on, NULL);
        cistern_view view = CISTERN_INIT(cistern_view, .key = "key");
        cistern_result_free(cistern_query(pool, &view, "select 1", NULL, 0, NULL));
        cistern_pool_pause(pool, false);
        while (!cistern_pool_configure(pool, off, NULL))
            continue;
        usleep(2000);
        failed = atomic_exchange(&until_failure, -1) < 0;
    }
    close_pool(pool);
    read_folder();
    assert_true(failing > 10 && found.files > 10);
    assert_int_equal(occurrences("\n{"), occurrences("}\n") - 1);
    cistern_options_free(on);
    cistern_options_free(off);
}

#define IN_FOLDER(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(loses_no_count_when_kinds_are_forgotten),
        IN_FOLDER(gives_a_new_statement_a_moment_to_get_its_verdict),
        IN_FOLDER(measures_how_concentrated_keys_are_lately),
        IN_FOLDER(takes_addresses_out_of_names_and_nothing_else),
        IN_FOLDER(takes_keys_and_literals_out_of_text),
        IN_FOLDER(names_a_statement_in_full_only_once_the_server_has_accepted_it),
        IN_FOLDER(writes_a_second_as_the_format_says),
        IN_FOLDER(bounds_the_bytes_of_endless_kinds_and_keeps_the_heavy_ones),
        IN_FOLDER(lets_no_policy_crowd_out_an_action_or_an_outage),
        IN_FOLDER(keeps_a_shared_folder_within_its_size_and_deletes_only_its_own),
        IN_FOLDER(leaves_no_torn_line_on_a_full_disk_and_resumes),
        IN_FOLDER(starts_a_new_file_when_its_own_is_gone_or_time_steps_back),
        IN_FOLDER(is_turned_on_and_off_among_threads),
        IN_FOLDER(keeps_the_last_of_a_flood_of_decisions_and_the_actions_among_them),
        IN_FOLDER(notes_a_window_that_changes_no_setting_once_the_run_is_over),
        IN_FOLDER(notes_no_decision_for_a_policy_that_has_not_run),
        IN_FOLDER(notes_no_window_of_a_policy_that_was_removed),
        IN_FOLDER(hides_the_reason_of_a_run_whose_policy_is_replaced_meanwhile),
        IN_FOLDER(keeps_a_relative_folder_where_it_was),
        IN_FOLDER(holds_up_no_query_or_close_for_a_disk_that_hangs),
        IN_FOLDER(goes_on_when_the_clock_is_set),
        IN_FOLDER(survives_each_failed_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
