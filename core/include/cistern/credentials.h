/* Credentials that change while a pool runs, such as a cloud's tokens or Vault's users. */
#ifndef CISTERN_CREDENTIALS_H
#define CISTERN_CREDENTIALS_H

#include "query.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CISTERN_MAX_USER 1024      /* bytes */
#define CISTERN_MAX_PASSWORD 65534 /* the longest that PostgreSQL reads */

/* What one fetch gives. */
typedef struct cistern_credentials {
    size_t size;
    /* NULL leaves one to the pool's own settings, but fails the fetch if the login in use has one. */
    const char *user, *password;
    double valid_for; /* 0 if that is not known */
} cistern_credentials;

/* Where a pool gets them: before its first connect, before they expire, and after a refused login. One fetch
 * is under way at a time, but one that outlasts connect_timeout is reported, and no longer waited for. Set
 * `fetch` or `due`. */
typedef struct cistern_credentials_source {
    size_t size;
    /* Runs on a thread of the pool's, and may block. It passes `id` to cistern_pool_end_fetch, or has another
     * thread do that later, before the last cistern_pool_unref. It may use other pools; a call on `pool`
     * fails with CISTERN_INVALID. */
    void (*fetch)(void *context, cistern_pool *pool, uint64_t id);
    /* For a host that fetches in its own event loop: raised when cistern_pool_begin_fetch has work. */
    cistern_signal *due;
    void *context;
    /* Or NULL. The last call, on any thread, by each pool that took this source: once it has been replaced or
     * the pool freed, and no `fetch` is running. */
    void (*release)(void *context);
} cistern_credentials_source;

/* Has these options give a pool the source, or with NULL take its source away. The struct is copied; its
 * signal must last until the pool has been made or configured. */
CISTERN_API bool cistern_options_set_credentials(cistern_options *options,
                                                 const cistern_credentials_source *source,
                                                 cistern_error **error);
/* For a source with `due`: the id of a fetch that the caller must now make, or 0 if none is wanted. */
CISTERN_API uint64_t cistern_pool_begin_fetch(cistern_pool *pool);
/* Ends a fetch with its credentials, which are copied, or with NULL and why it failed. Passwords that the
 * pool knows, and words that look like tokens, are taken out of that text. It does nothing if a later fetch
 * has succeeded. It never waits, except in a process that has deferred its threads. */
CISTERN_API void cistern_pool_end_fetch(cistern_pool *pool, uint64_t id,
                                        const cistern_credentials *credentials, const char *failure);

#ifdef __cplusplus
}
#endif

#endif
