/* A connection pool's statistics. */
#ifndef CISTERN_STATS_H
#define CISTERN_STATS_H

#include "pool.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CISTERN_NAME_SIZE 64
#define CISTERN_TEXT_SIZE 256
#define CISTERN_HOLDER_SIZE 16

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
    int64_t leaked; /* a gauge: leases that were reported as leaks, and still lie unused */
    /* Gauges of what keeps callers from connections. */
    int64_t asked_max;       /* `max` before `limit` and a budget cut it */
    int64_t reserved;        /* connections kept for clients with a reserve, which are not using them */
    int64_t room;            /* connections that the waiters must leave to other work */
    int64_t waiting_at_cap;  /* callers that a client rule's `max` holds back */
    int64_t waiting_for_key; /* and those that max_per_key does */
    char last_failure[24];   /* the cistern_error_name of the latest statement that failed */
    char record_error[CISTERN_TEXT_SIZE];             /* why the recording is not being written, or empty */
    uint64_t credentials_fetches, credentials_errors; /* counters */
    char credentials_error[CISTERN_TEXT_SIZE];        /* why the latest fetch failed, or empty */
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

#define CISTERN_MAX_KINDS 128
#define CISTERN_MAX_HOT_KEYS 32
#define CISTERN_MAX_KEY 1024 /* bytes */

/* The counters of a kind or a key start at `since`, on the cistern_now clock: the pool may forget either. */
typedef struct cistern_kind_info {
    size_t size;
    char name[CISTERN_NAME_SIZE];
    bool is_client; /* otherwise the name is a statement without its literals, or a place */
    double since;
    int64_t busy, waiting;
    uint64_t arrivals, acquired, released, timeouts, rejected;
    double hold_seconds; /* of those released */
    double busy_seconds; /* the integral of `busy` */
    cistern_histogram wait;
    bool is_mixed; /* a client that has called with more than one statement or place in the last 10 s */
} cistern_kind_info;

typedef struct cistern_key_info {
    size_t size;
    char key[CISTERN_MAX_KEY + 1];
    size_t key_length;
    double since;
    int64_t busy, waiting;
    uint64_t acquired, released, refused;
    double hold_seconds;
    bool is_full; /* it holds max_per_key */
} cistern_key_info;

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
    /* Names this lease, these one-shot statements or this rest, in no other connection, pool or process. */
    char holder[CISTERN_HOLDER_SIZE];
    int64_t sharers; /* the statements that are pipelined behind the one shown */
    bool leaked;
} cistern_connection_info;

typedef struct cistern_statement_info {
    size_t size;
    char sql[CISTERN_TEXT_SIZE]; /* cut to fit */
    uint64_t calls, errors;
    double seconds, slowest;
} cistern_statement_info;

/* Each fills up to `capacity` entries, and returns how many there are. Set `size` in the first entry. */
CISTERN_API size_t cistern_pool_clients(cistern_pool *pool, cistern_client_info *out, size_t capacity);
CISTERN_API size_t cistern_pool_kinds(cistern_pool *pool, cistern_kind_info *out, size_t capacity);
/* Those that callers have crowded in the last 10 s, the one with the most callers first. */
CISTERN_API size_t cistern_pool_keys(cistern_pool *pool, cistern_key_info *out, size_t capacity);
CISTERN_API size_t cistern_pool_connections(cistern_pool *pool, cistern_connection_info *out,
                                            size_t capacity);
CISTERN_API size_t cistern_pool_statements(cistern_pool *pool, cistern_statement_info *out, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
