/* The calls that need a connection: a caller holds one, and a statement is a caller that runs SQL on it. */
#ifndef CS_ENGINE_CALLER_H
#define CS_ENGINE_CALLER_H

#include "engine/call.h"
#include "engine/connection.h"
#include "pg/shape.h"

/* The `tables` of a statement that names none, since 0 is for work that is not known. */
#define CS_NO_TABLES UINT64_C(1)

typedef enum {
    CS_CALLER_NEW,
    CS_CALLER_QUEUED,
    CS_CALLER_REFUSED, /* its waiter has the error */
    CS_CALLER_SERVED
} cs_caller_state;

typedef struct {
    cistern_call call;
    /* From its view. */
    cs_time deadline;
    bool past_max;
    cs_time written_at; /* 0 for what the process has written */
    unsigned reroutes;
    uint32_t origin;              /* of the primary's results, while it is at a replica */
    char work[CISTERN_NAME_SIZE]; /* its waiter's */

    /* the pool's lock */
    cs_caller_state state;
    cs_waiter waiter;
    cs_connection *connection; /* while it holds one */
    bool joined;               /* it shares a connection that was lent to another */
} cs_caller;

typedef struct {
    cs_caller caller;
    cs_pg_job job;
    cs_lease *lease; /* that it runs on, until it is done; or NULL */
    cs_session_limits limits;
    cs_time query_timeout, sent_at;
    cs_time asked_at, waited; /* for its first connection */
    unsigned retries;  /* that an atomic has begun. Before each it pauses, not sent, with its connection */
    uint64_t shape;    /* the hash of its cs_shape */
    cs_time read_cost; /* of that shape, if it is known for a plain read; or CS_NEVER */
    bool is_quick, is_bulky, has_whole_shape;
    bool only_plain;     /* see CISTERN_ONLY_PLAIN */
    bool is_lifted;      /* see pg/lift.h */
    bool groups, queues; /* how it may share a connection: see sharing.h */
    bool has_followers;  /* others were waiting when it got its own */
    bool boarded, sent, has_written;
    int group_size;      /* 1 if it is alone */
    bool left_running;   /* it ended while the server may still be at it */
    bool looks_up_types; /* see CISTERN_LOOKS_UP_TYPES */
    bool patient;        /* see CISTERN_PATIENT */
    bool all_notices;    /* see CISTERN_ALL_NOTICES */
    bool lingers;        /* it counts among the pool's `lookups` */
} cs_statement;

/* These two give NULL for a call of another type. */
static inline cs_caller *cs_caller_of(const cistern_call *call) {
    return call->type->base >= CS_EXTENDS_CALLER ? (cs_caller *)call : NULL;
}

static inline cs_statement *cs_statement_of(const cistern_call *call) {
    return call->type->base == CS_EXTENDS_STATEMENT ? (cs_statement *)call : NULL;
}

/* The bytes that a caller needs for its copy of the view's client and key. */
size_t cs_caller_measure(const cistern_view *view);
void cs_caller_init(cs_caller *caller, const cistern_view *view, char *memory);
/* It lasts until this thread asks again. `hash` stands for the whole of `sql`. */
const cs_shape *cs_shape_of(const char *sql, uint64_t hash);
/* These two name its work, before it asks for a connection. */
void cs_caller_name_statement(cs_caller *caller, const cs_shape *shape);
void cs_caller_name_lease(cs_caller *caller, const cistern_view *view);
/* Its waiter has left the queue, with a slot or an error. */
void cs_take_answer_locked(cs_caller *caller);
void cs_hold_locked(cs_caller *caller, cs_connection *connection);
void cs_unhold_locked(cs_caller *caller);

#endif
