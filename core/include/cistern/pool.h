/* Making, configuring and closing a connection pool. */
#ifndef CISTERN_POOL_H
#define CISTERN_POOL_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Options ---- */

/* A set of changes. Whatever it does not name stays as it is. */
typedef struct cistern_options cistern_options;

CISTERN_API cistern_options *cistern_options_new(void);
CISTERN_API void cistern_options_free(cistern_options *options);
/* Values are text: "10", "0.25", "250ms", "64MB", "auto", and "false" for off. */
CISTERN_API bool cistern_options_set(cistern_options *options, const char *name, const char *value,
                                     cistern_error **error);
/* Makes these options return one to its default, as if it had never been set. */
CISTERN_API bool cistern_options_unset(cistern_options *options, const char *name, cistern_error **error);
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
/* Judges the client rules as a pool would: each in itself, and their reserves against any `max`. */
CISTERN_API bool cistern_options_check_clients(const cistern_options *options, cistern_error **error);

typedef struct cistern_option_info {
    size_t size;
    const char *name;
    const char *kind;     /* "text", "count", "bytes", "duration", "fraction" or "choice" */
    const char *fallback; /* the default, or NULL */
    double least;         /* of a count, a size or a duration */
    bool policy_sets;     /* a decision or an override may set it */
    bool policy_sees;     /* a policy script is shown its configured value */
} cistern_option_info;

/* Describes the options one by one; false past the last. The text is constant. */
CISTERN_API bool cistern_option_at(size_t index, cistern_option_info *info);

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
/* For a server's worker process. `*flag` turns nonzero once the process has been replaced, and only finishes
 * what it had begun: its pools then leave their budgets to its successors. Call it before making a pool. */
CISTERN_API void cistern_set_draining_flag(const volatile uintptr_t *flag);
/* For a lock that is taken under a pool's, as by an attachment, and under which no cistern function is
 * called: each fork holds it, after all of cistern's own. False without memory. */
CISTERN_API bool cistern_hold_over_forks(void (*lock)(void), void (*unlock)(void));
/* Applies all of the options or none. */
CISTERN_API bool cistern_pool_configure(cistern_pool *pool, const cistern_options *options,
                                        cistern_error **error);
/* A copy of the configured settings with their defaults, before any policy or override. */
CISTERN_API cistern_options *cistern_pool_configured(cistern_pool *pool);
/* Copies the value of one of libpq's keywords, such as "dbname", or of "tls_optional". It is empty for a
 * secret, and for what is left to libpq's default. */
CISTERN_API void cistern_pool_connects_with(cistern_pool *pool, const char *keyword, char *out, size_t size);
/* Waits until `min` connections are open. */
CISTERN_API bool cistern_pool_wait_ready(cistern_pool *pool, double timeout, cistern_error **error);
/* Refuses new callers and lets accepted ones finish for `timeout`, then stops them and reports that. */
CISTERN_API bool cistern_pool_close(cistern_pool *pool, double timeout, cistern_error **error);

#ifdef __cplusplus
}
#endif

#endif
