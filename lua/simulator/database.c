#include "simulator/database.h"

#include <stdlib.h>

static csl_transaction *timer_owner(const cs_heap_node *node) {
    return CS_CONTAINER(node, csl_transaction, timer);
}

static bool is_due_before(const cs_heap_node *a, const cs_heap_node *b) {
    return timer_owner(a)->due < timer_owner(b)->due;
}

static void plan_next_timer(csl_database *database) {
    cs_time due = database->timers.root ? timer_owner(database->timers.root)->due : CS_NEVER;
    database->next_timer = cs_earlier(due, database->incidents.next_change);
}

bool csl_database_init(csl_database *database, const csl_scenario *scenario, cs_time origin) {
    *database = (csl_database){.timers.before = is_due_before};
    cs_list_init(&database->active);
    cs_list_init(&database->blocked);
    bool ok = csl_capacity_init(&database->capacity, scenario) &&
              csl_rows_init(&database->rows, scenario->hold_count) &&
              csl_incidents_init(&database->incidents, scenario, origin);
    plan_next_timer(database);
    return ok;
}

void csl_database_free(csl_database *database) {
    free(database->capacity.speeds);
    csl_rows_free(&database->rows);
    csl_incidents_free(&database->incidents);
}

static void move_timer(csl_database *database, csl_transaction *transaction, cs_time due) {
    cs_heap_remove(&database->timers, &transaction->timer);
    transaction->due = due;
    if (due < CS_NEVER)
        cs_heap_insert(&database->timers, &transaction->timer);
    plan_next_timer(database);
}

static inline void set_timer(csl_database *database, csl_transaction *transaction, cs_time due) {
    if (due != transaction->due)
        move_timer(database, transaction, due);
}

/* `until` is CS_NEVER for a step that something other than the clock ends. */
static inline void enter(csl_database *database, csl_transaction *transaction, csl_step step, cs_time until) {
    transaction->step = step;
    transaction->until = until;
    set_timer(database, transaction, cs_earlier(until, transaction->deadline));
}

static void begin_lock_wait(csl_database *database, csl_transaction *transaction, csl_step step, cs_time now,
                            cs_time until) {
    transaction->blocked_at = now;
    cs_list_push_back(&database->blocked, &transaction->blocked_link);
    enter(database, transaction, step, until);
}

static void end_lock_wait(csl_transaction *transaction, cs_time now) {
    transaction->lock_wait += now - transaction->blocked_at;
    cs_list_remove(&transaction->blocked_link);
}

static void enter_network(csl_database *database, csl_transaction *transaction, csl_step step, cs_time mean,
                          cs_time now) {
    enter(database, transaction, step,
          cs_after(now, cs_from_seconds(cs_to_seconds(mean) * transaction->size * transaction->slowed)));
}

static inline void run(csl_database *database, csl_transaction *transaction, cs_time now) {
    if (transaction->row) {
        transaction->row->locked_at = now;
        transaction->size *= 1 + transaction->kind->contention * (double)transaction->row->waiting;
    }
    enter(database, transaction, CSL_STEP_RUNNING, CS_NEVER);
    csl_capacity_start(&database->capacity, &transaction->running,
                       transaction->kind->cost * transaction->size * transaction->slowed, now);
}

static inline void take_locks(csl_database *database, csl_transaction *transaction, cs_time now) {
    const csl_kind *kind = transaction->kind;
    const csl_incident *lock = transaction->table_lock = csl_incidents_lock(&database->incidents, kind, now);
    if (lock) {
        begin_lock_wait(database, transaction, CSL_STEP_TABLE_LOCK, now,
                        database->incidents.origin + lock->to);
        return;
    }
    if (!kind->locks_row ||
        csl_rows_lock(&database->rows, (uint64_t)kind->table_number << 32 | transaction->key,
                      &transaction->row_link, &transaction->row))
        run(database, transaction, now);
    else
        begin_lock_wait(database, transaction, CSL_STEP_ROW_LOCK, now, CS_NEVER);
}

void csl_database_begin(csl_database *database, csl_transaction *transaction, cs_time now) {
    cs_list_push_back(&database->active, &transaction->link);
    transaction->slowed = csl_incidents_factor(&database->incidents, transaction->kind);
    transaction->cancelled = transaction->revoked = false;
    transaction->began = now;
    transaction->lock_wait = 0;
    transaction->row = NULL;
    transaction->due = CS_NEVER;
    if (transaction->kind->network > 0)
        enter_network(database, transaction, CSL_STEP_NETWORK, transaction->kind->network, now);
    else
        take_locks(database, transaction, now);
}

void csl_database_revoke(csl_database *database, csl_transaction *transaction, cs_time now) {
    transaction->revoked = true;
    transaction->deadline = now;
    set_timer(database, transaction, now);
}

static inline csl_transaction *end(csl_database *database, csl_transaction *transaction, cs_time now) {
    cs_list_remove(&transaction->link);
    set_timer(database, transaction, CS_NEVER);
    cs_link *link = transaction->row ? csl_rows_unlock(&database->rows, transaction->row) : NULL;
    if (link) {
        csl_transaction *successor = CS_CONTAINER(link, csl_transaction, row_link);
        end_lock_wait(successor, now);
        run(database, successor, now);
    }
    return transaction;
}

static csl_transaction *cancel(csl_database *database, csl_transaction *transaction, cs_time now) {
    transaction->cancelled = true;
    if (transaction->step == CSL_STEP_RUNNING) {
        csl_capacity_cancel(&database->capacity, &transaction->running, now);
    } else if (transaction->step == CSL_STEP_TABLE_LOCK) {
        end_lock_wait(transaction, now);
    } else if (transaction->step == CSL_STEP_ROW_LOCK) {
        end_lock_wait(transaction, now);
        csl_rows_withdraw(transaction->row, &transaction->row_link);
        transaction->row = NULL;
    }
    return end(database, transaction, now);
}

static csl_transaction *on_timer(csl_database *database, csl_transaction *transaction, cs_time now) {
    if (transaction->due == transaction->deadline)
        return cancel(database, transaction, now);
    if (transaction->step == CSL_STEP_LOCKED_NETWORK)
        return end(database, transaction, now);
    if (transaction->step == CSL_STEP_TABLE_LOCK)
        end_lock_wait(transaction, now);
    take_locks(database, transaction, now);
    return NULL;
}

/* A slowdown acts on what is left of the requests that are under way as it starts and as it ends. */
static void take_changes(csl_database *database, cs_time now) {
    csl_incidents_advance(&database->incidents);
    CS_EACH(link, &database->active) {
        csl_transaction *transaction = CS_CONTAINER(link, csl_transaction, link);
        double slowed = csl_incidents_factor(&database->incidents, transaction->kind);
        if (slowed == transaction->slowed)
            continue;
        double change = slowed / transaction->slowed;
        transaction->slowed = slowed;
        if (transaction->step == CSL_STEP_RUNNING)
            csl_capacity_stretch(&database->capacity, &transaction->running, change, now);
        else if (transaction->step == CSL_STEP_NETWORK || transaction->step == CSL_STEP_LOCKED_NETWORK)
            enter(database, transaction, transaction->step,
                  cs_after(now, cs_from_seconds(cs_to_seconds(transaction->until - now) * change)));
    }
    plan_next_timer(database);
}

csl_transaction *csl_database_step(csl_database *database, cs_time now) {
    if (database->next_timer < database->capacity.next_end) {
        if (database->next_timer < database->incidents.next_change)
            return on_timer(database, timer_owner(database->timers.root), now);
        take_changes(database, now);
        return NULL;
    }
    csl_transaction *transaction =
        CS_CONTAINER(csl_capacity_finish(&database->capacity), csl_transaction, running);
    if (transaction->kind->locked_network == 0)
        return end(database, transaction, now);
    enter_network(database, transaction, CSL_STEP_LOCKED_NETWORK, transaction->kind->locked_network, now);
    return NULL;
}
