/* The state of one run, shared by the simulator's files. */
#ifndef CSL_SIMULATOR_WORLD_H
#define CSL_SIMULATOR_WORLD_H

#include "budget/share.h"
#include "pool/pool.h"
#include "simulator/database.h"
#include "simulator/traffic.h"

#define CSL_CLIENTS 8 /* that a policy is shown; only one makes requests */

typedef struct csl_world csl_world;

typedef struct {
    csl_world *world;
    cs_pool *pool;
    const cs_settings *settings;
    cs_link waiting;    /* requests, by deadline */
    cs_link connecting; /* connections, by the time that they will be ready */
    cs_time due;        /* no later than the first of its timers */

    csl_policy *policy;
    cistern_stats at_last_run;
    double was_busy;                          /* connections, on average, in the interval that ended then */
    cistern_client_info clients[CSL_CLIENTS]; /* at the last run */
    size_t client_count;
    cs_time next_run, next_glance;

    cs_fleet fleet;
    int64_t claim;
    int64_t demands[CS_BUDGET_MEMORY / CS_SECOND]; /* at the latest renewals */
} csl_process;

/* Counters added up over the processes. */
typedef struct {
    uint64_t arrivals, timeouts, rejected, opened, connect_errors, resizes;
    double open_seconds, busy_seconds, max_seconds;
    cistern_histogram wait;
} csl_totals;

struct csl_world {
    const csl_scenario *scenario;
    csl_outcome *outcome;
    cs_time now;
    cs_time origin, end; /* of the trace */
    cs_time due;         /* no later than any process's `due`, `next_renewal` and `period_end` */
    bool out_of_memory;

    csl_traffic traffic;
    csl_database database;
    csl_process *processes;
    cistern_options *configured;
    int64_t sessions; /* open on the server */
    cs_link spare;    /* requests to use again */

    cs_budget_member *members;
    size_t renewals;
    cs_time next_renewal; /* CS_NEVER without a budget */

    size_t period;
    cs_time period_start, period_end;
    csl_totals at_period_start;
    size_t note_capacity, period_notes;
};

/* run.c: carries out the effects of a call that changed the process's pool. */
void csl_process_settle(csl_process *process);

/* budget.c: call it at `next_renewal`, which it moves on. */
void csl_budget_renew(csl_world *world);

/* policies.c: runs a process's policy as the live runner does. */
bool csl_process_load_policy(csl_process *process, cistern_error **error);
/* Call it at `next_glance`, which it moves on. */
void csl_process_glance(csl_process *process);

/* record.c: fills in the outcome. */
bool csl_record_start(csl_world *world);
/* Call it at `period_end`, which it moves on. */
void csl_record_period(csl_world *world);
void csl_record_note(csl_process *process, csl_note_kind kind, const char *text);
void csl_record_finish(csl_world *world);

#endif
