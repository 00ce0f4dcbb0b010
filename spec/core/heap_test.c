/* The heap, against a plain search of the same items. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "base/heap.h"
#include "base/time.h"

enum {
    ITEMS = 100,
    STEPS = 20000
};

typedef struct {
    cs_heap_node node;
    cs_time deadline; /* CS_NEVER while it is not in the heap */
} item;

static bool is_earlier(const cs_heap_node *a, const cs_heap_node *b) {
    return ((const item *)a)->deadline < ((const item *)b)->deadline;
}

static void the_earliest_deadline_comes_first(void **state) {
    (void)state;
    unsigned short dice[3] = {1, 2, 3};
    cs_heap heap = {.before = is_earlier};
    item items[ITEMS];
    for (size_t i = 0; i < ITEMS; i++)
        items[i] = (item){.deadline = CS_NEVER};
    size_t largest = 0;
    for (cs_time now = 0; now < STEPS; now++) {
        long kind = nrand48(dice) % 4;
        item *chosen = kind == 0 && heap.root ? (item *)heap.root : &items[nrand48(dice) % ITEMS];
        cs_heap_remove(&heap, &chosen->node);
        chosen->deadline = kind == 0 ? CS_NEVER : now + (kind == 1 ? 500 : nrand48(dice) % 1000);
        if (kind != 0)
            cs_heap_insert(&heap, &chosen->node);
        cs_time earliest = CS_NEVER;
        size_t count = 0;
        for (size_t i = 0; i < ITEMS; i++) {
            earliest = cs_earlier(earliest, items[i].deadline);
            count += items[i].deadline < CS_NEVER;
        }
        assert_int_equal(heap.root ? ((item *)heap.root)->deadline : CS_NEVER, earliest);
        largest = count > largest ? count : largest;
    }
    assert_true(largest > ITEMS / 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_earliest_deadline_comes_first)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
