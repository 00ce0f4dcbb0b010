/* Leases and statements, blocking or from an event loop. */
#ifndef CISTERN_QUERY_H
#define CISTERN_QUERY_H

#include "pool.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Queries ---- */

typedef struct cistern_conn cistern_conn; /* a lease on one connection */
typedef struct cistern_result cistern_result;

#define CISTERN_MAX_SETTINGS 64
#define CISTERN_MAX_PARAMETERS 65535

typedef struct cistern_setting {
    const char *name, *value;
} cistern_setting;

/* For a view's `written_at`. No replica has reached the second. */
#define CISTERN_NEVER_WROTE (-1.0)
#define CISTERN_PRIMARY_ONLY 2e9

/* Who calls, and how long they can wait. NULL, or a zero field, means the pool's setting. */
typedef struct cistern_view {
    size_t size;
    const char *client;
    double acquire_timeout;
    double query_timeout;
    double deadline;   /* on the cistern_now clock: bounds the queue and the statement together */
    const char *where; /* the place in the program that leak reports name */
    bool internal;     /* housekeeping: served first, outside client rules, pauses and statistics */
    /* The server's settings, in force for this call or lease alone. A lease keeps those that it was acquired
     * with: a call on it gives the same or none. */
    const cistern_setting *settings;
    size_t setting_count;
    bool no_cache; /* its statements are planned afresh each time */
    /* How long its leases may lie unused, in place of the pool's and the client rule's. INFINITY is for ever.
     */
    double max_hold;
    bool past_max; /* housekeeping for which one more connection is opened, within `limit`, if none is free */
    /* What its work contends for, or NULL. Callers with one key hold at most max_per_key connections. */
    const char *key;
    size_t key_length; /* 0: up to the terminator */
    /* The kind of an unnamed lease is its `where`, or this statement if that is all that it is taken for. */
    const char *statement;
    uint64_t variant; /* tells apart different work that takes its leases at one `where` */
    bool read_only;   /* the server refuses writes, and a replica may answer */
    /* With read_only: what had been written by this time, on the cistern_now clock, must be seen. With 0 it
     * is all that this process has written. A server that follows cistern_call_has_written can give each
     * request's own, or CISTERN_NEVER_WROTE. */
    double written_at;
} cistern_view;

typedef struct cistern_param {
    const char *data; /* NULL is SQL's NULL */
    size_t length;
    bool bytea;    /* raw bytes; otherwise text */
    uint32_t type; /* the text's OID; with 0 the server infers it */
} cistern_param;

/* Runs one statement on any connection. */
CISTERN_API cistern_result *cistern_query(cistern_pool *pool, const cistern_view *view, const char *sql,
                                          const cistern_param *params, size_t count, cistern_error **error);
CISTERN_API cistern_conn *cistern_acquire(cistern_pool *pool, const cistern_view *view,
                                          cistern_error **error);
/* A COMMIT that the server turns into a rollback fails with CISTERN_ROLLED_BACK. */
CISTERN_API cistern_result *cistern_conn_query(cistern_conn *conn, const cistern_view *view, const char *sql,
                                               const cistern_param *params, size_t count,
                                               cistern_error **error);
/* Opens a transaction without a round trip: `sql`, a BEGIN, travels with the lease's next statement. False,
 * and nothing is done, if it is anything else or the server might refuse it: then send it as a query. */
CISTERN_API bool cistern_conn_defer_begin(cistern_conn *conn, const char *sql);
/* Ends and frees the lease. Never waits: any cancel, rollback or reset happens in the background. */
CISTERN_API void cistern_release(cistern_conn *conn);
/* The same for a lease that its holder forgot. It is reported as a leak, found for `reason`. */
CISTERN_API void cistern_release_leaked(cistern_conn *conn, const char *reason);
/* Cancels, rolls back and returns the lease's connection, and never waits. The lease must still be released;
 * until then its calls fail with CISTERN_CANCELLED and `reason`, a string constant. Returns the connection's
 * id, or 0 if it had none. */
CISTERN_API uint64_t cistern_conn_give_up(cistern_conn *conn, const char *reason);

typedef enum cistern_conn_status {
    CISTERN_CONN_IDLE,
    CISTERN_CONN_IN_TRANSACTION,
    CISTERN_CONN_FAILED_TRANSACTION,
    CISTERN_CONN_BUSY, /* in a call; or in a stream or COPY, until a call has given its end or its failure */
    CISTERN_CONN_GONE  /* lost, or taken back by the pool */
} cistern_conn_status;

CISTERN_API cistern_conn_status cistern_conn_state(const cistern_conn *conn);

/* How many of a lease's calls may have committed a transaction, and how many may have rolled one back. */
typedef struct cistern_endings {
    uint64_t commits, rollbacks;
} cistern_endings;

CISTERN_API cistern_endings cistern_conn_endings(const cistern_conn *conn);
/* False only while the session is known to hold nothing that the borrower left, such as a setting, a
 * temporary table or a sequence's last value. */
CISTERN_API bool cistern_conn_has_session_state(const cistern_conn *conn);
/* Whether the text of one of its statements showed that it leaves some. */
CISTERN_API bool cistern_conn_shows_session_state(const cistern_conn *conn);
/* For a lease that stands in for a program's own connection. While it has no transaction open, and shows no
 * state unless `with_state`, it may lie unused beyond max_hold and leak_after. */
CISTERN_API void cistern_conn_keep(cistern_conn *conn, bool with_state);
/* The oldest of the server's notices on this lease, or NULL. It keeps up to 64, but see
 * CISTERN_ALL_NOTICES. The caller frees it. */
CISTERN_API cistern_error *cistern_conn_take_notice(cistern_conn *conn);
/* Has each new connection prepare `sql` before it is lent. */
CISTERN_API bool cistern_pool_warm(cistern_pool *pool, const char *sql, cistern_error **error);

CISTERN_API void cistern_result_free(cistern_result *result);
CISTERN_API int cistern_result_rows(const cistern_result *result);
CISTERN_API int cistern_result_columns(const cistern_result *result);
CISTERN_API const char *cistern_result_column_name(const cistern_result *result, int column);
CISTERN_API uint32_t cistern_result_column_type(const cistern_result *result, int column);
/* Of a CISTERN_DESCRIBE: the statement's parameters, from 0. */
CISTERN_API int cistern_result_parameters(const cistern_result *result);
CISTERN_API uint32_t cistern_result_parameter_type(const cistern_result *result, int parameter);
/* Stands for the database that answered. The OID of a type that is not built in has one meaning only among
 * results with the same origin. */
CISTERN_API uint32_t cistern_result_origin(const cistern_result *result);
/* The server's text, or NULL for SQL's NULL. `length` may be NULL. */
CISTERN_API const char *cistern_result_value(const cistern_result *result, int row, int column,
                                             size_t *length);
CISTERN_API int64_t cistern_result_affected(const cistern_result *result);
/* The command tag, such as "INSERT 0 1". */
CISTERN_API const char *cistern_result_tag(const cistern_result *result);
/* The following part of a script's, an atomic's or a fetch's result, or NULL. The first part owns the others.
 */
CISTERN_API const cistern_result *cistern_result_next(const cistern_result *result);
/* The bytes that a fetch read from COPY TO, or NULL. */
CISTERN_API const char *cistern_result_data(const cistern_result *result, size_t *length);

/* ---- Atomics: a whole transaction in one round trip ---- */

#define CISTERN_MAX_STEPS 1024

/* One statement. The `size` of the first in an array is that of each. */
typedef struct cistern_step {
    size_t size;
    const char *sql;
    size_t sql_length; /* 0: up to the terminator */
    const cistern_param *params;
    size_t count;
    int64_t expect;  /* the rows that it must affect, or for a SELECT give */
    bool has_expect; /* needed only for an `expect` of 0 */
    uint64_t flags;  /* CISTERN_NULL_ELEMENTS */
} cistern_step;

typedef enum cistern_isolation {
    CISTERN_DEFAULT_ISOLATION,
    CISTERN_READ_UNCOMMITTED,
    CISTERN_READ_COMMITTED,
    CISTERN_REPEATABLE_READ,
    CISTERN_SERIALIZABLE
} cistern_isolation;

typedef enum cistern_access {
    CISTERN_DEFAULT_ACCESS,
    CISTERN_READ_ONLY,
    CISTERN_READ_WRITE
} cistern_access;

/* NULL, or a zero field, means the session's default. */
typedef struct cistern_transaction {
    size_t size;
    cistern_isolation isolation;
    cistern_access access;
    bool deferrable;
    unsigned retries; /* how often to run again after a serialization failure or a deadlock */
} cistern_transaction;

/* Sends the steps and their commit together, and gives a result with a part for each. If a step fails, or
 * misses its `expect` (CISTERN_UNEXPECTED_ROWS), nothing is kept, and the error's "step" says which, from 1.
 * The steps may have CISTERN_MAX_PARAMETERS in all. */
CISTERN_API cistern_result *cistern_atomic(cistern_pool *pool, const cistern_view *view,
                                           const cistern_step *steps, size_t count,
                                           const cistern_transaction *transaction, cistern_error **error);
/* The same on a lease, which must have no transaction open. */
CISTERN_API cistern_result *cistern_conn_atomic(cistern_conn *conn, const cistern_view *view,
                                                const cistern_step *steps, size_t count,
                                                const cistern_transaction *transaction,
                                                cistern_error **error);

/* ---- Calls: the same work for an event loop, and the other kinds of statement ---- */

typedef struct cistern_call cistern_call;

typedef enum cistern_verb {
    CISTERN_QUERY,
    CISTERN_SCRIPT,   /* several statements and no parameters; one part for each */
    CISTERN_DESCRIBE, /* runs nothing: the result has the statement's columns and no rows */
    /* These need a lease. */
    CISTERN_BATCH,    /* `rows` sets of `count` parameters; an error has the detail "row", from 1 */
    CISTERN_STREAM,   /* starts a statement whose rows CISTERN_FETCH reads */
    CISTERN_COPY_OUT, /* starts a COPY TO STDOUT, whose data CISTERN_FETCH reads */
    CISTERN_FETCH,    /* the next parts, if any, for as long as the lease is CISTERN_CONN_BUSY */
    CISTERN_COPY_IN,  /* starts a COPY FROM STDIN */
    CISTERN_PUT,      /* sends params[0] as COPY data */
    CISTERN_PUT_END,  /* ends COPY FROM; with `sql` set, fails it with that message */
    /* This needs none. */
    CISTERN_ATOMIC /* `steps` and `transaction` in place of `sql` and `params`, as for cistern_atomic */
} cistern_verb;

/* A parameter is an array with NULL among its elements, which must be read so whatever array_nulls is. */
#define CISTERN_NULL_ELEMENTS 1U
/* The caller may have to look up the types of the result. A closing pool then serves housekeeping until the
 * call is freed. */
#define CISTERN_LOOKS_UP_TYPES 2U
/* Its query_timeout counts from the last that was heard of the server, as a socket's timeout does. */
#define CISTERN_PATIENT 4U
/* On a lease: its caller takes the notices after each call, so none is dropped. */
#define CISTERN_ALL_NOTICES 8U
/* On a pool, for a caller that would otherwise take a lease in case the statement leaves state or raises a
 * notice. Unless the pool knows it for a plain read that does neither, the call has no effect, and fails with
 * CISTERN_PENDING. A script's integers may be sent as parameters, so that the statement cache can serve it.
 */
#define CISTERN_ONLY_PLAIN 16U

/* A call copies what it needs, so the request need not outlive its start. */
typedef struct cistern_request {
    size_t size;
    cistern_verb verb;
    const char *sql;
    size_t sql_length; /* 0: up to the terminator */
    const cistern_param *params;
    size_t count;
    size_t rows;
    bool prepare; /* cache the statement at first sight instead of the second */
    uint64_t flags;
    const cistern_step *steps;
    size_t step_count;
    const cistern_transaction *transaction;
} cistern_request;

/* For a driver that cannot turn a value into `request->params[index]`: the refusal, in the form of cistern's
 * own. `problem` follows "parameter N". */
CISTERN_API cistern_error *cistern_param_error(const cistern_request *request, size_t index,
                                               const char *problem);
/* Has such a refusal name `request->steps[index]`, and returns it. */
CISTERN_API cistern_error *cistern_step_error(cistern_error *error, size_t index);

/* These never wait. The call may be done already when they return. */
CISTERN_API cistern_call *cistern_call_pool(cistern_pool *pool, const cistern_view *view,
                                            const cistern_request *request, cistern_error **error);
CISTERN_API cistern_call *cistern_call_conn(cistern_conn *conn, const cistern_view *view,
                                            const cistern_request *request, cistern_error **error);
CISTERN_API cistern_call *cistern_call_acquire(cistern_pool *pool, const cistern_view *view,
                                               cistern_error **error);
CISTERN_API cistern_call *cistern_call_ready(cistern_pool *pool, double timeout, cistern_error **error);
CISTERN_API cistern_call *cistern_call_close(cistern_pool *pool, double timeout, cistern_error **error);
/* Ends once no cancel or rollback is under way on the connection with that id, or with CISTERN_PENDING. */
CISTERN_API cistern_call *cistern_call_undone(cistern_pool *pool, uint64_t id, double timeout,
                                              cistern_error **error);

CISTERN_API bool cistern_call_done(const cistern_call *call);
/* `notify` runs on this thread when a call that is not done yet ends. It must only take note: it may run
 * inside any cistern function, and may call none but cistern_loop_wake. */
CISTERN_API void cistern_call_notify(cistern_call *call, void (*notify)(void *context), void *context);
/* Blocks until the call is done. */
CISTERN_API void cistern_call_wait(cistern_call *call);
/* Of a call that is done, these hand over what it produced, or NULL. A script that the server refused has
 * both an error and the results of the statements before it. */
CISTERN_API cistern_error *cistern_call_take_error(cistern_call *call);
CISTERN_API cistern_result *cistern_call_take_result(cistern_call *call);
CISTERN_API cistern_conn *cistern_call_take_conn(cistern_call *call);
/* Freeing a call that is not done abandons it: it leaves the queue, or its statement is cancelled. */
CISTERN_API void cistern_call_free(cistern_call *call);

/* What held up a statement that is done, whether it succeeded or not. */
typedef struct cistern_delays {
    double wait;      /* the seconds until it had a connection, or was refused one. 0 on a lease */
    unsigned retries; /* of an atomic */
} cistern_delays;

CISTERN_API cistern_delays cistern_call_delays(const cistern_call *call);

/* Of a statement that is done: false only if it is known to have written nothing, and committed nothing. */
CISTERN_API bool cistern_call_has_written(const cistern_call *call);

/* The latest time at which such a statement of this process ended, or CISTERN_NEVER_WROTE. */
CISTERN_API double cistern_written_at(void);

/* Has a statement or an acquire that is not done time out now. */
CISTERN_API void cistern_call_time_out(cistern_call *call);

/* ---- Callers that wait on themselves ---- */

/* The holder of `conn` cannot go on with it before `call` has ended. Both are this thread's. */
typedef struct cistern_wait {
    const cistern_conn *conn;
    const cistern_call *call;
} cistern_wait;

/* Whether `call` is queued, and no connection can come free for it while those waits last. */
CISTERN_API bool cistern_call_is_deadlocked(const cistern_call *call, const cistern_wait *waits,
                                            size_t count);

/* A server's process, for finding who waits for whose lock. `pid` is 0 if it is not known. */
typedef struct cistern_backend {
    int pid;
    uint32_t database; /* stands for the one that it serves, whichever pool it is reached through */
    uint64_t id;       /* of the connection, in its pool */
} cistern_backend;

CISTERN_API cistern_backend cistern_conn_backend(const cistern_conn *conn);
CISTERN_API cistern_backend cistern_call_backend(const cistern_call *call);
/* The `where` that the lease was acquired with, or NULL. */
CISTERN_API const char *cistern_conn_where(const cistern_conn *conn);

/* ---- The loop, and signals ---- */

/* The one descriptor that this thread's event loop must watch, or -1. Call cistern_loop_run whenever it
 * is readable. It changes in a forked child. */
CISTERN_API int cistern_loop_fd(cistern_error **error);
CISTERN_API void cistern_loop_run(void);
/* The same, after blocking until there is something to do: so a thread can wait for the first of several
 * calls. One of them must not be done yet. */
CISTERN_API void cistern_loop_wait(void);
/* Makes the descriptor readable, unless cistern_loop_run is under way. A call can end inside any cistern
 * function, so a `notify` that leaves work for the event loop calls this to have that loop come round. */
CISTERN_API void cistern_loop_wake(void);

/* A flag that any thread raises, and that calls wait for. */
typedef struct cistern_signal cistern_signal;

CISTERN_API cistern_signal *cistern_signal_new(void);
CISTERN_API cistern_signal *cistern_signal_ref(cistern_signal *signal);
CISTERN_API void cistern_signal_unref(cistern_signal *signal);
/* Ends every call that waits for it, and later ones at once, until it is lowered. */
CISTERN_API void cistern_signal_raise(cistern_signal *signal);
CISTERN_API void cistern_signal_lower(cistern_signal *signal);
/* Fails with CISTERN_PENDING at the timeout. With a NULL signal it only waits out the time. */
CISTERN_API cistern_call *cistern_call_signal(cistern_signal *signal, double timeout, cistern_error **error);

#ifdef __cplusplus
}
#endif

#endif
