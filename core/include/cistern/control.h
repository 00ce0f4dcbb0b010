/* Steering a connection pool: decisions, overrides, pauses, kills and attachments. */
#ifndef CISTERN_CONTROL_H
#define CISTERN_CONTROL_H

#include "pool.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A policy's decision: outranks the configuration, and is clamped to `limit`. NULL withdraws them all. */
CISTERN_API bool cistern_pool_decide(cistern_pool *pool, const cistern_options *decision, const char *reason,
                                     cistern_error **error);
/* An operator's decision: outranks the policy for `duration`. NULL ends it. */
CISTERN_API bool cistern_pool_override(cistern_pool *pool, const cistern_options *sizes, double duration,
                                       const char *reason, cistern_error **error);
/* A copy of what the override sets, or NULL if there is none. */
CISTERN_API cistern_options *cistern_pool_overriding(cistern_pool *pool);
/* While paused, callers queue. Leases that are out go on. */
CISTERN_API void cistern_pool_pause(cistern_pool *pool, bool paused);

/* These five only tell the pool's recording, if it has one. Decisions, overrides, pauses and kills get there
 * by themselves. `action` is a word, such as "deploy"; `reason` may be NULL. */
CISTERN_API void cistern_pool_record_action(cistern_pool *pool, const char *action, const char *reason);
/* For what runs a policy: its file and the hash of that, or NULL for none. */
CISTERN_API void cistern_pool_record_policy(cistern_pool *pool, const char *file, const char *hash);
/* A decision that is only tried out, and not given to cistern_pool_decide. */
CISTERN_API void cistern_pool_record_dry_run(cistern_pool *pool, const cistern_options *decision,
                                             const char *reason);
/* Comes before each decision or policy_error: the window that is open, if a policy has been named, and what
 * to record if `text` is given as the reason or the message. Each may be NULL. */
CISTERN_API void cistern_pool_record_run(cistern_pool *pool, const char *window, const char *text,
                                         const char *stand_in);
/* Comes after them, and records a window that opened or closed with no new decision. */
CISTERN_API void cistern_pool_record_run_end(cistern_pool *pool);

/* The policy parameters that were set for every member of the pool's budget, as a JSON object, or NULL if
 * there are none. The caller frees it with free. False if there is no memory for that. */
CISTERN_API bool cistern_pool_fleet_params(cistern_pool *pool, char **params);

/* A connection must match every field that is set. */
typedef struct cistern_kill {
    size_t size;
    uint64_t id;
    const char *client; /* whole, or cut as it was listed */
    double idle_for;
    const char *holder; /* as it was listed: no match once that has ended, or another statement has joined */
} cistern_kill;

/* Stops the matching connections, on the server too, and returns how many. */
CISTERN_API size_t cistern_pool_kill(cistern_pool *pool, const cistern_kill *which);

/* These are for a driver whose users each believe that they have a connection of their own. */
/* Whether a connection is open, and the database is not known to be down. */
CISTERN_API bool cistern_pool_is_connected(cistern_pool *pool);
/* Until a connect works, the next is made at once, and its failure is that of all who wait. */
CISTERN_API void cistern_pool_try_once(cistern_pool *pool);
/* Of the connections that nobody holds, all but `keep` (or `min`) close, unless lent within 20 ms. */
CISTERN_API void cistern_pool_dismiss(cistern_pool *pool, size_t keep);
/* Those of them that are at least `age` seconds old are lent no more. Returns whether there were any. */
CISTERN_API bool cistern_pool_close_dismissed(cistern_pool *pool, double age);
/* If connects are failing, the pool stops trying in `seconds`, as soon as no caller or `min` needs one. */
CISTERN_API void cistern_pool_give_up(cistern_pool *pool, double seconds);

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
    /* Or NULL: cistern_pool_fleet_params has changed. It must not wait for long. */
    void (*params_changed)(void *context);
    /* Or NULL: whether it can use all of these. Until it can, the pool does not count as having applied them,
     * and it is asked again. It must not wait for long. */
    bool (*accepts_params)(void *context, const char *params);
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

#ifdef __cplusplus
}
#endif

#endif
