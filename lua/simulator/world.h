/* The state of one run, shared by the simulator's files. */
#ifndef CSL_SIMULATOR_WORLD_H
#define CSL_SIMULATOR_WORLD_H

#include "budget/demand.h"
#include "pool/pool.h"
#include "sandbox/schedule.h"
#include "simulator/database.h"
#include "simulator/traffic.h"

/* Callers that pause before a retry are in no pool's queue, so nothing else bounds their memory. */
#define CSL_MOST_PAUSING 400000

typedef struct csl_world csl_world;

typedef struct {
    csl_world *world;
    cs_pool *pool;
    const cs_settings *settings;
    cs_heap waiting;     /* requests, by deadline */
    cs_link connecting;  /* connections, by the time that they will be ready */
    cs_time due;         /* no later than the first of its timers */
    cs_time released_at; /* when a connection last came back */

    csl_policy *policy;
    csl_schedule schedule;
    csl_reading at_last_run;
    double was_busy;      /* connections, on average, in the interval that ended then */
    uint64_t fingerprint; /* of what it last decided beside sizes */
    bool failed;          /* that run did, or its decision was refused */
    cs_time next_run, next_poll;

    cs_fleet fleet;
    int64_t claim;
    cs_demand_memory demand;
} csl_process;

typedef struct {
    cs_slot slot;
    cs_link link; /* while it connects, or a cancel is on its way */
    cs_time ready_at;
    csl_transaction *holder; /* or NULL */
} csl_connection;

struct csl_world {
    const csl_scenario *scenario;
    csl_outcome *outcome;
    cs_time now;
    cs_time origin, end; /* of the trace */
    cs_time due;         /* no later than any process's `due`, `next_renewal` and `period_end` */
    bool out_of_memory;
    bool is_draining; /* the pools have stopped */

    csl_traffic traffic;
    csl_database database;
    csl_locks locks; /* as last read */
    cs_time locks_stale_at;
    int64_t *blocked_by; /* a count for each incident, which is 0 but while the locks are read */
    csl_process *processes;
    cistern_options *configured;
    int64_t sessions; /* open on the server */

    size_t waiting;     /* requests, in all the pools */
    cs_heap retries;    /* requests that pause before another attempt */
    size_t pausing;     /* how many those are */
    cs_time next_retry; /* CS_NEVER if there is none */
    cs_link spare;      /* requests to use again */
    struct csl_request *last_made;

    cs_budget_member *members;
    cs_time next_renewal; /* CS_NEVER without a budget */

    size_t period;
    cs_time period_start, period_end;
    cistern_stats at_period_start;
    csl_kind_outcome *kinds_at_period_start;
    size_t note_capacity, period_notes;
};

/* run.c: carries out the effects of a call that changed the process's pool. */
void csl_process_run_effects(csl_process *process);
void csl_process_wake_by(csl_process *process, cs_time time);
void csl_process_release(csl_process *process, cs_slot *slot);

/* requests.c. */
void csl_requests_init(csl_world *world);
/* Call these three at the traffic's next request, at `next_retry`, and at the database's next event. */
void csl_requests_arrive(csl_world *world);
void csl_requests_retry(csl_world *world);
void csl_requests_proceed(csl_world *world);
/* The waiter has left its pool's queue. */
void csl_requests_answer(csl_world *world, cs_waiter *waiter);
cs_time csl_requests_next_timeout(const csl_process *process);
void csl_requests_time_out(csl_process *process);
/* Lets those that still hold connections end, without the pools. */
void csl_requests_drain(csl_world *world);
void csl_requests_free(csl_world *world);

/* budget.c: call it at `next_renewal`, which it moves on. */
void csl_budget_renew(csl_world *world);

/* locks.c: the database's lock waits as a process's policy sees them. NULL if the scenario models no lock, or
 * the process could not ask. */
const csl_locks *csl_process_locks(csl_process *process, const cistern_stats *stats);

/* policies.c: runs a process's policy as the live runner does. */
bool csl_process_load_policy(csl_process *process, cistern_error **error);
void csl_process_free_policy(csl_process *process);
/* Call it at `next_poll`, which it moves on. */
void csl_process_poll(csl_process *process);

/* record.c: fills in the outcome. */
bool csl_record_start(csl_world *world);
/* Call it at `period_end`, which it moves on. */
void csl_record_period(csl_world *world);
void csl_record_note(csl_process *process, csl_note_kind kind, const char *text);
cistern_stats csl_record_totals(csl_world *world);

#endif
