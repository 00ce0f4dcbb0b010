/* One run of the simulator: real pools and real policies against modelled traffic and a modelled database,
 * in virtual time. The same scenario always gives the same outcome. */
#ifndef CSL_SIMULATOR_SIMULATE_H
#define CSL_SIMULATOR_SIMULATE_H

#include "base/time.h"
#include "sandbox/policy.h"

#define CSL_MAX_POLICY_ERRORS 100 /* then the script is left out, as each failure can take a whole budget */
#define CSL_LONGEST_NAME 63       /* of a kind, its work and its table, and of a numbered client */

/* A stretch of the trace. It starts where the one before it ends. */
typedef struct {
    cs_time end;
    uint64_t requests;
} csl_span;

/* Another session's lock, or a slowdown, between two times from the start of the trace. */
typedef struct {
    cs_time from, to;
    bool is_lock;
    char *table;       /* a lock's; may be NULL */
    double factor;     /* a slowdown's */
    size_t *kinds;     /* by their `number` */
    size_t kind_count; /* 0: the whole database */
} csl_incident;

/* One kind of modelled work, or a part of one: those with one name have one outcome. The pool tells its own
 * kinds by `client` and `work`. */
typedef struct {
    char *name;
    size_t number; /* of its name, among the scenario's `names` */
    csl_span *spans;
    size_t span_count;

    /* What the pool is told. */
    char *client;            /* may be NULL */
    bool numbers_clients;    /* each caller's name is `client` and a number of its own */
    char *work;              /* may be NULL */
    cs_time acquire_timeout; /* 0: as its rule or the pool says */
    cs_time query_timeout;   /* 0: the pool's */
    uint64_t tables;         /* as a cs_waiter has them */

    /* A caller whose attempt fails makes up to `retries` more, each after a random pause. The mean pause
     * starts at `backoff` seconds, and grows by `backoff_factor`. */
    int retries;
    double backoff, backoff_factor;

    /* A mean request. */
    double cost;            /* units of the server's work */
    cs_time network;        /* before it takes a lock */
    cs_time locked_network; /* after its work, with its row still locked */
    double variation;       /* of all three together: standard deviation over mean */

    /* Each request is for one of the first `keys` rows of `table`, at random. */
    uint32_t keys;
    char *table;
    uint32_t table_number; /* the same for all kinds with that table */
    bool passes_key, locks_row;
    double contention; /* each waiter for a row makes its holder this much slower */
} csl_kind;

typedef struct {
    csl_kind *kinds;
    size_t kind_count;
    const char **names; /* of the kinds, each once */
    size_t name_count;
    csl_incident *incidents;
    size_t incident_count;
    bool models_locks;
    cs_time duration; /* of the longest kind's spans */
    double start;     /* Unix time */
    uint64_t seed;

    double *holds; /* [n - 1]: the seconds that a unit of work takes while n requests are running */
    size_t hold_count;
    cs_time connect_time;
    int64_t max_connections; /* 0: no bound */

    size_t processes;
    double *process_bounds; /* [i]: the share of the requests that go to processes 0 to i; NULL if even */
    cistern_options *options;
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
    cistern_histogram histogram;
    cs_time longest;
} csl_durations;

typedef struct {
    double arrivals, refused, wait_p99;
} csl_kind_period;

/* A request counts by its last attempt. Those that are not `timeouts`, `rejected` or `query_timeouts` were
 * served. */
typedef struct {
    uint64_t requests, attempts, timeouts, rejected, query_timeouts;
    csl_durations wait;    /* for a connection, of those that got one; refused attempts are part of it */
    csl_durations latency; /* from arrival to the end, of those that were served */
    csl_durations failure; /* the same, of all the others */
    double lock_seconds;   /* that its requests held connections while they waited for locks */
    double busy_seconds;   /* that they held them in all */
} csl_kind_outcome;

typedef struct {
    csl_kind_outcome *kinds;       /* in the order of the scenario's `names` */
    csl_kind_period *kind_periods; /* all of the first kind's, then the second's, and so on */
    uint64_t policy_errors;
    int64_t configured_max; /* each pool's, without a policy or a budget */
    int64_t peak_open;
    double connection_seconds;
    cistern_stats totals; /* the counters that record.c adds up over the processes */
    csl_period *periods;
    csl_note *notes; /* the first few of each period */
    size_t note_count;
} csl_outcome;

/* Adds the counts, the waits and the latencies of `from`. */
void csl_add_outcome(csl_kind_outcome *to, const csl_kind_outcome *from);

/* How another thread follows a run, and stops it. */
typedef struct {
    _Atomic cs_time reached;
    atomic_bool stop;
} csl_progress;

/* `outcome` starts zeroed. The caller frees its four arrays, after a failure too. */
bool csl_simulate(const csl_scenario *scenario, csl_outcome *outcome, csl_progress *progress,
                  cistern_error **error);

#endif
