/* A lease: a connection that one holder keeps between statements.
 *
 * Under the pool's lock a lease is parked, in a call, recovering on a helper after a timeout, or gone.
 * Another thread takes only a parked one; for the others it leaves a mark that their present user acts on.
 * Each checkout gets a new lease, so a stale handle can never reach the next borrower's connection.
 */
#ifndef CS_ENGINE_LEASE_H
#define CS_ENGINE_LEASE_H

#include "base/process.h"
#include "engine/caller.h"

#define CS_LEASE_PATROL (100 * CS_MILLISECOND)

/* Whether a lease's session holds an advisory lock outside any transaction. */
typedef enum {
    CS_LOCKS_UNKNOWN,
    CS_LOCKS_NONE,
    CS_LOCKS_HELD
} cs_locks;

struct cistern_conn {
    cistern_pool *pool; /* pinned */
    unsigned epoch;
    bool internal, read_only;
    const char *client, *where;
    const cs_overrides *overrides; /* or NULL */
    cs_time max_hold;              /* its view's, or 0 */

    /* the pool's lock */
    cs_connection *connection; /* NULL once it is gone */
    cistern_error *gone;       /* why */
    cistern_call *call;        /* in progress. Only the holder's thread writes it */
    cs_time used_at;
    bool reported;
    cistern_endings endings;
    bool has_more;  /* a stream or COPY has yet to give its end or its failure */
    cs_locks locks; /* as of its last statement */
    struct {
        uint64_t id; /* 0 unless its holder gave it up */
        cs_time held_for, idle_for;
    } given_up;
    bool kept, kept_with_state; /* see cistern_conn_keep */
    bool all_notices;           /* see CISTERN_ALL_NOTICES */
    cistern_error **notices;
    size_t notice_count, notice_room, notices_taken;
    char statement[CISTERN_TEXT_SIZE];
    _Alignas(void *) char text[];
};

/* In a forked child, a lease from before is the parent's. */
static inline bool cs_lease_is_inherited(const cs_lease *lease) {
    return lease->epoch != cs_fork_epoch();
}

static inline bool cs_is_leaked_locked(const cs_connection *connection) {
    return connection->lease && connection->lease->reported && connection->caller_count == 0;
}

cs_lease *cs_lease_new(cistern_pool *pool, const cistern_view *view, cistern_error **error);
/* Once it has no connection in this process. */
void cs_lease_free(cs_lease *lease);
/* The lease has no call in progress any more: parks it, or deals with what the last one left. */
void cs_park_locked(cs_connection *connection, cs_time now);
/* A statement on a lease has let go of `connection`. */
void cs_leave_lease_locked(cs_statement *statement, cs_connection *connection, cs_time now);
/* Parts a lease from its connection, which must then be returned. */
void cs_detach_locked(cs_lease *lease, cs_time now);
/* Sets the error that its later statements get. */
void cs_note_taken_back_locked(cs_lease *lease, cistern_code code, const char *reason);
/* Takes a connection from its lease or its callers, now or as soon as they run. */
void cs_revoke_locked(cs_connection *connection, cs_revocation revocation, cs_time now);
/* Ends `recovering`. */
void cs_recovered_locked(cs_connection *connection, cs_time now);
void cs_keep_notice_locked(cs_lease *lease, const cistern_error *notice);

#endif
