/* The modelled database: what a request goes through while it holds a connection. */
#ifndef CSL_SIMULATOR_DATABASE_H
#define CSL_SIMULATOR_DATABASE_H

#include "simulator/capacity.h"
#include "simulator/incidents.h"
#include "simulator/rows.h"

/* In this order. Only a running transaction takes any of the server's capacity. */
typedef enum {
    CSL_STEP_NETWORK,
    CSL_STEP_TABLE_LOCK,
    CSL_STEP_ROW_LOCK,
    CSL_STEP_RUNNING,
    CSL_STEP_LOCKED_NETWORK
} csl_step;

typedef struct {
    /* Set by the caller. */
    const csl_kind *kind;
    double size; /* as a multiple of the kind's mean */
    uint32_t key;
    cs_time deadline; /* when it is cancelled, or CS_NEVER */
    /* Set by the database. */
    bool cancelled; /* at its deadline, or because it was */
    bool revoked;
    cs_time began, lock_wait;
    /* The rest is the database's own. */
    cs_link link;  /* among the `active` */
    double slowed; /* by this factor */
    csl_step step;
    cs_time until;      /* the end of its step, or CS_NEVER */
    cs_time blocked_at; /* when its present wait for a lock began */
    cs_link blocked_link;
    const csl_incident *table_lock; /* that it waits for, in that step */
    csl_running running;
    csl_row *row; /* that it has locked or waits for, or NULL */
    cs_link row_link;
    cs_heap_node timer;
    cs_time due; /* the end of its step or its deadline; CS_NEVER unless it is among the timers */
} csl_transaction;

typedef struct {
    csl_capacity capacity;
    csl_rows rows;
    csl_incidents incidents;
    cs_link active;
    cs_link blocked; /* the transactions that wait for a lock, the longest first */
    cs_heap timers;
    cs_time next_timer; /* or the incidents' next change; CS_NEVER if there is neither */
} csl_database;

/* It has room for `hold_count` transactions. Call csl_database_free after a failure too. */
bool csl_database_init(csl_database *database, const csl_scenario *scenario, cs_time origin);
void csl_database_free(csl_database *database);
void csl_database_begin(csl_database *database, csl_transaction *transaction, cs_time now);
/* The transaction is cancelled as an event of this instant. */
void csl_database_revoke(csl_database *database, csl_transaction *transaction, cs_time now);

static inline cs_time csl_database_next_event(const csl_database *database) {
    return cs_earlier(database->capacity.next_end, database->next_timer);
}

/* Call it at the next event. It returns the transaction that has thereby ended, or NULL. */
csl_transaction *csl_database_step(csl_database *database, cs_time now);

#endif
