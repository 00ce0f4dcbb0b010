#include "simulator/rows.h"

#include <stdlib.h>

bool csl_rows_init(csl_rows *rows, size_t size) {
    *rows = (csl_rows){.size = size};
    rows->unused = rows->all = calloc(size, sizeof(csl_row));
    rows->buckets = calloc(size, sizeof(csl_row *));
    for (size_t i = 1; rows->all && i < size; i++)
        rows->all[i - 1].next = &rows->all[i];
    return rows->all && rows->buckets;
}

void csl_rows_free(csl_rows *rows) {
    free(rows->all);
    free(rows->buckets);
}

/* Where the row is linked, or the end of its bucket if it is not locked. */
static csl_row **place_of(csl_rows *rows, uint64_t id) {
    csl_row **place = &rows->buckets[id % rows->size];
    while (*place && (*place)->id != id)
        place = &(*place)->next;
    return place;
}

bool csl_rows_lock(csl_rows *rows, uint64_t id, cs_link *waiter, csl_row **row) {
    csl_row **place = place_of(rows, id);
    if (*place) {
        *row = *place;
        cs_list_push_back(&(*row)->waiters, waiter);
        (*row)->waiting++;
        return false;
    }
    *row = *place = rows->unused;
    rows->unused = rows->unused->next;
    **row = (csl_row){.id = id};
    cs_list_init(&(*row)->waiters);
    return true;
}

cs_link *csl_rows_unlock(csl_rows *rows, csl_row *row) {
    if (row->waiting > 0) {
        row->waiting--;
        return cs_list_pop_front(&row->waiters);
    }
    *place_of(rows, row->id) = row->next;
    row->next = rows->unused;
    rows->unused = row;
    return NULL;
}

void csl_rows_withdraw(csl_row *row, cs_link *waiter) {
    cs_list_remove(waiter);
    row->waiting--;
}
