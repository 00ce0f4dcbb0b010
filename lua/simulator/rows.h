/* The modelled database's row locks. Only a locked row takes memory, so a table may have any number. */
#ifndef CSL_SIMULATOR_ROWS_H
#define CSL_SIMULATOR_ROWS_H

#include "base/list.h"
#include "base/time.h"

typedef struct csl_row {
    struct csl_row *next; /* in its bucket, or among the unused */
    uint64_t id;
    cs_time locked_at; /* by its present holder; the caller sets it */
    cs_link waiters;   /* in order of arrival */
    size_t waiting;
} csl_row;

typedef struct {
    csl_row *all, *unused;
    csl_row **buckets;
    size_t size;
} csl_rows;

/* At most `size` rows are locked at once. Call csl_rows_free after a failure too. */
bool csl_rows_init(csl_rows *rows, size_t size);
void csl_rows_free(csl_rows *rows);
/* Sets *row. True if the caller now has its lock; otherwise `waiter` is queued for it. */
bool csl_rows_lock(csl_rows *rows, uint64_t id, cs_link *waiter, csl_row **row);
/* Returns the waiter that now has the lock, or NULL. */
cs_link *csl_rows_unlock(csl_rows *rows, csl_row *row);
void csl_rows_withdraw(csl_row *row, cs_link *waiter);

#endif
