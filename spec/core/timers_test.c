/* A loop's deadlines, against a plain search of the same tasks. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "loop/timers.h"

enum {
    TASKS = 100,
    STEPS = 20000
};

static cs_task tasks[TASKS];
static cs_timers timers;

static int set_up(void **state) {
    (void)state;
    cs_timers_init(&timers);
    for (size_t i = 0; i < TASKS; i++) {
        tasks[i] = (cs_task){.deadline = CS_NEVER};
        cs_list_init(&tasks[i].in_order);
    }
    return 0;
}

static void the_earliest_deadline_comes_first(void **state) {
    (void)state;
    unsigned short dice[3] = {1, 2, 3};
    size_t largest_heap = 0;
    for (cs_time now = 0; now < STEPS; now++) {
        long kind = nrand48(dice) % 4;
        cs_task *first = cs_timers_first(&timers);
        cs_task *task = kind == 0 && first ? first : &tasks[nrand48(dice) % TASKS];
        cs_timers_set(&timers, task, kind == 0 ? CS_NEVER : now + (kind == 1 ? 500 : nrand48(dice) % 1000));
        cs_time earliest = CS_NEVER;
        size_t in_heap = 0;
        for (size_t i = 0; i < TASKS; i++) {
            earliest = cs_earlier(earliest, tasks[i].deadline);
            in_heap += tasks[i].in_heap.prev || timers.heap.root == &tasks[i].in_heap;
        }
        assert_int_equal(cs_timers_next(&timers), earliest);
        largest_heap = in_heap > largest_heap ? in_heap : largest_heap;
    }
    assert_true(largest_heap > TASKS / 4);
}

static void a_few_fixed_timeouts_need_no_heap(void **state) {
    (void)state;
    static const cs_time timeouts[CS_TIMER_LISTS] = {5000, 60000, 800};
    for (cs_time now = 0; now < STEPS; now++) {
        cs_timers_set(&timers, &tasks[now % TASKS], now + timeouts[now % CS_TIMER_LISTS]);
        assert_null(timers.heap.root);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_earliest_deadline_comes_first, set_up),
        cmocka_unit_test_setup(a_few_fixed_timeouts_need_no_heap, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
