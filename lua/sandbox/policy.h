/* A loaded policy script: a sandboxed Lua state that turns observations into decisions.
 *
 * It has no thread, pool or clock, so the runner and the simulator drive the same code. One thread uses it at
 * a time. Given the same observations, it gives the same decisions.
 */
#ifndef CSL_SANDBOX_POLICY_H
#define CSL_SANDBOX_POLICY_H

#include "sandbox/decision.h"
#include "sandbox/sample.h"
#include "sandbox/sandbox.h"
#include "sandbox/script.h"
#include "sandbox/windows.h"

typedef struct csl_policy csl_policy;

typedef struct {
    uint64_t seed; /* for math.random; give each process its own */
    double time;   /* Unix time, for os.time while the script loads */
    /* Give up on a call that sticks in a C function, at the cost of a thread for each. Without that, the
     * policy must be run on a stack of CSL_STACK_SIZE. */
    bool supervise;
    bool probe; /* note the lines that it runs, and have cistern.policy.probe watch what it reads */
} csl_policy_setup;

/* What decides whether a pool can take a decision. */
typedef struct {
    const cistern_options *configured;
    const char *literal; /* in place of that: a sample's `configured`, as a table constructor */
    bool has_workers;
} csl_pool_traits;

/* For a real pool: under supervision, at the present time, with a seed of its own. */
csl_policy_setup csl_live_setup(void);
/* Runs the script's top level, which must return a function. The function is not called. */
csl_policy *csl_policy_load(csl_script *script, csl_policy_setup setup, cistern_error **error);
csl_policy *csl_policy_load_file(const char *path, csl_policy_setup setup, cistern_error **error);
void csl_policy_free(csl_policy *policy);
/* NULL for NULL. */
csl_script *csl_policy_script(const csl_policy *policy);

/* Calls the script once. After a failure the decision is empty, the output holds what was logged, and the
 * policy can be called again. The caller frees `decision->options`. */
bool csl_policy_run(csl_policy *policy, const csl_observation *seen, csl_decision *decision,
                    csl_output *output, cistern_error **error);
/* The windows that are open or to come, soonest first. Each is listed once before any is listed again. */
bool csl_policy_windows(csl_policy *policy, double time, csl_windows *windows, cistern_error **error);
/* False if such a pool would refuse what a calendar of the script sets. The script is not called. */
bool csl_policy_suits(csl_policy *policy, double time, const csl_pool_traits *pool, cistern_error **error);

/* Asks the probe one of its questions. The caller frees any answer. */
bool csl_policy_ask(csl_policy *policy, double time, const char *name, int number, char **answer,
                    cistern_error **error);
/* NULL without a probe, and while the script is stuck or has yet to be started afresh. */
csl_coverage *csl_policy_coverage(const csl_policy *policy);

#endif
