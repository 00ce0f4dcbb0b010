/* What the Lua binding needs of a pool's runner, beyond cistern-lua.h. */
#ifndef CSL_RUNNER_RUNNER_H
#define CSL_RUNNER_RUNNER_H

#include "sandbox/policy.h"
#include "sandbox/runner/params.h"

/* Which settings a change names. */
enum {
    CSL_SET_PATH = 1,
    CSL_SET_INTERVAL = 2,
    CSL_SET_PARAMS = 4,
    CSL_SET_WORKERS = 8,
    CSL_SET_DRY_RUN = 16,
    CSL_SET_FALLBACK = 32,
    CSL_SET_ALL = 63
};

/* `*policy` is what the path loaded as, or NULL, and then `problem` says why. With no path, it starts the
 * present one afresh. The runner may take it: the caller frees whatever is there afterwards. */
bool csl_runner_change(cistern_pool *pool, const cistern_policy_settings *settings, unsigned named,
                       csl_policy **policy, const char *problem, cistern_error **error);
bool csl_runner_has_workers(cistern_pool *pool);
/* False if there is no memory. */
bool csl_runner_params(cistern_pool *pool, csl_params *params);
bool csl_runner_set_server_params(cistern_pool *pool, const char *json, cistern_error **error);
/* False if they are unknown. Asking has them watched for a while, even with no script. Unless `starts`, that
 * is only for a pool that has a policy, or whose known waits have not ended. */
bool csl_runner_locks(cistern_pool *pool, bool starts, csl_locks *locks);
/* As of a little while ago, so some may have ended. */
void csl_runner_windows(cistern_pool *pool, csl_windows *windows);

#endif
