/* cistern: a PostgreSQL connection pool and a worker thread pool.
 *
 * Conventions:
 * - Times are seconds. INFINITY means no deadline.
 * - A function that can fail returns false or NULL, and stores an error in its last argument unless that
 *   is NULL. The caller frees the error.
 * - A struct that starts with `size` can grow in later releases. Zero it and set `size`, or use CISTERN_INIT.
 * - Pools and signals may be used from any thread. A lease is used by one thread at a time. A call belongs
 *   to the thread that started it.
 */
#ifndef CISTERN_H
#define CISTERN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CISTERN_VERSION "0.1.0"
#define CISTERN_API __attribute__((visibility("default")))
#define CISTERN_INIT(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

/* A monotonic clock. */
CISTERN_API double cistern_now(void);

/* ---- Errors ---- */

typedef struct cistern_error cistern_error;

typedef enum cistern_code {
    CISTERN_OK,
    CISTERN_SERVER,      /* PostgreSQL refused the statement; the error's name is the SQLSTATE */
    CISTERN_TIMEOUT,     /* the pool was busy */
    CISTERN_UNAVAILABLE, /* the database cannot be reached */
    CISTERN_OVERLOADED,
    CISTERN_DENIED,
    CISTERN_QUERY_TIMEOUT,
    CISTERN_CONNECTION_LOST,
    CISTERN_ROLLED_BACK,
    CISTERN_TOO_LARGE,
    CISTERN_CLOSED,
    CISTERN_INVALID,
    CISTERN_CANCELLED,
    CISTERN_TASK_FAILED,
    CISTERN_PENDING,
    CISTERN_NO_RESOURCES /* the process is out of memory, descriptors or threads */
} cistern_code;

/* Never returns NULL. */
CISTERN_API cistern_error *cistern_error_new(cistern_code code, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
CISTERN_API void cistern_error_free(cistern_error *error);
CISTERN_API cistern_code cistern_error_code(const cistern_error *error);
/* The SQLSTATE, or the code in lower case, such as "query_timeout". */
CISTERN_API const char *cistern_error_name(const cistern_error *error);
CISTERN_API const char *cistern_error_message(const cistern_error *error);
/* A detail, or NULL: "outcome" ("not_sent", "rolled_back" or "unknown"), "retry_after", "row", and the
 * server's "sqlstate", "severity", "detail", "hint", "position", "context", "schema", "table", "column",
 * "datatype", "constraint" and "routine". */
CISTERN_API const char *cistern_error_detail(const cistern_error *error, const char *key);

/* ---- Options ---- */

/* A set of changes. Whatever it does not name stays as it is. */
typedef struct cistern_options cistern_options;

CISTERN_API cistern_options *cistern_options_new(void);
CISTERN_API void cistern_options_free(cistern_options *options);
/* Values are text: "10", "0.25", "250ms", "64MB", "auto", and "false" for off. */
CISTERN_API bool cistern_options_set(cistern_options *options, const char *name, const char *value,
                                     cistern_error **error);
/* Sets one key of the rule for `client`: a name, an address range or "*". A NULL key makes an empty rule.
 * The rules in one set of options replace all earlier ones. */
CISTERN_API bool cistern_options_set_client(cistern_options *options, const char *client, const char *key,
                                            const char *value, cistern_error **error);
/* Makes these options replace the client rules even if they add none. */
CISTERN_API void cistern_options_clear_clients(cistern_options *options);
/* Makes a decision replace all earlier ones, instead of adding to them. */
CISTERN_API void cistern_options_withdraw_others(cistern_options *decision);
/* The value as text (durations in seconds, sizes in bytes), or NULL if it is not set or is a secret. Valid
 * until the options change. */
CISTERN_API const char *cistern_options_get(const cistern_options *options, const char *name);
/* Calls `visit` for each value that cistern_options_get would give (`client` is NULL), then for each key
 * of each client rule (`name` is NULL for an empty rule). */
CISTERN_API void cistern_options_each(const cistern_options *options,
                                      void (*visit)(void *context, const char *client, const char *name,
                                                    const char *value),
                                      void *context);

/* ---- Pools ---- */

typedef struct cistern_pool cistern_pool;

/* Never waits, and does not need the database to be up. */
CISTERN_API cistern_pool *cistern_pool_new(const cistern_options *options, cistern_error **error);
CISTERN_API cistern_pool *cistern_pool_ref(cistern_pool *pool);
/* Dropping the last reference closes the pool. Leases and calls stay safe to use and free. */
CISTERN_API void cistern_pool_unref(cistern_pool *pool);
CISTERN_API const char *cistern_pool_name(const cistern_pool *pool);
/* Starts the pool's threads in this process if they are not running. Any use of the pool does the same. */
CISTERN_API bool cistern_pool_start(cistern_pool *pool, cistern_error **error);
/* For a server's master process, which forks later. While set, pools start no thread and keep no
 * connection: a query connects, runs and closes on the caller's thread. A fork clears it in the child. */
CISTERN_API void cistern_defer_threads(bool defer);
/* Applies all of the options or none. */
CISTERN_API bool cistern_pool_configure(cistern_pool *pool, const cistern_options *options,
                                        cistern_error **error);
/* A copy of the configured settings with their defaults, before any policy or override. */
CISTERN_API cistern_options *cistern_pool_configured(cistern_pool *pool);
/* Waits until `min` connections are open. */
CISTERN_API bool cistern_pool_wait_ready(cistern_pool *pool, double timeout, cistern_error **error);
/* Refuses new callers and lets accepted ones finish for `timeout`, then stops them and reports that. */
CISTERN_API bool cistern_pool_close(cistern_pool *pool, double timeout, cistern_error **error);

/* ---- Queries ---- */

typedef struct cistern_conn cistern_conn; /* a lease on one connection */
typedef struct cistern_result cistern_result;

/* Who calls, and how long they can wait. NULL, or a zero field, means the pool's setting. */
typedef struct cistern_view {
    size_t size;
    const char *client;
    double acquire_timeout;
    double query_timeout;
    double deadline;   /* on the cistern_now clock: bounds the queue and the statement together */
    const char *where; /* the place in the program that leak reports name */
    bool internal;     /* housekeeping: served first, outside client rules, pauses and statistics */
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
/* Ends and frees the lease. Never waits: any cancel, rollback or reset happens in the background. */
CISTERN_API void cistern_release(cistern_conn *conn);
/* The same for a lease that its holder forgot. It is reported as a leak, found for `reason`. */
CISTERN_API void cistern_release_leaked(cistern_conn *conn, const char *reason);

typedef enum cistern_conn_status {
    CISTERN_CONN_IDLE,
    CISTERN_CONN_IN_TRANSACTION,
    CISTERN_CONN_FAILED_TRANSACTION,
    CISTERN_CONN_BUSY, /* in a call, a stream or a COPY */
    CISTERN_CONN_GONE  /* lost, or taken back by the pool */
} cistern_conn_status;

CISTERN_API cistern_conn_status cistern_conn_state(const cistern_conn *conn);
/* Whether the borrower was seen to leave session state, such as a SET or a temporary table. */
CISTERN_API bool cistern_conn_has_session_state(const cistern_conn *conn);
/* The oldest of the server's notices on this lease, or NULL. It keeps up to 64. The caller frees it. */
CISTERN_API cistern_error *cistern_conn_take_notice(cistern_conn *conn);
/* Has each new connection prepare `sql` before it is lent. */
CISTERN_API bool cistern_pool_warm(cistern_pool *pool, const char *sql, cistern_error **error);

CISTERN_API void cistern_result_free(cistern_result *result);
CISTERN_API int cistern_result_rows(const cistern_result *result);
CISTERN_API int cistern_result_columns(const cistern_result *result);
CISTERN_API const char *cistern_result_column_name(const cistern_result *result, int column);
CISTERN_API uint32_t cistern_result_column_type(const cistern_result *result, int column);
/* The server's text, or NULL for SQL's NULL. `length` may be NULL. */
CISTERN_API const char *cistern_result_value(const cistern_result *result, int row, int column,
                                             size_t *length);
CISTERN_API int64_t cistern_result_affected(const cistern_result *result);
/* The command tag, such as "INSERT 0 1". */
CISTERN_API const char *cistern_result_tag(const cistern_result *result);
/* The following part of a script's or a fetch's result, or NULL. The first part owns the others. */
CISTERN_API const cistern_result *cistern_result_next(const cistern_result *result);
/* The bytes that a fetch read from COPY TO, or NULL. */
CISTERN_API const char *cistern_result_data(const cistern_result *result, size_t *length);

/* ---- Calls: the same work for an event loop, and the other kinds of statement ---- */

typedef struct cistern_call cistern_call;

typedef enum cistern_verb {
    CISTERN_QUERY,
    CISTERN_SCRIPT,   /* several statements and no parameters; one part for each */
    CISTERN_DESCRIBE, /* runs nothing: the result has the statement's columns and no rows */
    /* The rest need a lease. */
    CISTERN_BATCH,    /* `rows` sets of `count` parameters; an error has the detail "row", from 1 */
    CISTERN_STREAM,   /* starts a statement whose rows CISTERN_FETCH reads */
    CISTERN_COPY_OUT, /* starts a COPY TO STDOUT, whose data CISTERN_FETCH reads */
    CISTERN_FETCH,    /* the next parts. The lease is CISTERN_CONN_BUSY until the last has been read */
    CISTERN_COPY_IN,  /* starts a COPY FROM STDIN */
    CISTERN_PUT,      /* sends params[0] as COPY data */
    CISTERN_PUT_END   /* ends COPY FROM; with `sql` set, fails it with that message */
} cistern_verb;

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
} cistern_request;

/* These never wait. The call may be done already when they return. */
CISTERN_API cistern_call *cistern_call_pool(cistern_pool *pool, const cistern_view *view,
                                            const cistern_request *request, cistern_error **error);
CISTERN_API cistern_call *cistern_call_conn(cistern_conn *conn, const cistern_view *view,
                                            const cistern_request *request, cistern_error **error);
CISTERN_API cistern_call *cistern_call_acquire(cistern_pool *pool, const cistern_view *view,
                                               cistern_error **error);
CISTERN_API cistern_call *cistern_call_ready(cistern_pool *pool, double timeout, cistern_error **error);
CISTERN_API cistern_call *cistern_call_close(cistern_pool *pool, double timeout, cistern_error **error);

CISTERN_API bool cistern_call_done(const cistern_call *call);
/* `notify` runs on this thread when a call that is not done yet ends. It must only take note: it may run
 * inside any cistern function, and may call none. */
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

/* The one descriptor that this thread's event loop must watch, or -1. Call cistern_loop_run whenever it
 * is readable. It changes in a forked child. */
CISTERN_API int cistern_loop_fd(cistern_error **error);
CISTERN_API void cistern_loop_run(void);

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

/* ---- Notifications ---- */

/* LISTEN on a session of its own, which counts toward the pool's `limit` and budget. A thread keeps it
 * connected and subscribed. It may be used from any thread, ends with its pool, and is closed in a forked
 * child. */
typedef struct cistern_listener cistern_listener;

typedef struct cistern_notification {
    size_t size;
    const char *channel, *payload;
    int pid; /* of the backend that sent it */
    /* Set in place of the others: why notifications may have been missed. The loss is over by now. */
    const char *gap;
} cistern_notification;

/* Never waits. */
CISTERN_API cistern_listener *cistern_listener_new(cistern_pool *pool, cistern_error **error);
/* Never waits. Calls that are under way end with CISTERN_CLOSED. */
CISTERN_API void cistern_listener_free(cistern_listener *listener);
/* Adds all of the channels or none, and waits until the server has them. Names are taken as they are, letter
 * case included. A timeout of 0 is the pool's acquire_timeout. */
CISTERN_API bool cistern_listen(cistern_listener *listener, const char *const *channels, size_t count,
                                double timeout, cistern_error **error);
/* Leaves a channel, or with NULL all of them, and drops what it has queued. Never waits. */
CISTERN_API void cistern_unlisten(cistern_listener *listener, const char *channel);
/* The next notification or gap. Fails with CISTERN_PENDING at the timeout, which may be 0. */
CISTERN_API cistern_notification *cistern_listener_wait(cistern_listener *listener, double timeout,
                                                        cistern_error **error);
CISTERN_API void cistern_notification_free(cistern_notification *notification);
/* For an event loop. The second ends when cistern_listener_wait has something to give. */
CISTERN_API cistern_call *cistern_call_listen(cistern_listener *listener, const char *const *channels,
                                              size_t count, double timeout, cistern_error **error);
CISTERN_API cistern_call *cistern_call_notification(cistern_listener *listener, double timeout,
                                                    cistern_error **error);

/* ---- Statistics ---- */

#define CISTERN_BUCKETS 112
#define CISTERN_NAME_SIZE 64
#define CISTERN_TEXT_SIZE 256

typedef struct cistern_histogram {
    uint64_t count;
    double sum;
    uint64_t buckets[CISTERN_BUCKETS]; /* not cumulative; four to each doubling, from a microsecond */
} cistern_histogram;

/* The upper bound of a bucket. The last is INFINITY. */
CISTERN_API double cistern_histogram_bound(int bucket);
CISTERN_API double cistern_histogram_quantile(const cistern_histogram *histogram, double quantile);

typedef enum cistern_close_reason {
    CISTERN_CLOSE_IDLE,
    CISTERN_CLOSE_LIFETIME,
    CISTERN_CLOSE_USES,
    CISTERN_CLOSE_RESIZE,
    CISTERN_CLOSE_BROKEN,
    CISTERN_CLOSE_CHECK_FAILED,
    CISTERN_CLOSE_CLEANUP_FAILED,
    CISTERN_CLOSE_RECONFIGURED,
    CISTERN_CLOSE_WRONG_ROLE,
    CISTERN_CLOSE_KILLED,
    CISTERN_CLOSE_BUDGET,
    CISTERN_CLOSE_POOL_CLOSED,
    CISTERN_CLOSE_SLOTS = 24 /* room for more */
} cistern_close_reason;

/* NULL past the last reason. */
CISTERN_API const char *cistern_close_reason_name(int reason);

typedef struct cistern_stats {
    size_t size;
    /* Gauges. total = idle + busy + connecting + closing; busy includes those being checked or cleaned. */
    int64_t min, max, limit, total, idle, busy, connecting, closing, waiting, max_waiting;
    int64_t left_behind; /* backends that may have outlived their connection */
    bool paused, down, warmed, is_closed;
    /* Counters. */
    uint64_t arrivals, acquired, released, timeouts, rejected, opened, closed, connect_errors;
    uint64_t queries, errors, query_timeouts, cancels, resets, shared, leaks, resizes, policy_errors;
    uint64_t cache_hits, cache_misses, cache_evictions, events_dropped;
    uint64_t closed_by[CISTERN_CLOSE_SLOTS];
    /* Integrals over time, up to `at` on the cistern_now clock. */
    double at, busy_seconds, open_seconds, max_seconds;
    double oldest_wait;
    double override_left; /* 0 if there is no override */
    cistern_histogram wait, hold, query, connect;
    char last_error[CISTERN_TEXT_SIZE]; /* of the latest connect, if it failed */
    /* Under a budget; otherwise 0. */
    int64_t fleet_members, fleet_total, fleet_share;
} cistern_stats;

CISTERN_API void cistern_pool_stats(cistern_pool *pool, cistern_stats *stats);

/* What happened between two readings of the statistics. */
typedef struct cistern_sample {
    size_t size;
    double interval, arrival_rate, throughput, utilization, hold_mean, wait_p50, wait_p99, oldest_wait;
    uint64_t timeouts, rejected, errors;
} cistern_sample;

CISTERN_API void cistern_sample_between(const cistern_stats *before, const cistern_stats *after,
                                        cistern_sample *sample);

typedef struct cistern_client_info {
    size_t size;
    char name[CISTERN_NAME_SIZE];
    int64_t busy, waiting;
    uint64_t acquired, timeouts, rejected, violations;
    double wait_seconds, hold_seconds;
} cistern_client_info;

typedef struct cistern_connection_info {
    size_t size;
    uint64_t id;
    const char *state; /* "connecting", "idle", "busy", "checking", "cleaning" or "closing" */
    int backend_pid;
    uint64_t uses;
    double age;
    double held_for; /* 0 unless it is lent */
    double idle_for; /* since its last statement or release; 0 while a statement runs */
    bool running;
    char client[CISTERN_NAME_SIZE];
    char where[CISTERN_TEXT_SIZE];
    char statement[CISTERN_TEXT_SIZE]; /* the running or last one, cut to fit */
} cistern_connection_info;

typedef struct cistern_statement_info {
    size_t size;
    char sql[CISTERN_TEXT_SIZE]; /* cut to fit */
    uint64_t calls, errors;
    double seconds, slowest;
} cistern_statement_info;

/* Each fills up to `capacity` entries, and returns how many there are. Set `size` in the first entry. */
CISTERN_API size_t cistern_pool_clients(cistern_pool *pool, cistern_client_info *out, size_t capacity);
CISTERN_API size_t cistern_pool_connections(cistern_pool *pool, cistern_connection_info *out,
                                            size_t capacity);
CISTERN_API size_t cistern_pool_statements(cistern_pool *pool, cistern_statement_info *out, size_t capacity);

/* ---- Events ---- */

typedef enum cistern_event_type {
    CISTERN_EVENT_CONNECT,
    CISTERN_EVENT_DISCONNECT,
    CISTERN_EVENT_ACQUIRE,
    CISTERN_EVENT_RELEASE,
    CISTERN_EVENT_TIMEOUT,
    CISTERN_EVENT_REJECTED,
    CISTERN_EVENT_RESIZE,
    CISTERN_EVENT_LEAK,
    CISTERN_EVENT_SLOW_QUERY,
    CISTERN_EVENT_DOWN,
    CISTERN_EVENT_UP,
    CISTERN_EVENT_SAMPLE,
    CISTERN_EVENT_POLICY_ERROR,
    CISTERN_EVENT_POLICY_LOG,
    CISTERN_EVENT_NOTICE,
    CISTERN_EVENT_CONNECT_ERROR,
    CISTERN_EVENT_VIOLATION,
    CISTERN_EVENT_ACTION
} cistern_event_type;

/* NULL past the last type. */
CISTERN_API const char *cistern_event_name(int type);

/* An event is a list of named values. A field has `text`, or else `number`. */
typedef struct cistern_field {
    const char *name;
    const char *text;
    double number;
} cistern_field;

typedef struct cistern_event {
    size_t size;
    cistern_event_type type;
    double time; /* Unix time */
    size_t count;
    const cistern_field *fields;
} cistern_event;

/* A bounded queue of one pool's events. When it is full, new events are dropped and counted. */
typedef struct cistern_events cistern_events;

CISTERN_API cistern_events *cistern_pool_subscribe(cistern_pool *pool);
/* Bit `1 << type` selects a type. */
CISTERN_API void cistern_events_select(cistern_events *events, uint32_t mask);
/* The oldest event, or NULL. It is valid until the next call. */
CISTERN_API const cistern_event *cistern_events_next(cistern_events *events);
CISTERN_API void cistern_events_free(cistern_events *events);
/* Queues an event for the subscribers. Field names must be string constants. */
CISTERN_API void cistern_pool_emit(cistern_pool *pool, cistern_event_type type, const cistern_field *fields,
                                   size_t count);

/* ---- Control ---- */

/* A policy's decision: outranks the configuration, and is clamped to `limit`. NULL withdraws them all. */
CISTERN_API bool cistern_pool_decide(cistern_pool *pool, const cistern_options *decision, const char *reason,
                                     cistern_error **error);
/* An operator's decision: outranks the policy for `duration`. NULL ends it. */
CISTERN_API bool cistern_pool_override(cistern_pool *pool, const cistern_options *sizes, double duration,
                                       const char *reason, cistern_error **error);
/* While paused, callers queue. Leases that are out go on. */
CISTERN_API void cistern_pool_pause(cistern_pool *pool, bool paused);

/* A connection must match every field that is set. */
typedef struct cistern_kill {
    size_t size;
    uint64_t id;
    const char *client;
    double idle_for;
} cistern_kill;

/* Stops the matching connections, on the server too, and returns how many. */
CISTERN_API size_t cistern_pool_kill(cistern_pool *pool, const cistern_kill *which);

/* Something that lives beside a pool, such as a policy's thread. It may use the pool without a reference
 * of its own: the pool's memory stays until `stop` has been called and each cistern_pool_pin is undone. */
typedef struct cistern_attachment {
    size_t size;
    const char *kind; /* a string constant; a pool has one attachment of each kind */
    void *context;
    /* The pool started in this process. In a forked child it runs again, and the old threads are gone. */
    bool (*start)(void *context, cistern_pool *pool, cistern_error **error);
    /* The pool is closing, or the attachment is being replaced. The last call; it must not wait for long.
     * `started` tells whether `start` succeeded in this process. */
    void (*stop)(void *context, bool started);
} cistern_attachment;

/* Replaces any attachment of the same kind; one with no `start` only removes it. On failure `stop` is not
 * called. */
CISTERN_API bool cistern_pool_attach(cistern_pool *pool, const cistern_attachment *attachment,
                                     cistern_error **error);
/* Calls `visit` with the context of that attachment, which is not stopped meanwhile. False if there is none.
 */
CISTERN_API bool cistern_pool_visit(cistern_pool *pool, const char *kind,
                                    void (*visit)(void *context, void *argument), void *argument);
/* Keeps the pool's memory without keeping the pool open. */
CISTERN_API void cistern_pool_pin(cistern_pool *pool);
CISTERN_API void cistern_pool_unpin(cistern_pool *pool);

/* ---- Workers: a thread pool ---- */

/* Worker pools and futures may be used from any thread. In a forked child a pool starts again, empty, and
 * the futures that were not done at the fork read as cancelled: their tasks belong to the parent. */
typedef struct cistern_workers cistern_workers;
typedef struct cistern_future cistern_future;

typedef enum cistern_preset {
    CISTERN_PRESET_DEFAULT, /* from no thread up to 2 x CPUs + 2 */
    CISTERN_PRESET_SINGLE,  /* one thread, which no policy changes, so tasks run in strict order */
    CISTERN_PRESET_FIXED,   /* always 2 x CPUs + 2 threads */
    CISTERN_PRESET_CACHED   /* from no thread up to 1,024 */
} cistern_preset;

typedef enum cistern_order {
    CISTERN_FIFO,
    CISTERN_LIFO,
    CISTERN_PRIORITY /* the highest first; equals in the order they came */
} cistern_order;

typedef enum cistern_on_full {
    CISTERN_REJECT,      /* fail with CISTERN_OVERLOADED */
    CISTERN_WAIT,        /* wait for room for `submit_timeout`, then fail with CISTERN_TIMEOUT */
    CISTERN_CALLER_RUNS, /* run the task on the submitting thread */
    CISTERN_DROP_OLDEST  /* cancel the task that has been queued longest */
} cistern_on_full;

/* Every field counts, zero included: start from cistern_workers_preset or cistern_workers_configured. */
typedef struct cistern_workers_settings {
    size_t size;
    int min, max;
    int limit;         /* the ceiling that no policy passes; `max` if that is higher */
    int queue;         /* how many tasks may wait once `max` threads are busy */
    double keep_alive; /* how long a thread above `min` stays idle */
    double submit_timeout;
    cistern_order order;
    cistern_on_full on_full;
} cistern_workers_settings;

typedef enum cistern_workers_event_type {
    CISTERN_WORKERS_THREAD_START, /* on the new thread, before its first task */
    CISTERN_WORKERS_THREAD_STOP,  /* on that thread, after its last */
    CISTERN_WORKERS_TASK_START,   /* on the task's thread */
    CISTERN_WORKERS_TASK_END,     /* on the task's thread, before its future is done */
    CISTERN_WORKERS_REJECTED,
    CISTERN_WORKERS_RESIZE
} cistern_workers_event_type;

typedef struct cistern_workers_event {
    size_t size;
    cistern_workers_event_type type;
    void *argument;             /* the task's */
    const cistern_error *error; /* why the task failed or was rejected */
    double wait, run;           /* the task's time in the queue, and running */
    int min, max;               /* after a resize */
    const char *reason;         /* of a resize, or of a thread's stop */
} cistern_workers_event;

/* `event` runs on the thread where the event happened, with no lock held. */
typedef struct cistern_workers_hooks {
    size_t size;
    void *context;
    uint32_t mask; /* bit `1 << type` selects a type */
    void (*event)(void *context, const cistern_workers_event *event);
    void (*release)(void *context); /* the pool is being freed; not called if making it fails */
} cistern_workers_hooks;

/* Fills in the settings, whose `size` must be set. */
CISTERN_API void cistern_workers_preset(cistern_preset preset, cistern_workers_settings *settings);
/* Starts `min` threads. `settings` and `hooks` may be NULL. Under cistern_defer_threads it starts none: a
 * task then runs on the submitting thread, and a scheduled one is refused. */
CISTERN_API cistern_workers *cistern_workers_new(const char *name, const cistern_workers_settings *settings,
                                                 const cistern_workers_hooks *hooks, cistern_error **error);
CISTERN_API cistern_workers *cistern_workers_ref(cistern_workers *workers);
/* Never waits. Dropping the last reference is cistern_workers_shutdown with no grace. */
CISTERN_API void cistern_workers_unref(cistern_workers *workers);
CISTERN_API const char *cistern_workers_name(const cistern_workers *workers);
/* Starts `min` threads in a forked child. Submitting a task does the same. */
CISTERN_API bool cistern_workers_start(cistern_workers *workers, cistern_error **error);
/* Replaces the mask of the pool's hooks. */
CISTERN_API void cistern_workers_select(cistern_workers *workers, uint32_t mask);
/* The settings without any policy's decision. Set `size` first. */
CISTERN_API void cistern_workers_configured(cistern_workers *workers, cistern_workers_settings *settings);
/* Applies all of the settings or none. A surplus thread leaves after its task; no queued task is dropped. */
CISTERN_API bool cistern_workers_configure(cistern_workers *workers, const cistern_workers_settings *settings,
                                           cistern_error **error);

#define CISTERN_KEEP (-1)     /* leaves a size as it is */
#define CISTERN_WITHDRAW (-2) /* returns a size to its configured value */

/* A policy's decision: outranks the configuration, and is clamped to `limit`. */
CISTERN_API bool cistern_workers_decide(cistern_workers *workers, int min, int max, const char *reason,
                                        cistern_error **error);

typedef struct cistern_task {
    size_t size;
    /* Returns NULL, or an error that the future takes over. An error also ends a repeating task. */
    cistern_error *(*run)(void *argument);
    void *argument;
    /* May be NULL. Runs once the task has ended and its future is freed; never if the task was refused. */
    void (*release)(void *argument);
    int priority;
    /* The submitter is an event loop: CISTERN_WAIT and CISTERN_CALLER_RUNS reject instead. */
    bool in_loop;
    /* A schedule: the first run comes `after` this long. With `every`, runs start at that rate, and those
     * that a slow run covered are skipped. With `delay`, each starts that long after the last one ended. */
    double after, every, delay;
} cistern_task;

/* The caller owns one reference to the future. */
CISTERN_API cistern_future *cistern_workers_submit(cistern_workers *workers, const cistern_task *task,
                                                   cistern_error **error);
/* The same, for a caller that wants no future. */
CISTERN_API bool cistern_workers_execute(cistern_workers *workers, const cistern_task *task,
                                         cistern_error **error);
/* Inside a task: whether a cancel or an immediate shutdown has asked it to stop. */
CISTERN_API bool cistern_task_stopping(void);

/* Refuses new tasks and lets the accepted ones finish. Repeating tasks are cancelled, as are delayed ones
 * that are not due within `grace`. Never waits. */
CISTERN_API void cistern_workers_shutdown(cistern_workers *workers, double grace);
/* Refuses new tasks, asks the running ones to stop and cancels the rest. `dropped` may be NULL; it is given
 * each task that never ran, and may take a reference. Returns how many those were. Never waits. */
CISTERN_API size_t cistern_workers_shutdown_now(cistern_workers *workers,
                                                void (*dropped)(void *context, cistern_future *future),
                                                void *context);
/* A new reference to a future that is done once the pool is shut down and its last thread has left. */
CISTERN_API cistern_future *cistern_workers_ended(cistern_workers *workers, cistern_error **error);
/* Waits for that end. Fails with CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_workers_wait(cistern_workers *workers, double timeout, cistern_error **error);

typedef struct cistern_workers_stats {
    size_t size;
    /* Gauges. threads = active + idle. */
    int64_t min, max, limit, queue, threads, active, idle, queued, scheduled, peak_threads;
    bool is_closed;
    /* Counters. `completed` and `failed` count runs, so a repeating task adds one each time. */
    uint64_t submitted, completed, failed, cancelled, rejected, caller_ran, threads_started, thread_errors;
    double oldest_wait;
    cistern_histogram wait, run;
} cistern_workers_stats;

CISTERN_API void cistern_workers_read_stats(cistern_workers *workers, cistern_workers_stats *stats);

CISTERN_API cistern_future *cistern_future_ref(cistern_future *future);
/* Dropping a future does not cancel its task. */
CISTERN_API void cistern_future_unref(cistern_future *future);
/* The task's argument, which is also where a task leaves its result. */
CISTERN_API void *cistern_future_argument(const cistern_future *future);
CISTERN_API bool cistern_future_done(const cistern_future *future);
/* True if the task succeeded. Otherwise gives a copy of its error, or CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_future_wait(cistern_future *future, double timeout, cistern_error **error);
/* True once all are done, however they ended. Fails with CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_future_wait_all(cistern_future *const *futures, size_t count, double timeout,
                                         cistern_error **error);
/* The same for the first to be done, whose position goes to `index`. */
CISTERN_API bool cistern_future_wait_any(cistern_future *const *futures, size_t count, double timeout,
                                         size_t *index, cistern_error **error);
/* True if this call kept the task from starting, or from repeating: the future then ends with
 * CISTERN_CANCELLED. A running task is asked to stop, and ends as it chooses. */
CISTERN_API bool cistern_future_cancel(cistern_future *future);
/* Calls `notify` once, with no lock held: on the thread that ends the future, or at once if it is done. */
CISTERN_API bool cistern_future_watch(cistern_future *future, void (*notify)(void *context), void *context,
                                      cistern_error **error);
/* True if that call was withdrawn. False if it has been made, or is about to be. */
CISTERN_API bool cistern_future_unwatch(cistern_future *future, void (*notify)(void *context), void *context);

#ifdef __cplusplus
}
#endif

#endif
