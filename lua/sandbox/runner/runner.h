/* The runner: what a pool's policy thread shares with those who set it up and read it.
 *
 * One lock guards every runner, and is taken across a fork, so a child finds each of them whole. Nothing is
 * called while it is held, so it can be taken under any of the pool's locks.
 */
#ifndef CSL_SANDBOX_RUNNER_H
#define CSL_SANDBOX_RUNNER_H

#include <pthread.h>
#include <sys/types.h>

#include "sandbox/include/cistern-lua.h"
#include "sandbox/policy.h"

typedef struct {
    /* Under the lock. */
    int references; /* the attachment, the thread, and callers */
    pid_t started_in;
    pthread_cond_t changed; /* only in that process */
    bool stopping;
    uint64_t version; /* of the fields from here to `incoming` */
    cistern_policy_status status;
    double interval;
    char *params;
    cistern_workers *workers;
    csl_script script;    /* the one in use, from which a forked child starts afresh */
    csl_policy *incoming; /* loaded by a caller, for the thread to take */
    csl_windows windows;
    cistern_policy_decision history[CISTERN_POLICY_DECISIONS];
    uint64_t decisions;

    /* The thread's. Like the pool's own settings, they last over a fork. */
    bool has_decided;
    int64_t decided_min, decided_max; /* or CISTERN_KEEP */
} csl_runner;

void csl_runners_lock(void);
void csl_runners_unlock(void);
/* Waits for `changed`, or until that time on the cistern_now clock. */
void csl_runner_wait_locked(csl_runner *runner, double until);
void csl_runner_unref(csl_runner *runner);
/* Starts the thread, which takes over a reference to the runner. */
bool csl_runner_start_thread(csl_runner *runner, cistern_pool *pool, cistern_error **error);

double csl_unix_time(void);
/* Loads a script as a runner wants it: supervised, at the present time, with a seed of its own. */
csl_policy *csl_runner_load(const csl_script *script, cistern_error **error);
csl_policy *csl_runner_load_file(const char *path, cistern_error **error);
/* Makes the script of `policy` the one in use, unless the settings have passed `version`. With a NULL
 * version, the policy itself is taken over, for the thread. */
bool csl_runner_publish(csl_runner *runner, csl_policy *policy, const uint64_t *version);
void csl_report_policy_error(cistern_pool *pool, const char *message);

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

/* Takes over `policy`, which is what the path loaded as. If it did not load, `problem` says why. */
bool csl_runner_change(cistern_pool *pool, const cistern_policy_settings *settings, unsigned named,
                       csl_policy *policy, const char *problem, cistern_error **error);
/* As of a little while ago, so some may have ended. */
void csl_runner_windows(cistern_pool *pool, csl_windows *windows);

/* What a runner's thread has learned from the server. Times are on the cistern_now clock. */
typedef struct {
    csl_server_view view; /* its `max_connections` leaves out those of other clients */
    uint64_t acquired;    /* the pool's count of leases when the room was measured */
    double next, refused_until, alone_until;
} csl_server_watch;

/* These ask only if that is due, and can be done without opening a connection. */
void csl_server_measure_room(csl_server_watch *watch, cistern_pool *pool, const cistern_stats *stats);
void csl_server_count_peers(csl_server_watch *watch, cistern_pool *pool);
/* The last room, corrected for what the pool has opened or closed since. A count of peers is given once. */
csl_server_view csl_server_take_view(csl_server_watch *watch, const cistern_stats *stats);

#endif
