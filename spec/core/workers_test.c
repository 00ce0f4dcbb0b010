/* The worker pool's threads, queue, futures and shutdown. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "workers/executor.h"
#include "workers_kit.h"

static atomic_int runs;
static char trail[32];

static cistern_error *leave_mark(void *mark) {
    trail[strlen(trail)] = *(const char *)mark;
    return NULL;
}

static cistern_error *break_down(void *message) {
    return cistern_error_new(CISTERN_TASK_FAILED, "%s", (const char *)message);
}

static cistern_error *note_thread(void *out) {
    *(pthread_t *)out = pthread_self();
    return NULL;
}

static int forget_runs(__attribute__((unused)) void **state) {
    runs = 0;
    memset(trail, 0, sizeof trail);
    return 0;
}

#define COUNTING(...) TASK(count_run, .argument = &runs, __VA_ARGS__)

TEST(adds_a_thread_whenever_work_waits_and_lets_the_extra_ones_go) {
    cistern_workers_settings settings = sized(1, 3, 100);
    settings.keep_alive = 0.01;
    cistern_workers *workers = open_workers(settings);
    gate held = {0};
    assert_int_equal(stats_of(workers).threads, 1);
    occupy(workers, &held, 3);
    cistern_future *last = must_submit(workers, COUNTING());
    assert_int_equal(stats_of(workers).threads, 3);
    assert_int_equal(stats_of(workers).queued, 1);
    held.open = true;
    assert_int_equal(ending_of(last), CISTERN_OK);
    EVENTUALLY(stats_of(workers).threads == 1);
    assert_int_equal(stats_of(workers).peak_threads, 3);
    close_workers(workers);
}

TEST(reuses_an_idle_thread) {
    cistern_workers *workers = open_workers(sized(0, 8, 100));
    assert_int_equal(stats_of(workers).threads, 0);
    for (int i = 0; i < 50; i++)
        assert_int_equal(ending_of(must_submit(workers, COUNTING())), CISTERN_OK);
    cistern_workers_stats stats = stats_of(workers);
    assert_int_equal(stats.threads_started, 1);
    assert_int_equal(stats.completed, 50);
    assert_int_equal(stats.run.count, 50);
    close_workers(workers);
}

static cistern_error *check_turn(void *turn) {
    return (intptr_t)turn == runs++ ? NULL : cistern_error_new(CISTERN_TASK_FAILED, "out of turn");
}

TEST(keeps_strict_order_and_the_bound_through_bursts) {
    cistern_workers_settings settings = {.size = sizeof settings};
    cistern_workers_preset(CISTERN_PRESET_SINGLE, &settings);
    settings.queue = 10000;
    cistern_workers *workers = open_workers(settings);
    intptr_t turn = 0;
    for (int burst = 0; burst < 3; burst++) {
        gate held = {0};
        occupy(workers, &held, 1);
        while (try_execute(workers, TASK(check_turn, .argument = (void *)turn)) == CISTERN_OK)
            turn++;
        assert_int_equal(turn, (burst + 1) * settings.queue);
        held.open = true;
        EVENTUALLY(stats_of(workers).active == 0);
    }
    assert_int_equal(runs, turn);
    assert_int_equal(stats_of(workers).failed, 0);
    close_workers(workers);
}

static void check_order(cistern_order at_first, cistern_order later, const char *expected) {
    static char marks[] = "abcdef";
    static const int priorities[] = {0, 5, -1, 5, 9, 0};
    forget_runs(NULL);
    cistern_workers_settings settings = sized(0, 1, 100);
    settings.order = at_first;
    cistern_workers *workers = open_workers(settings);
    gate held = {0};
    occupy(workers, &held, 1);
    for (int i = 0; i < 6; i++) {
        cistern_future *future =
            must_submit(workers, TASK(leave_mark, .argument = &marks[i], .priority = priorities[i]));
        if (marks[i] == 'f')
            assert_true(cistern_future_cancel(future));
        cistern_future_unref(future);
    }
    settings.order = later;
    assert_true(cistern_workers_configure(workers, &settings, NULL));
    held.open = true;
    close_workers(workers);
    assert_string_equal(trail, expected);
}

TEST(runs_tasks_in_the_chosen_order) {
    check_order(CISTERN_FIFO, CISTERN_FIFO, "abcde");
    check_order(CISTERN_LIFO, CISTERN_LIFO, "edcba");
    check_order(CISTERN_PRIORITY, CISTERN_PRIORITY, "ebdac");
    check_order(CISTERN_FIFO, CISTERN_PRIORITY, "ebdac");
    check_order(CISTERN_PRIORITY, CISTERN_LIFO, "edcba");
}

static cistern_workers *full_workers(cistern_on_full on_full, double timeout, gate *held,
                                     cistern_future **queued) {
    cistern_workers_settings settings = sized(0, 1, 1);
    settings.on_full = on_full;
    settings.submit_timeout = timeout;
    cistern_workers *workers = open_workers(settings);
    occupy(workers, held, 1);
    *queued = must_submit(workers, COUNTING());
    return workers;
}

TEST(rejects_when_full_and_leaves_the_argument_to_the_caller) {
    gate held = {0};
    cistern_future *queued;
    cistern_workers *workers = full_workers(CISTERN_REJECT, 0, &held, &queued);
    cistern_error *error = NULL;
    assert_null(cistern_workers_submit(workers, COUNTING(.release = count_call), &error));
    assert_non_null(strstr(cistern_error_message(error), "1 of 1 threads busy, 1 tasks queued"));
    assert_string_equal(cistern_error_detail(error, "retry_after"), "1");
    assert_int_equal(take_code(error), CISTERN_OVERLOADED);
    assert_int_equal(stats_of(workers).rejected, 1);
    held.open = true;
    assert_int_equal(ending_of(queued), CISTERN_OK);
    close_workers(workers);
    assert_int_equal(runs, 1);
}

TEST(drops_the_oldest_task_for_a_new_one) {
    gate held = {0};
    cistern_future *queued;
    cistern_workers *workers = full_workers(CISTERN_DROP_OLDEST, 0, &held, &queued);
    cistern_future *newer = must_submit(workers, COUNTING());
    assert_int_equal(ending_of(queued), CISTERN_CANCELLED);
    held.open = true;
    assert_int_equal(ending_of(newer), CISTERN_OK);
    close_workers(workers);
    assert_int_equal(runs, 1);
}

TEST(lets_the_caller_run_a_task_unless_it_is_an_event_loop) {
    gate held = {0};
    cistern_future *queued;
    cistern_workers *workers = full_workers(CISTERN_CALLER_RUNS, 0, &held, &queued);
    pthread_t ran_on;
    assert_int_equal(ending_of(must_submit(workers, TASK(note_thread, .argument = &ran_on))), CISTERN_OK);
    assert_true(pthread_equal(ran_on, pthread_self()));
    assert_int_equal(try_execute(workers, COUNTING(.in_loop = true)), CISTERN_OVERLOADED);
    assert_int_equal(stats_of(workers).caller_ran, 1);
    held.open = true;
    cistern_future_unref(queued);
    close_workers(workers);
}

TEST(waits_for_room_no_longer_than_the_deadline) {
    gate held = {0};
    cistern_future *queued;
    cistern_workers *workers = full_workers(CISTERN_WAIT, 0.02, &held, &queued);
    double began = cistern_now();
    assert_int_equal(try_execute(workers, COUNTING(.release = count_call)), CISTERN_TIMEOUT);
    assert_true(cistern_now() - began >= 0.02);
    assert_int_equal(try_execute(workers, COUNTING(.in_loop = true)), CISTERN_OVERLOADED);
    held.open = true;
    cistern_future_unref(queued);
    close_workers(workers);
    assert_int_equal(runs, 1);
}

TEST(lets_waiting_callers_in_by_turn_and_turns_them_away_at_shutdown) {
    gate held = {0};
    cistern_future *queued, *first_admission, *second_admission;
    cistern_workers *workers = full_workers(CISTERN_WAIT, PATIENCE, &held, &queued);
    cistern_future *first = cistern_workers_offer(workers, COUNTING(), &first_admission, NULL);
    cistern_future *second = cistern_workers_offer(workers, COUNTING(), &second_admission, NULL);
    assert_false(cistern_future_done(first_admission));
    assert_true(cistern_future_cancel(queued));
    assert_true(cistern_future_done(first_admission));
    assert_false(cistern_future_done(second_admission));
    cistern_workers_shutdown(workers, 0);

    cistern_error *error = NULL;
    assert_true(cistern_workers_end_offer(workers, first, NULL));
    assert_false(cistern_workers_end_offer(workers, second, &error));
    assert_int_equal(take_code(error), CISTERN_CLOSED);
    held.open = true;
    assert_int_equal(ending_of(first), CISTERN_OK);
    cistern_future_unref(second);
    cistern_future_unref(queued);
    close_workers(workers);
    assert_int_equal(runs, 1);
}

TEST(resizes_while_tasks_run) {
    cistern_workers_settings settings = sized(0, 1, 100);
    cistern_workers *workers = open_workers(settings);
    gate held = {0};
    for (int i = 0; i < 4; i++)
        assert_int_equal(try_execute(workers, TASK(wait_at_gate, .argument = &held)), CISTERN_OK);
    settings.max = 4;
    assert_true(cistern_workers_configure(workers, &settings, NULL));
    EVENTUALLY(held.entered == 4);
    settings.max = 2;
    assert_true(cistern_workers_configure(workers, &settings, NULL));
    assert_int_equal(stats_of(workers).threads, 4);
    held.open = true;
    EVENTUALLY(stats_of(workers).threads == 2 && stats_of(workers).completed == 4);
    close_workers(workers);
}

TEST(keeps_a_decision_above_the_configuration_and_under_the_limit) {
    cistern_workers_settings settings = sized(1, 2, 100);
    settings.limit = 6;
    cistern_workers *workers = open_workers(settings);
    assert_true(cistern_workers_decide(workers, 3, 50, "peak", NULL));
    settings.max = 4;
    assert_true(cistern_workers_configure(workers, &settings, NULL));
    assert_int_equal(stats_of(workers).max, 6);
    assert_int_equal(stats_of(workers).threads, 3);
    assert_true(cistern_workers_decide(workers, CISTERN_KEEP, CISTERN_WITHDRAW, NULL, NULL));
    assert_int_equal(stats_of(workers).min, 3);
    assert_int_equal(stats_of(workers).max, 4);
    assert_false(cistern_workers_decide(workers, 3, 2, NULL, NULL));
    assert_false(cistern_workers_decide(workers, 0, 0, NULL, NULL));
    cistern_workers_shutdown(workers, 0);
    assert_false(cistern_workers_decide(workers, 1, 2, NULL, NULL));
    close_workers(workers);
}

TEST(moves_both_sizes_when_a_decision_sets_one_past_the_other) {
    cistern_workers *workers = open_workers(sized(0, 2, 100));
    assert_true(cistern_workers_decide(workers, CISTERN_KEEP, 3, NULL, NULL));
    assert_true(cistern_workers_decide(workers, 5, CISTERN_KEEP, NULL, NULL));
    assert_int_equal(stats_of(workers).min, 5);
    assert_int_equal(stats_of(workers).max, 5);
    assert_true(cistern_workers_decide(workers, CISTERN_KEEP, 1, NULL, NULL));
    assert_true(cistern_workers_decide(workers, CISTERN_KEEP, 8, NULL, NULL));
    assert_int_equal(stats_of(workers).min, 1);
    close_workers(workers);
}

TEST(refuses_bad_settings_and_tasks) {
    cistern_workers_settings bad[] = {sized(3, 2, 1), sized(0, 0, 1), sized(0, 1, -1),
                                      sized(0, 1, 1), sized(0, 1, 1), {0}};
    bad[3].keep_alive = NAN;
    bad[4].order = 7;
    cistern_workers *workers = cistern_workers_new(NULL, NULL, NULL, NULL);
    for (size_t i = 0; i < CS_COUNT(bad); i++) {
        cistern_error *error = NULL;
        assert_null(cistern_workers_new("bad", &bad[i], NULL, &error));
        assert_int_equal(take_code(error), CISTERN_INVALID);
        assert_false(cistern_workers_configure(workers, &bad[i], NULL));
    }
    assert_int_equal(try_execute(workers, &(cistern_task){.run = count_run}), CISTERN_INVALID);
    assert_int_equal(try_execute(workers, TASK(NULL)), CISTERN_INVALID);
    assert_int_equal(try_execute(workers, COUNTING(.after = -1)), CISTERN_INVALID);
    assert_int_equal(try_execute(workers, COUNTING(.every = 1, .delay = 1)), CISTERN_INVALID);
    close_workers(workers);
}

TEST(gives_a_tasks_error_to_its_future_even_after_the_pool_is_gone) {
    cistern_workers *workers = open_workers(sized(0, 1, 1));
    cistern_future *future = must_submit(workers, TASK(break_down, .argument = "no paper"));
    EVENTUALLY(stats_of(workers).failed == 1);
    close_workers(workers);
    cistern_error *error = NULL;
    assert_false(cistern_future_cancel(future));
    assert_false(cistern_future_wait(future, 0, &error));
    assert_string_equal(cistern_error_message(error), "no paper");
    cistern_error_free(error);
    assert_int_equal(ending_of(future), CISTERN_TASK_FAILED);
}

TEST(waits_for_all_or_for_the_first) {
    cistern_workers *workers = open_workers(sized(0, 2, 0));
    gate slow = {0}, quick = {0};
    cistern_future *futures[] = {must_submit(workers, TASK(wait_at_gate, .argument = &slow)),
                                 must_submit(workers, TASK(wait_at_gate, .argument = &quick))};
    size_t index;
    cistern_error *error = NULL;
    assert_false(cistern_future_wait_any(futures, 0, 1, &index, NULL));
    assert_false(cistern_future_wait_any(futures, 2, 0.002, &index, &error));
    assert_int_equal(take_code(error), CISTERN_PENDING);
    quick.open = true;
    assert_true(cistern_future_wait_any(futures, 2, PATIENCE, &index, NULL));
    assert_int_equal(index, 1);
    assert_false(cistern_future_wait_all(futures, 2, 0.002, NULL));
    slow.open = true;
    assert_true(cistern_future_wait_all(futures, 2, INFINITY, NULL));
    assert_int_equal(ending_of(futures[0]) + ending_of(futures[1]), CISTERN_OK);
    close_workers(workers);
}

TEST(asks_a_running_task_to_stop_and_tells_each_watcher_once) {
    cistern_workers *workers = open_workers(sized(0, 1, 0));
    gate held = {0};
    atomic_int told = 0, withdrawn = 0;
    cistern_future *future = must_submit(workers, TASK(wait_at_gate, .argument = &held));
    assert_true(cistern_future_watch(future, count_call, &told, NULL));
    assert_true(cistern_future_watch(future, count_call, &withdrawn, NULL));
    assert_true(cistern_future_unwatch(future, count_call, &withdrawn));
    EVENTUALLY(held.entered == 1);
    assert_false(cistern_future_cancel(future));
    close_workers(workers);
    assert_true(cistern_future_watch(future, count_call, &told, NULL));
    assert_false(cistern_future_unwatch(future, count_call, &told));
    assert_int_equal(told, 2);
    assert_int_equal(withdrawn, 0);
    assert_int_equal(ending_of(future), CISTERN_CANCELLED);
}

TEST(runs_a_delayed_task_no_sooner_than_asked) {
    cistern_workers *workers = open_workers(sized(0, 1, 0));
    double began = cistern_now();
    cistern_future *never = must_submit(workers, COUNTING(.after = 3600));
    assert_int_equal(ending_of(must_submit(workers, COUNTING(.after = 0.02))), CISTERN_OK);
    assert_true(cistern_now() - began >= 0.02);
    assert_int_equal(stats_of(workers).scheduled, 1);
    assert_true(cistern_future_cancel(never));
    assert_int_equal(ending_of(never), CISTERN_CANCELLED);
    close_workers(workers);
    assert_int_equal(runs, 1);
}

TEST(queues_a_delayed_task_behind_those_that_came_before_it_was_due) {
    static char marks[] = "abcd";
    cistern_workers *workers = open_workers(sized(1, 1, 100));
    gate held = {0};
    occupy(workers, &held, 1);
    double due = cistern_now() + 0.2;
    cistern_future *delayed = must_submit(workers, TASK(leave_mark, .argument = &marks[3], .after = 0.2));
    usleep(20000); /* for the timer's thread to fall asleep */
    for (int i = 0; i < 3; i++)
        assert_int_equal(try_execute(workers, TASK(leave_mark, .argument = &marks[i])), CISTERN_OK);
    bool in_time = cistern_now() < due;
    /* Any look at the pool would empty the inbox. */
    EVENTUALLY(cistern_now() > due + 0.1);
    held.open = true;
    assert_int_equal(ending_of(delayed), CISTERN_OK);
    close_workers(workers);
    if (in_time)
        assert_string_equal(trail, "abcd");
}

TEST(skips_the_runs_that_a_slow_one_covered) {
    cistern_workers *workers = open_workers(sized(0, 4, 100));
    gate held = {0};
    cistern_future *future = must_submit(workers, TASK(wait_at_gate, .argument = &held, .every = 0.005));
    EVENTUALLY(held.entered == 1);
    assert_false(cistern_future_wait(future, 0.1, NULL));
    assert_int_equal(held.entered + stats_of(workers).queued, 1);
    double opened = cistern_now();
    held.open = true;
    EVENTUALLY(held.entered >= 6);
    assert_true(cistern_now() - opened >= 4 * 0.005);
    assert_true(cistern_future_cancel(future));
    assert_int_equal(ending_of(future), CISTERN_CANCELLED);
    close_workers(workers);
}

TEST(keeps_a_fixed_delay_between_runs_until_one_fails) {
    cistern_workers *workers = open_workers(sized(0, 1, 0));
    double began = cistern_now();
    cistern_future *steady = must_submit(workers, COUNTING(.delay = 0.005));
    cistern_future *failing = must_submit(workers, TASK(break_down, .argument = "once", .delay = 0.001));
    EVENTUALLY(runs >= 4);
    assert_true(cistern_now() - began >= 3 * 0.005);
    assert_int_equal(ending_of(failing), CISTERN_TASK_FAILED);
    assert_int_equal(stats_of(workers).failed, 1);
    close_workers(workers);
    assert_int_equal(ending_of(steady), CISTERN_CANCELLED);
}

TEST(finishes_what_it_accepted_at_a_graceful_shutdown) {
    cistern_workers *workers = open_workers(sized(0, 1, 10));
    gate held = {0};
    occupy(workers, &held, 1);
    cistern_future *queued = must_submit(workers, COUNTING());
    cistern_future *soon = must_submit(workers, COUNTING(.after = 0.02));
    cistern_future *late = must_submit(workers, COUNTING(.after = 3600));
    cistern_workers_shutdown(workers, 60);
    assert_int_equal(try_execute(workers, COUNTING()), CISTERN_CLOSED);
    cistern_error *error = NULL;
    assert_false(cistern_workers_wait(workers, 0.001, &error));
    assert_int_equal(take_code(error), CISTERN_PENDING);
    held.open = true;
    assert_int_equal(ending_of(queued), CISTERN_OK);
    assert_int_equal(ending_of(soon), CISTERN_OK);
    assert_int_equal(ending_of(late), CISTERN_CANCELLED);
    close_workers(workers);
}

static void note_dropped(__attribute__((unused)) void *context, cistern_future *future) {
    leave_mark(cistern_future_argument(future));
}

TEST(returns_what_never_ran_at_an_immediate_shutdown) {
    cistern_workers *workers = open_workers(sized(0, 1, 10));
    gate held = {0};
    occupy(workers, &held, 1);
    cistern_future *queued = must_submit(workers, TASK(break_down, .argument = "q"));
    assert_int_equal(try_execute(workers, TASK(break_down, .argument = "t", .after = 3600)), CISTERN_OK);
    assert_int_equal(cistern_workers_shutdown_now(workers, note_dropped, NULL), 2);
    assert_string_equal(trail, "qt");
    assert_int_equal(ending_of(queued), CISTERN_CANCELLED);
    close_workers(workers);
}

typedef struct {
    cs_work_item item;
    cistern_workers *workers;
    int laps;
} relay;

static void run_relay(cs_work_item *item) {
    relay *self = CS_CONTAINER(item, relay, item);
    if (self->laps++ == 0)
        cistern_workers_unref(self->workers);
    if (self->laps < 100 && cs_workers_post(self->workers, item, run_relay, NULL))
        return;
    runs += self->laps;
    free(self);
}

TEST(lets_an_item_drop_its_own_pool_and_post_itself_again) {
    atomic_int freed = 0;
    cistern_workers_hooks hooks =
        CISTERN_INIT(cistern_workers_hooks, .context = &freed, .release = count_call);
    relay *self = calloc(1, sizeof *self);
    self->workers = cistern_workers_new("relay", NULL, &hooks, NULL);
    assert_true(cs_workers_post(self->workers, &self->item, run_relay, NULL));
    EVENTUALLY(freed == 1);
    assert_int_equal(runs, 100);
}

static void count_event(void *counts, const cistern_workers_event *event) {
    ((atomic_int *)counts)[event->type]++;
}

TEST(calls_the_hooks_that_are_selected) {
    atomic_int counts[CISTERN_WORKERS_RESIZE + 1] = {0};
    cistern_workers_hooks hooks =
        CISTERN_INIT(cistern_workers_hooks, .context = counts, .event = count_event, .mask = UINT32_MAX);
    cistern_workers_settings settings = sized(1, 1, 0);
    cistern_workers *workers = cistern_workers_new("hooked", &settings, &hooks, NULL);
    assert_int_equal(ending_of(must_submit(workers, COUNTING())), CISTERN_OK);
    cistern_workers_select(workers, ~(1U << CISTERN_WORKERS_TASK_START | 1U << CISTERN_WORKERS_TASK_END));
    assert_int_equal(ending_of(must_submit(workers, COUNTING())), CISTERN_OK);
    assert_true(cistern_workers_decide(workers, CISTERN_KEEP, 2, NULL, NULL));
    cistern_workers_shutdown(workers, 0);
    assert_int_equal(try_execute(workers, COUNTING()), CISTERN_CLOSED);
    close_workers(workers);
    for (size_t type = 0; type < CS_COUNT(counts); type++)
        assert_int_equal(counts[type], 1);
}

#define DAWDLE 0.05

static void dawdle(__attribute__((unused)) void *argument) {
    usleep((useconds_t)(DAWDLE * 1e6));
}

TEST(counts_the_release_of_one_task_as_the_next_ones_wait) {
    for (int held = 0; held <= 1; held++) {
        cistern_workers *workers = open_workers(sized(1, 1, 10));
        gate first = {0};
        occupy(workers, &first, 1);
        if (held)
            cistern_future_unref(must_submit(workers, COUNTING(.release = dawdle)));
        else
            assert_int_equal(try_execute(workers, COUNTING(.release = dawdle)), CISTERN_OK);
        cistern_future *last = must_submit(workers, COUNTING());
        first.open = true;
        assert_int_equal(ending_of(last), CISTERN_OK);
        assert_true(stats_of(workers).wait.sum >= DAWDLE * 0.99);
        close_workers(workers);
    }
}

static bool has_spares(cistern_workers *workers) {
    const cs_inbox *inbox = &workers->state.inbox;
    cs_workers_lock(workers);
    bool found = !cs_list_empty(&inbox->spent) || !cs_list_empty(&inbox->spares);
    cs_workers_unlock(workers);
    return found;
}

TEST(gives_back_the_memory_of_a_burst) {
    enum {
        BURST = 20000
    };
    cistern_workers *workers = open_workers(sized(1, 1, BURST));
    gate first = {0};
    occupy(workers, &first, 1);
    for (int i = 0; i < BURST; i++)
        assert_int_equal(try_execute(workers, COUNTING()), CISTERN_OK);
    first.open = true;
    EVENTUALLY(stats_of(workers).completed == BURST + 1);
    assert_int_equal(stats_of(workers).wait.count, BURST + 1);
    EVENTUALLY(!has_spares(workers));
    close_workers(workers);
}

TEST(releases_and_announces_dropped_futures_in_a_burst) {
    enum {
        BURST = 1000
    };
    static atomic_int told;
    cistern_workers *workers = open_workers(sized(1, 1, BURST));
    gate first = {0};
    occupy(workers, &first, 1);
    for (int i = 0; i < BURST; i++) {
        cistern_future *future = must_submit(workers, COUNTING(.release = count_call));
        if (i % 2)
            assert_true(cistern_future_watch(future, count_call, &told, NULL));
        cistern_future_unref(future);
    }
    first.open = true;
    close_workers(workers);
    assert_int_equal(runs, 2 * BURST); /* a run and a release for each */
    assert_int_equal(told, BURST / 2);
}

#define CASE(name) cmocka_unit_test_setup(name, forget_runs)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(adds_a_thread_whenever_work_waits_and_lets_the_extra_ones_go),
        CASE(reuses_an_idle_thread),
        CASE(keeps_strict_order_and_the_bound_through_bursts),
        CASE(runs_tasks_in_the_chosen_order),
        CASE(rejects_when_full_and_leaves_the_argument_to_the_caller),
        CASE(drops_the_oldest_task_for_a_new_one),
        CASE(lets_the_caller_run_a_task_unless_it_is_an_event_loop),
        CASE(waits_for_room_no_longer_than_the_deadline),
        CASE(lets_waiting_callers_in_by_turn_and_turns_them_away_at_shutdown),
        CASE(resizes_while_tasks_run),
        CASE(keeps_a_decision_above_the_configuration_and_under_the_limit),
        CASE(moves_both_sizes_when_a_decision_sets_one_past_the_other),
        CASE(refuses_bad_settings_and_tasks),
        CASE(gives_a_tasks_error_to_its_future_even_after_the_pool_is_gone),
        CASE(waits_for_all_or_for_the_first),
        CASE(asks_a_running_task_to_stop_and_tells_each_watcher_once),
        CASE(runs_a_delayed_task_no_sooner_than_asked),
        CASE(queues_a_delayed_task_behind_those_that_came_before_it_was_due),
        CASE(skips_the_runs_that_a_slow_one_covered),
        CASE(keeps_a_fixed_delay_between_runs_until_one_fails),
        CASE(finishes_what_it_accepted_at_a_graceful_shutdown),
        CASE(returns_what_never_ran_at_an_immediate_shutdown),
        CASE(lets_an_item_drop_its_own_pool_and_post_itself_again),
        CASE(calls_the_hooks_that_are_selected),
        CASE(counts_the_release_of_one_task_as_the_next_ones_wait),
        CASE(gives_back_the_memory_of_a_burst),
        CASE(releases_and_announces_dropped_futures_in_a_burst),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
