/* The engine joins the pool's logic to real sessions, loops and threads.
 *
 * base/process.h has the lock order; a loop's inbox comes last. Under a pool's `lock`
 * there is no I/O but the ringing of a bell: wake-ups and chores are collected, and cs_unlock sends them off.
 *
 * A session belongs to one thread at a time: a helper's during a chore, the caller's while the connection has
 * calls, and otherwise whichever holds `lock`.
 */
#ifndef CS_ENGINE_ENGINE_H
#define CS_ENGINE_ENGINE_H

#include <pthread.h>
#include <stdatomic.h>

#include "loop/loop.h"
#include "metrics/events.h"
#include "metrics/statements.h"
#include "pg/blocking.h"
#include "pool/pool.h"
#include "workers/workers.h"

/* A connection heard from this recently is not worth the system call of a look. */
#define CS_FRESH (200 * CS_MICROSECOND)

enum {
    CS_MAX_ATTACHMENTS = 8,
    CS_MAX_NOTICES = 64,
    CS_MAX_ORPHANS = 256,
    CS_MAX_WAKES = 16
};

typedef enum {
    CS_CHORE_CONNECT,
    CS_CHORE_CHECK,
    CS_CHORE_CLEAN,   /* after a release */
    CS_CHORE_RECOVER, /* after a timeout on a lease that goes on */
    CS_CHORE_INQUIRE, /* whether a lease that is due to be taken back holds a session lock */
    CS_CHORE_CLOSE
} cs_chore;

/* Why a connection is being taken from its holder. The text is constant. */
typedef struct {
    const char *reason;
    cistern_code code;
    bool close; /* otherwise it is cleaned and lent again */
} cs_revocation;

/* A backend, told from a later one with the same pid by when it started. */
typedef struct {
    int pid;
    cs_time earliest, latest;
} cs_backend;

typedef struct cs_connection {
    cs_slot slot;
    cistern_pool *pool;

    /* lock */
    cs_backend backend;
    uint32_t fallback; /* see cs_session_reach */
    cs_link calls;     /* those that hold it: several only if they share it */
    size_t call_count;
    cistern_conn *lease;
    bool recovering; /* its lease's session is with a helper, or with the thread that is releasing it */
    bool inquiring;  /* with a helper, as for `recovering`, and idle all the while */
    cs_revocation revoked;
    struct cs_connection *next_picked; /* during a kill */
    cs_chore chore;
    cs_link chore_link;
    cs_job job;

    /* whoever has the session */
    cs_session *session;
    bool used;          /* a statement has run since it was last clean */
    bool exclusive;     /* it takes no further sharer */
    cs_time heard_at;   /* when the server was last known to be there */
    cs_time last_reply; /* when a job last ended */
    size_t sent;        /* calls whose jobs are in flight */
    cs_task task;       /* in the caller's loop while `sent` is not 0 */
    cs_link shelf;      /* on that loop's shelf while others may join */
} cs_connection;

/* Whether a lease's session holds an advisory lock outside any transaction. */
typedef enum {
    CS_LOCKS_UNKNOWN,
    CS_LOCKS_NONE,
    CS_LOCKS_HELD
} cs_locks;

struct cistern_conn {
    cistern_pool *pool;
    unsigned epoch;
    bool internal;
    const char *client, *where;
    const cs_overrides *overrides; /* or NULL */
    cs_time max_hold;              /* its view's, or 0 */

    /* the pool's lock */
    cs_connection *connection; /* NULL once it is gone */
    cistern_error *gone;       /* why */
    cistern_call *call;        /* in progress */
    cs_time used_at;
    bool reported;
    cistern_endings endings;
    bool has_more;  /* a stream or COPY has yet to give its end or its failure */
    cs_locks locks; /* as of its last statement */
    struct {
        uint64_t id; /* 0 unless its holder gave it up */
        cs_time held_for, idle_for;
    } given_up;
    bool kept;               /* see cistern_conn_keep */
    cistern_error **notices; /* room for CS_MAX_NOTICES, from the first */
    size_t notice_count;
    char statement[CISTERN_TEXT_SIZE];
    _Alignas(void *) char text[];
};

typedef enum {
    CS_CALL_QUEUED,    /* for a connection */
    CS_CALL_HOLDING,   /* it has one, or an answer that it has not read yet */
    CS_CALL_RECOVERING /* for its lease's connection to come back from a helper */
} cs_call_state;

struct cistern_call {
    /* its own thread */
    cs_task task;
    unsigned epoch;
    bool has_job, acquiring, awaits_ready; /* what kind it is */
    uint64_t awaits_undoing;               /* the id of a connection */
    bool looks_up_types, lingers;          /* see CISTERN_LOOKS_UP_TYPES; the second pins the pool */
    bool done, sent, retried, left_running;
    void (*abandon)(cistern_call *call); /* ends it early, and leaves it done */
    void (*notify)(void *context);
    void *notify_context;
    cistern_error *error;
    cistern_pool *pool; /* pinned until the call is done */
    cistern_signal *signal;
    cistern_conn *lease; /* that it runs on, or that it is acquiring and owns */
    cs_time deadline, query_timeout, sent_at;

    /* the pool's lock, or the signals' */
    cs_call_state state;
    bool joined; /* it shares a connection that was lent to another */
    cs_link link;
    cs_connection *connection;
    cs_waiter waiter;
    cs_session_limits limits;

    cs_pg_job job;
};

typedef struct {
    cistern_attachment attachment;
    bool started;
} cs_attached;

typedef struct cs_member cs_member;

struct cistern_pool {
    char *name;
    cs_link registered;    /* the registry's lock */
    atomic_int references; /* keep it open */
    atomic_bool started;   /* its threads run in this process. Written under both locks */

    pthread_mutex_t control; /* starting, and attachments */
    cs_attached attached[CS_MAX_ATTACHMENTS];

    pthread_mutex_t lock; /* all the rest */
    size_t pins;          /* keep its memory: the references together, calls, leases, chores, threads */
    cs_pool *logic;
    const cs_settings *settings;
    cistern_stats *counters;
    cs_statements *statements;
    uint64_t cache_generation;
    char **warm;
    size_t warm_count;

    cs_target *target;
    cs_target *candidate;  /* newly configured, and not yet seen to work */
    cs_time candidate_due; /* when to try it next */
    bool candidate_is_new;
    uint64_t moves;                     /* how often a target has been proposed */
    struct cs_seeker *seeker;           /* the helper that looks for a standby, or NULL */
    cs_backend orphans[CS_MAX_ORPHANS]; /* that may have outlived their connections */
    size_t orphan_count;

    cs_link listeners; /* those whose threads run */
    cs_link subscribers;
    uint32_t event_mask;
    bool has_policy;
    cs_member *member; /* of a budget. A closing pool waits for it to leave */

    cs_link chores; /* to send off at the next unlock */
    cs_loop *wakes[CS_MAX_WAKES];
    size_t wake_count;
    cs_link watchers; /* calls that wait for the pool to be ready or closed, or for a rollback */
    size_t lingerers; /* calls that are done, and whose results' types may still be looked up */

    cistern_workers *helpers, *cancellers;
    int poller, bell; /* the manager's */
    int stop;         /* a bell that ends the chores that a closing pool does not need */
    cs_time manager_due;

    bool closing, stopping, forced, ended;
    cs_time close_deadline;
    size_t interrupted; /* callers that closing had to stop */
};

static inline cs_connection *cs_connection_of(cs_slot *slot) {
    return (cs_connection *)slot;
}

static inline cs_connection *cs_connection_at(cs_link *link) {
    return cs_connection_of(CS_CONTAINER(link, cs_slot, link));
}

static inline bool cs_wants(const cistern_pool *pool, cistern_event_type type) {
    return pool->event_mask & (1U << type);
}

/* ---- lock.c ---- */

static inline void cs_lock(cistern_pool *pool) {
    pthread_mutex_lock(&pool->lock);
}

/* Carries out what the logic decided, and frees the pool if nothing pins it any more. */
void cs_unlock(cistern_pool *pool);
/* The same, for a public function: also runs the calls of this thread that it readied. */
void cs_unlock_and_settle(cistern_pool *pool);
void cs_post_locked(cistern_pool *pool, cistern_call *call);
void cs_assign_locked(cs_connection *connection, cs_chore chore);
void cs_wake_manager_locked(cistern_pool *pool, cs_time due);
/* For a pool that is closing: has it keep a connection for as long as housekeeping may need one. */
void cs_follow_lingering_locked(cistern_pool *pool);
size_t cs_slot_count_locked(const cistern_pool *pool);

/* ---- lifecycle.c ---- */

void cs_destroy(cistern_pool *pool);
void cs_begin_close(cistern_pool *pool, cs_time deadline);
void cs_force_close_locked(cistern_pool *pool, cs_time now);
bool cs_is_ready_locked(const cistern_pool *pool);

static inline bool cs_ensure_started(cistern_pool *pool, cistern_error **error) {
    return atomic_load_explicit(&pool->started, memory_order_acquire) || cistern_pool_start(pool, error);
}

/* ---- control.c ---- */

/* Where a new pool connects. No other thread has the pool yet. */
cs_target *cs_target_for_locked(const cistern_pool *pool, cistern_error **error);

/* Makes `target` the pool's, with its connect_timeout, and takes over the reference. */
void cs_adopt_target_locked(cistern_pool *pool, cs_target *target);
/* Before a connect: takes an edit of the service file as a change of the pool's settings. Returns why it
 * cannot be used, or NULL. */
cistern_error *cs_follow_files(cistern_pool *pool);

/* ---- standby.c ---- */

/* A connection has fallen back on a primary. Has a helper move such ones once a standby answers. */
void cs_seek_standby(cistern_pool *pool);
/* In the child of a fork. */
void cs_forget_seeker(cistern_pool *pool);

/* ---- inspect.c ---- */

typedef struct {
    const char *client, *where, *statement; /* each may be NULL */
    bool running;
    cs_time idle_for;
} cs_holder;

cs_holder cs_holder_locked(const cs_connection *connection, cs_time now);

/* ---- attachments.c: the pool's `control` is held ---- */

void cs_start_attachments(cistern_pool *pool);
void cs_stop_attachments(cistern_pool *pool);

/* ---- member.c ---- */

/* Joins or leaves a budget, as the settings say. Returns when to try again, or CS_NEVER. */
cs_time cs_follow_budget_locked(cistern_pool *pool);

/* ---- manager.c ---- */

/* Under `control`. */
bool cs_start_manager(cistern_pool *pool, cistern_error **error);

/* ---- chores.c, opening.c, ending.c: on helper threads ---- */

void cs_run_chore(cs_job *job);
void cs_open(cs_connection *connection);
/* Runs init_sql on a session that has just logged in. */
bool cs_start_session(cistern_pool *pool, cs_session *session, cs_patience patience, cistern_error **error);
/* Counts and shows a failure to connect that the pool has a way around. */
void cs_report_setback_locked(cistern_pool *pool, const cistern_error *failure);
cs_patience cs_patience_locked(const cistern_pool *pool);
/* Cancels what the session is running, if anything. True if it is then idle, with no cancel on its way. */
bool cs_interrupt(cistern_pool *pool, cs_session *session, cs_time deadline);
/* Interrupts and closes a session, and remembers its backend if that may live on. */
void cs_dismiss(cistern_pool *pool, cs_session *session, const cs_backend *backend);
void cs_end_orphans(cistern_pool *pool, cs_session *session, cs_patience patience);

/* ---- call.c ---- */

/* Puts a zeroed call in this thread's loop. */
bool cs_call_init(cistern_call *call, void (*run)(cs_task *, unsigned), void (*abandon)(cistern_call *),
                  cistern_error **error);
/* The same for a new one, followed by `extra` bytes. */
cistern_call *cs_call_new(size_t extra, void (*run)(cs_task *, unsigned), void (*abandon)(cistern_call *),
                          cistern_error **error);
/* Once no other thread can reach the call. It takes over `error`, which may be NULL. */
void cs_call_finish(cistern_call *call, cistern_error *error);
/* Waits for a call, which may be NULL, and frees it. `result` may be NULL. */
bool cs_await(cistern_call *call, cistern_result **result, cistern_error **error);

/* ---- checkout.c ---- */

void cs_take_answer_locked(cistern_call *call);
void cs_hold_locked(cistern_call *call, cs_connection *connection);
void cs_unhold_locked(cistern_call *call);
void cs_gather_sharers_locked(cs_connection *connection, cs_time now);
/* Gives back a connection that nothing holds any more. */
void cs_return_locked(cs_connection *connection, cs_time now);
/* False if an idle connection that has been quiet for a while turns out to be dead. */
bool cs_looks_alive(cs_connection *connection, cs_time now);

/* ---- statement.c ---- */

/* A call with its own copy of the request and of the view's names. With no `lease` it copies the settings
 * too. */
cistern_call *cs_statement_new(const cistern_conn *lease, const cistern_view *view,
                               const cistern_request *request, void (*run)(cs_task *, unsigned),
                               void (*abandon)(cistern_call *), cistern_error **error);
cs_session_limits cs_limits_locked(const cistern_pool *pool);
/* Sends the job of a call that holds a connection. */
void cs_statement_send(cistern_call *call, cs_time now);
/* For a call that holds a connection, and whose task ran: it may have timed out, or been revoked. */
void cs_statement_wake(cistern_call *call, unsigned causes);
/* Ends a call that holds a connection, whether or not its job was sent. */
void cs_statement_stop(cistern_call *call, cistern_error *error);

/* ---- lease.c ---- */

cistern_conn *cs_lease_new(cistern_pool *pool, const cistern_view *view, cistern_error **error);
/* The lease has no call in progress any more: parks it, or deals with what the last one left. */
void cs_park_locked(cs_connection *connection, cs_time now);
/* A call on a lease has let go of its connection. */
void cs_leave_lease_locked(cistern_call *call, cs_connection *connection, cs_time now);
/* Gives back the lease's connection, if it has one, and its pin. */
void cs_end_lease_locked(cistern_conn *lease, cs_time now);
void cs_revoke_locked(cs_connection *connection, cs_revocation revocation, cs_time now);
void cs_recovered_locked(cs_connection *connection, cs_time now);
void cs_keep_notice_locked(cistern_conn *lease, const cistern_error *notice);

/* ---- leaks.c ---- */

#define CS_LEASE_PATROL (100 * CS_MILLISECOND)

void cs_report_leak_locked(cistern_conn *lease, const char *reason, bool reclaimed, cs_time now);
/* For how long the lease may lie unused before it is taken back. */
cs_time cs_hold_limit_locked(const cistern_conn *lease);
/* Returns when to patrol again. */
cs_time cs_patrol_leases_locked(cistern_pool *pool, cs_time now);
/* On a helper thread. */
void cs_inquire_locks(cs_connection *connection, cs_patience patience);

/* ---- watch.c ---- */

bool cs_watcher_is_answered_locked(const cistern_call *call);

/* ---- listener.c, listen.c ---- */

void cs_stop_listeners_locked(cistern_pool *pool);
/* In a forked child. */
void cs_forget_listeners(cistern_pool *pool);

/* ---- events.c ---- */

/* `context` is the pool. */
void cs_emit_locked(void *context, cistern_event_type type, const cistern_field *fields, size_t count);
void cs_forget_events_locked(cistern_pool *pool);
void cs_emit_sample_locked(cistern_pool *pool, const cistern_stats *before, const cistern_stats *after);

#endif
