/* A connection: one of the logic's slots, with a session.
 *
 * The session belongs to one thread at a time: a helper's during a chore, the callers' while there are any,
 * and otherwise whichever holds the pool's lock.
 */
#ifndef CS_ENGINE_CONNECTION_H
#define CS_ENGINE_CONNECTION_H

#include "engine/state.h"
#include "pg/session.h"

typedef enum {
    CS_CHORE_CONNECT,
    CS_CHORE_CHECK,
    CS_CHORE_CLEAN,   /* after a release */
    CS_CHORE_RECOVER, /* after a timeout on a lease that goes on */
    CS_CHORE_INQUIRE, /* whether a lease that is due to be taken back holds a session lock */
    CS_CHORE_CLOSE
} cs_chore_kind;

/* Why a connection is being taken from its holder. The text is constant. */
typedef struct {
    const char *reason;
    cistern_code code;
    bool close; /* otherwise it is cleaned and lent again */
} cs_revocation;

typedef struct cs_connection {
    cs_slot slot;
    cistern_pool *pool;

    /* the pool's lock */
    cs_backend backend;
    uint64_t user;   /* see cs_login_worked_locked */
    cs_link callers; /* those that hold it: several only if they share it */
    size_t caller_count;
    cs_lease *lease;
    bool recovering; /* its lease's session is with a helper, or with the thread that is releasing it */
    bool inquiring;  /* with a helper, as for `recovering`, and idle all the while */
    struct cs_upload
        *upload; /* while its session is with a helper for that, or NULL. Only its caller writes it */
    cs_revocation revoked;
    struct cs_connection *next_picked; /* during a kill */
    cs_chore chore;
    cs_chore_kind chore_kind;

    /* whoever has the session */
    cs_session *session;
    bool used;          /* a statement has run since it was last clean */
    bool exclusive;     /* it takes no further sharer */
    cs_time heard_at;   /* when the server was last known to be there */
    cs_time stirred_at; /* when its socket was last ready, or 0 if the statement is not patient */
    cs_time last_reply; /* when a job last ended */
    size_t sent;        /* statements in flight */
    cs_source source;   /* in the callers' loop while they have statements on it */
    cs_polled polled;
    cs_link shareable; /* in that loop's list while others may join */
    struct {
        bool is_open; /* all of its callers have boarded as one group, which may grow */
        cs_time opened_at, cost;
    } group;
} cs_connection;

static inline cs_connection *cs_connection_of(cs_slot *slot) {
    return (cs_connection *)slot;
}

/* For a link in one of cs_pool_slots. */
static inline cs_connection *cs_connection_at(cs_link *link) {
    return cs_connection_of(CS_CONTAINER(link, cs_slot, link));
}

/* NULL if it is gone. */
cs_connection *cs_find_connection_locked(cistern_pool *pool, uint64_t id);
void cs_assign_chore_locked(cs_connection *connection, cs_chore_kind kind);
/* Gives back a connection that nothing holds any more. */
void cs_return_locked(cs_connection *connection, cs_time now);
/* False if an idle connection that has been quiet for a while turns out to be dead. */
bool cs_looks_alive(cs_connection *connection, cs_time now);
cs_session_limits cs_session_limits_locked(const cistern_pool *pool);

#endif
