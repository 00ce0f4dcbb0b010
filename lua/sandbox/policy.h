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
} csl_policy_setup;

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

#endif
