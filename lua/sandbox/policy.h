/* A loaded policy script: a sandboxed Lua state that turns observations into decisions.
 *
 * It has no thread, pool or clock, so the runner and the simulator drive the same code. One thread uses it at
 * a time. Given the same observations, it gives the same decisions.
 */
#ifndef CSL_SANDBOX_POLICY_H
#define CSL_SANDBOX_POLICY_H

#include <pthread.h>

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
    bool supervise; /* give up on a call that sticks in a C function, at the cost of a thread for each */
} csl_policy_setup;

/* cs_thread_start, with the stack that a script needs. A policy that is not supervised must be run on such a
 * thread. */
bool csl_policy_start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                             cistern_error **error);

/* Runs the script's top level, which must return a function. The function is not called. */
csl_policy *csl_policy_load(const csl_script *script, const csl_policy_setup *setup, cistern_error **error);
void csl_policy_free(csl_policy *policy);
const csl_script *csl_policy_script(const csl_policy *policy);
/* Log lines wait for the end of the next call, so those of a load reach whoever runs the policy. */
void csl_policy_set_log(csl_policy *policy, void (*log)(void *context, const char *message), void *context);

typedef struct {
    const cistern_workers_stats *before, *after; /* NULL if the pool has no workers */
    int configured_min, configured_max;
} csl_workers_view;

/* The script is shown the difference: how many more connections there is room for. */
typedef struct {
    bool present;
    int64_t max_connections, used;
    bool counted_peers; /* during this interval */
    int64_t peers;      /* the busy connections of the other processes */
} csl_server_view;

/* Only `time`, `before` and `after` are required. */
typedef struct {
    double time;                         /* Unix time */
    const cistern_stats *before, *after; /* at the previous run (or the start), and now */
    const cistern_options *configured;
    const char *params; /* a Lua table constructor, as cistern.policy.literal writes one */
    const cistern_client_info *clients;
    size_t client_count;
    const cistern_client_info *earlier_clients; /* at the previous run */
    size_t earlier_client_count;
    csl_workers_view workers;
    csl_server_view server;
} csl_observation;

typedef struct {
    cistern_options *options;     /* for cistern_pool_decide; NULL if the pool is to stay as it is */
    int workers_min, workers_max; /* or CISTERN_KEEP */
    char reason[CISTERN_TEXT_SIZE];
} csl_decision;

/* Calls the script once. After a failure the decision is empty, and the policy can be called again. The
 * caller frees `decision->options`. */
bool csl_policy_run(csl_policy *policy, const csl_observation *observation, csl_decision *decision,
                    cistern_error **error);

/* The same for a sample that is written out as a table constructor. */
bool csl_policy_try(csl_policy *policy, const char *sample, double time, csl_decision *decision,
                    cistern_error **error);

/* Whether the text is a table constructor that can be evaluated. */
bool csl_policy_check_params(const char *params, cistern_error **error);

/* One occurrence of a calendar's window. Times are Unix times, and offsets are seconds east of UTC. */
typedef struct {
    char name[CISTERN_NAME_SIZE], timezone[CISTERN_NAME_SIZE];
    double warm_from, from, to, cool_until, from_offset, to_offset;
    int64_t min, max; /* -1 if the window states none */
} csl_window;

#define CSL_WINDOWS 32

typedef struct {
    size_t count;
    csl_window list[CSL_WINDOWS];
} csl_windows;

/* The windows that are open or to come, soonest first. Each is listed once before any is listed again. */
bool csl_policy_windows(csl_policy *policy, double time, csl_windows *windows, cistern_error **error);

/* Whether the latest run asked for `peers` in the next sample. */
bool csl_policy_wants_peers(const csl_policy *policy);

/* Under policy_interval = "auto": the seconds from the latest run (or the load) to the next. */
double csl_policy_interval(const csl_policy *policy);
/* While it waits out an automatic interval, a driver reads the statistics every CSL_POLICY_GLANCE seconds,
 * and runs the policy at once if this says so. */
#define CSL_POLICY_GLANCE 1.0
bool csl_policy_is_urgent(const cistern_stats *at_last_run, const cistern_stats *now);

#endif
