/* libcistern-lua: Lua policy scripts for the pools of a C program. The conventions are those of cistern.h.
 *
 * The script runs in a sandboxed Lua state, on a thread of its own, until the pool closes. Its errors and log
 * lines are the pool's events CISTERN_EVENT_POLICY_ERROR and CISTERN_EVENT_POLICY_LOG.
 *
 * Under a budget, the parameters that were set for the fleet stand in for those of the same names in
 * `params`.
 */
#ifndef CISTERN_LUA_H
#define CISTERN_LUA_H

#include <cistern.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CISTERN_POLICY_HASH_SIZE 17

typedef struct cistern_policy_settings {
    size_t size;
    const char *path;         /* the script, which is loaded again whenever it changes */
    double interval;          /* between runs; 0 follows the pool's work */
    const char *params;       /* a Lua table constructor such as "{ peak = 32 }", or NULL */
    cistern_workers *workers; /* for the script to see and resize, or NULL */
    bool dry_run;             /* record the decisions, and apply none */
    bool fallback;            /* report a script that does not load as an event, and wait for a better one */
} cistern_policy_settings;

/* Replaces all of the pool's policy settings, or on failure none. A script whose path and text are the same
 * keeps its state. NULL, or no path, removes the policy and withdraws its decisions. */
CISTERN_API bool cistern_pool_set_policy(cistern_pool *pool, const cistern_policy_settings *settings,
                                         cistern_error **error);
/* Starts the script afresh from its file. On failure the old one goes on. */
CISTERN_API bool cistern_pool_reload_policy(cistern_pool *pool, cistern_error **error);

typedef struct cistern_policy_status {
    size_t size;
    char path[4096];                     /* empty if there is no policy */
    char hash[CISTERN_POLICY_HASH_SIZE]; /* of the script in use; empty if none has loaded */
    char error[2 * CISTERN_TEXT_SIZE];   /* what is wrong now with the file or the latest run, or empty */
    double loaded_at;                    /* Unix time */
    double interval;                     /* the seconds to the next run from the latest */
    uint64_t runs;
    bool dry_run, fallback;
    bool error_is_private; /* as a decision may be */
    bool edit_failed;      /* the file does not load, so the script that was loaded before goes on */
    bool window_is_private;
    char window[CISTERN_NAME_SIZE]; /* the calendar window that the latest run followed, or empty */
} cistern_policy_status;

/* False if the pool was never given policy settings. */
CISTERN_API bool cistern_pool_policy_status(cistern_pool *pool, cistern_policy_status *status);

#define CISTERN_POLICY_DECISIONS 64

/* A decision that differed from the one before it. */
typedef struct cistern_policy_decision {
    size_t size;
    double time;              /* Unix time */
    int64_t min, max;         /* as the script asked, before `limit`; the pool's own where it named none */
    int64_t old_min, old_max; /* the pool's at the time */
    bool applied;             /* false in a dry run, or if it is overridden */
    char reason[CISTERN_TEXT_SIZE];
    char settings[CISTERN_TEXT_SIZE]; /* all that it set, such as "max = 12, pipeline = 4"; cut to fit */
    bool is_private; /* its text may name a key, a statement, a place or something of another session's */
    bool overridden; /* an override held some of it back, until that ended */
    int64_t new_min, new_max; /* the pool's just after it */
} cistern_policy_decision;

/* Fills in up to `capacity` of the latest decisions, oldest first, and returns how many it filled. Set `size`
 * in the first entry. */
CISTERN_API size_t cistern_pool_decisions(cistern_pool *pool, cistern_policy_decision *out, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
