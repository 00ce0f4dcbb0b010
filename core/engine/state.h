/* A pool: its logic, joined to real sessions, loops and threads. docs/architecture.md has the path of a
 * query.
 *
 * Under `lock` there is no I/O but the ringing of a bell, and whoever takes it releases it in the same
 * function. base/process.h has the lock order.
 */
#ifndef CS_ENGINE_STATE_H
#define CS_ENGINE_STATE_H

#include <stdatomic.h>

#include "loop/loop.h"
#include "metrics/statements.h"
#include "pg/login.h"
#include "pg/target.h"
#include "pool/pool.h"
#include "workers/item.h"

enum {
    CS_MAX_ATTACHMENTS = 8,
    CS_MAX_ORPHANS = 256,
    CS_MAX_WAKES = 16
};

/* The public name is the manual's, where the lease stands for its connection. */
typedef cistern_conn cs_lease;

/* A backend, told from a later one with the same pid by when it started. */
typedef struct {
    int pid;
    cs_time earliest, latest;
} cs_backend;

/* Work for a helper thread. It pins its pool until `run` returns, and `run` may free it. */
typedef struct cs_chore {
    cs_work_item item;
    cs_link link; /* in the outbox */
    cistern_pool *pool;
    void (*run)(struct cs_chore *chore);
} cs_chore;

/* What has been decided under the lock, and is done once that is released. */
typedef struct {
    cs_link chores;
    cs_loop *wakes[CS_MAX_WAKES];
    size_t wake_count;
} cs_outbox;

/* Where the pool connects. */
typedef struct {
    cs_target *current;
    cs_target *candidate;  /* newly configured, and not yet seen to work */
    cs_time candidate_due; /* when a connect may try it next */
    cs_time probe_due;     /* when one is made for that alone */
    uint64_t proposals;    /* how many targets have been configured */
    cs_target *primary;    /* of a replica's pool, whose URL it completes; or NULL */
} cs_targets;

typedef struct {
    atomic_int references; /* its pool's, and one for each `fetch` that is running */
    cistern_credentials_source given;
    bool taken; /* by a pool, so that it is owed its `release` */
} cs_login_source;

/* See credentials.h. */
typedef struct {
    cs_login_source *source;    /* or NULL */
    cs_login *login, *previous; /* either may be NULL. The second is only compared, and hidden in messages */
    cs_time expires, fetch_at;
    cs_time try_at;          /* or 0: no login is tried before then */
    cs_time deadline;        /* of the fetch that is waited for, or CS_NEVER */
    uint64_t begun, settled; /* ids of fetches: the latest, and the latest whose answer is of no more use */
    bool needed;             /* a connect has found no login to try */
    /* How many in a row: fetches that failed, logins that were refused, and those that expired at once. */
    unsigned failures, refusals, brief;
    uint64_t user; /* a hash of the one that the connections should have, or 0 before the first */
    bool user_may_change;
    cs_time user_expires, probe_due, doubt_due;
    char obstacle[CISTERN_TEXT_SIZE]; /* why there is no login to try */
} cs_credentials;

/* What a pool has only from its start in this process to its end. */
typedef struct {
    cistern_workers *helpers; /* the process's */
    /* Its own, with no thread while there is no cancel. Cancels that hang for good then use up only these. */
    cistern_workers *cancellers;
    int poller; /* the manager's */
    /* A bell that ends the chores that a closing pool does not need. An idle pool has none: see
     * cs_open_stop_locked. */
    int stop;
} cs_threads;

#define CS_NO_THREADS ((cs_threads){NULL, NULL, -1, -1})

/* A started pool's place among the process's. See upkeep.h, whose lock guards it. */
typedef struct {
    uint32_t number;   /* constant until it leaves */
    cs_time due;       /* or CS_NEVER, */
    cs_heap_node node; /* and then this is in no heap */
} cs_place;

/* For the `sample` event of a pool with no policy. */
typedef struct {
    cs_time due; /* or CS_NEVER, while there is no `last` */
    cistern_stats last;
} cs_sampling;

typedef struct {
    cs_time deadline;
    bool forced;        /* that has passed */
    bool ended;         /* nothing is left open */
    size_t interrupted; /* callers that had to be stopped */
    int64_t lookups;    /* calls that are done, and whose results' types may still be looked up */
} cs_close;

typedef struct {
    cistern_attachment attachment;
    bool started;
} cs_attached;

/* See cistern_pool_record_policy and cistern_pool_record_run. Each is empty if there is none. */
typedef struct {
    char file[CISTERN_TEXT_SIZE], hash[CISTERN_NAME_SIZE], window[CISTERN_TEXT_SIZE];
    char text[CISTERN_TEXT_SIZE], stand_in[CISTERN_TEXT_SIZE];
    bool has_run; /* since the file or the hash changed, so that the window is known */
} cs_policy_label;

/* How the engine reaches what is built on it. */
typedef struct {
    /* Starts the addons that the settings ask for, and tells those that are no longer wanted. It runs as the
     * pool starts and at each tick, and returns when it needs another. */
    cs_time (*follow_settings_locked)(cistern_pool *pool);
    /* The first may refuse options or a decision. One of the next two runs once they are in force. */
    bool (*check)(cistern_pool *pool, const cistern_options *changes, bool is_decision,
                  cistern_error **error);
    bool (*follow)(cistern_pool *pool, cistern_error **error);
    void (*follow_decision_locked)(cistern_pool *pool);
    void (*free)(cistern_pool *pool);
} cs_engine_hooks;

struct cistern_pool {
    /* Constant. The functions are how the engine calls upward. */
    char *name;
    void (*run_connection_chore)(cs_chore *chore);
    void (*free_credentials)(cistern_pool *pool);
    const cs_engine_hooks *hooks;

    cs_link registered;    /* the registry's lock */
    atomic_int references; /* keep it open */
    atomic_size_t pins;    /* keep its memory: the references together, calls, leases, chores, threads */
    atomic_bool started;   /* its threads run in this process. Written under both locks */
    atomic_bool closing;   /* written under both locks */
    atomic_int chores;     /* that have not returned. It rises only under `lock` */
    cs_place place;

    pthread_mutex_t control; /* starting, and attachments */
    cs_attached attached[CS_MAX_ATTACHMENTS];

    pthread_mutex_t lock; /* all the rest */
    cs_pool *logic;
    const cs_settings *settings;
    cistern_stats *counters;
    cs_outbox outbox;
    cs_targets targets;
    struct cs_routes *routes; /* or NULL, until it first has replicas */
    cs_credentials credentials;
    cs_threads threads;
    cs_close close;
    cs_time manager_due;
    cs_time stop_kept_until;
    cs_sampling sampling;
    cs_chore last_chore;

    cs_statements *statements;
    uint64_t cache_generation;
    char **warm;
    size_t warm_count;

    cs_backend orphans[CS_MAX_ORPHANS]; /* that may have outlived their connections */
    size_t orphan_count;
    cs_chore standby_search;
    int search_stop; /* -1 unless that runs: its own copy of `stop`, since a close does not wait for it */

    cs_link conditions; /* see cs_condition */
    cs_link addons;     /* see cs_addon */
    cs_link subscribers;
    uint32_t event_mask;
    struct cs_witness *witness; /* or NULL */
    bool has_policy;
    cs_policy_label policy;
    char *fleet_params;
};

static inline void cs_lock(cistern_pool *pool) {
    pthread_mutex_lock(&pool->lock);
}

/* After a change to the logic or the outbox, cs_unlock_and_dispatch takes its place. The tests' builds check
 * that. */
static inline void cs_unlock(cistern_pool *pool) {
#ifdef CS_CHECKED
    if (pool->outbox.wake_count > 0 || !cs_list_empty(&pool->outbox.chores) ||
        cs_pool_next_effect(pool->logic, &(cs_effect){0}))
        __builtin_trap();
#endif
    pthread_mutex_unlock(&pool->lock);
}

#endif
