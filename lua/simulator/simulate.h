/* One run of the simulator: real pools and real policies against modelled traffic and a modelled database,
 * in virtual time. The same scenario always gives the same outcome. */
#ifndef CSL_SIMULATOR_SIMULATE_H
#define CSL_SIMULATOR_SIMULATE_H

#include "base/time.h"
#include "sandbox/policy.h"

#define CSL_MAX_POLICY_ERRORS 100 /* then the script is left out, as each failure can take a whole budget */

/* A stretch of the trace. It starts where the one before it ends. */
typedef struct {
    cs_time end;
    uint64_t requests;
} csl_span;

typedef struct {
    csl_span *spans;
    size_t span_count;
    double start; /* Unix time */
    uint64_t seed;

    double *holds; /* [n - 1]: the mean seconds that a request takes while n are running */
    size_t hold_count;
    double variation; /* of the work in a request: standard deviation over mean */
    cs_time connect_time;
    int64_t max_connections; /* 0: no bound */

    size_t processes;
    cistern_options *options;
    char *client;           /* may be NULL */
    csl_script *script;     /* NULL for no policy */
    char *params;           /* may be NULL */
    double policy_interval; /* 0: automatic */
    int workers;            /* the `max` of the idle worker pool that the script sees; 0: none */

    size_t period_count; /* the run is reported in this many equal periods */
} csl_scenario;

/* Sizes are means over the period, and add up all the processes. */
typedef struct {
    double arrivals, refused, open, busy, max, wait_p50, wait_p99;
} csl_period;

typedef enum {
    CSL_NOTE_DECISION,
    CSL_NOTE_LOG,
    CSL_NOTE_ERROR
} csl_note_kind;

/* Something that a policy did, `at` seconds into the trace. Decisions and logs are the first process's. */
typedef struct {
    csl_note_kind kind;
    double at;
    int64_t min, max;
    char text[CISTERN_TEXT_SIZE];
} csl_note;

typedef struct {
    uint64_t requests, served, timeouts, rejected, policy_errors;
    int64_t peak_open;
    double connection_seconds;
    cs_time longest_wait;
    cistern_stats totals; /* the counters that record.c adds up over the processes */
    csl_period *periods;
    csl_note *notes; /* the first few of each period */
    size_t note_count;
} csl_outcome;

/* How another thread follows a run, and stops it. */
typedef struct {
    _Atomic cs_time reached;
    atomic_bool stop;
} csl_progress;

/* `outcome` starts zeroed. The caller frees its arrays, after a failure too. */
bool csl_simulate(const csl_scenario *scenario, csl_outcome *outcome, csl_progress *progress,
                  cistern_error **error);

#endif
