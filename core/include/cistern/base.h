/* What the connection pool and the worker pool share: the clock, errors, threads and histograms. */
#ifndef CISTERN_BASE_H
#define CISTERN_BASE_H

#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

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
    CISTERN_NO_RESOURCES,   /* the process is out of memory, descriptors or threads */
    CISTERN_UNEXPECTED_ROWS /* a step of an atomic affected other than its `expect` */
} cistern_code;

/* Never returns NULL. */
CISTERN_API cistern_error *cistern_error_new(cistern_code code, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
CISTERN_API cistern_error *cistern_error_newv(cistern_code code, const char *format, va_list arguments)
    __attribute__((format(printf, 2, 0), returns_nonnull));
CISTERN_API void cistern_error_free(cistern_error *error);
CISTERN_API cistern_code cistern_error_code(const cistern_error *error);
/* The SQLSTATE, or the code in lower case, such as "query_timeout". */
CISTERN_API const char *cistern_error_name(const cistern_error *error);
CISTERN_API const char *cistern_error_message(const cistern_error *error);
/* A detail, or NULL: "outcome" ("not_sent", "rolled_back" or "unknown"), "retry_after", "row", an atomic's
 * "step", "expected" and "actual", and the server's "sqlstate", "severity", "detail", "hint", "position",
 * "context", "schema", "table", "column", "datatype", "constraint" and "routine". */
CISTERN_API const char *cistern_error_detail(const cistern_error *error, const char *key);

/* ---- Threads ---- */

/* Starts a thread as cistern starts its own: it takes no signal that the host's loop is waiting for, and its
 * end does not cross a fork or the exit. `name` is a string constant of at most 15 bytes. A `stack_size` of 0
 * is the default. */
CISTERN_API bool cistern_start_thread(pthread_t *thread, const char *name, size_t stack_size,
                                      void *(*run)(void *), void *argument, cistern_error **error);

/* ---- Histograms ---- */

#define CISTERN_BUCKETS 112

typedef struct cistern_histogram {
    uint64_t count;
    double sum;
    uint64_t buckets[CISTERN_BUCKETS]; /* not cumulative; four to each doubling, from a microsecond */
} cistern_histogram;

/* The upper bound of a bucket. The last is INFINITY. */
CISTERN_API double cistern_histogram_bound(int bucket);
CISTERN_API double cistern_histogram_quantile(const cistern_histogram *histogram, double quantile);
/* The same, of what was added between two readings. */
CISTERN_API double cistern_histogram_quantile_between(const cistern_histogram *before,
                                                      const cistern_histogram *after, double quantile);

#ifdef __cplusplus
}
#endif

#endif
