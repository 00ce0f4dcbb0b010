/* A loaded policy script: a sandboxed Lua state that turns observations into decisions.
 *
 * It has no thread, pool or clock, so the runner and the simulator drive the same code. One thread uses it at
 * a time. Given the same observations, it gives the same decisions.
 */
#ifndef CSL_POLICY_POLICY_H
#define CSL_POLICY_POLICY_H

#include "cistern.h"

typedef struct csl_policy csl_policy;

#define CSL_HASH_SIZE 17

/* The text of a policy file. */
typedef struct {
    char *path;
    char *text;
    size_t length;
    char hash[CSL_HASH_SIZE];
} csl_script;

bool csl_script_read(csl_script *script, const char *path, cistern_error **error);
bool csl_script_copy(csl_script *to, const csl_script *from, cistern_error **error);
/* Frees what it holds and zeroes it. */
void csl_script_clear(csl_script *script);

typedef struct {
    uint64_t seed;                                   /* for math.random; give each process its own */
    double time;                                     /* Unix time, for os.time while the script loads */
    void (*log)(void *context, const char *message); /* may be NULL */
    void *context;
} csl_policy_setup;

/* Runs the script's top level, which must return a function. The function is not called. */
csl_policy *csl_policy_load(const csl_script *script, const csl_policy_setup *setup, cistern_error **error);
void csl_policy_free(csl_policy *policy);

typedef struct {
    bool present;
    int64_t min, max, threads, busy, queued;
    uint64_t completed, rejected;
} csl_workers_view;

typedef struct {
    bool present;
    int64_t max_connections; /* less those reserved for superusers */
    int64_t used;            /* by every client, this pool included */
} csl_server_view;

/* Only `time`, `before` and `after` are required. */
typedef struct {
    double time;                         /* Unix time */
    const cistern_stats *before, *after; /* at the previous run (or the start), and now */
    const cistern_options *configured;
    const char *params; /* a Lua table constructor, as cistern.policy.literal writes one */
    const cistern_client_info *clients;
    size_t client_count;
    csl_workers_view workers;
    csl_server_view server;
} csl_observation;

typedef struct {
    cistern_options *options;         /* for cistern_pool_decide; NULL if the pool is to stay as it is */
    int64_t workers_min, workers_max; /* -1 if not set */
    char reason[CISTERN_TEXT_SIZE];
} csl_decision;

/* Calls the script once. After a failure the decision is empty, and the policy can be called again. The
 * caller frees `decision->options`. */
bool csl_policy_run(csl_policy *policy, const csl_observation *observation, csl_decision *decision,
                    cistern_error **error);

/* Under policy_interval = "auto": the seconds from the latest run (or the load) to the next. */
double csl_policy_interval(const csl_policy *policy);
/* While it waits out an automatic interval, a driver reads the statistics every CSL_POLICY_GLANCE seconds,
 * and runs the policy at once if this says so. */
#define CSL_POLICY_GLANCE 1.0
bool csl_policy_is_urgent(const cistern_stats *at_last_run, const cistern_stats *now);

#endif
