/* Calls and leases as Lua holds them. A coroutine can vanish in the middle of a wait, so each is a userdata
 * that gives back what it holds when it is collected, or sooner when its nginx request or coroutine ends. */
#ifndef CSL_CALLS_H
#define CSL_CALLS_H

#include "base/list.h"
#include "binding/nginx/coroutines.h"

#define CSL_CALL "cistern.call"
#define CSL_LEASE "cistern.lease"

/* One for each Lua state. The functions of calls.c, leases.c and deadlocks.c have it as their first upvalue.
 */
typedef struct {
    cs_link leases, ready;
    lua_Integer tickets;
    int spare_calls;
} csl_state;

static inline csl_state *csl_state_of(lua_State *L) {
    return lua_touserdata(L, lua_upvalueindex(1));
}

/* ---- requests.c: what an nginx request holds. Outside nginx there is no scope ---- */

/* A main request, with its subrequests and redirects. */
typedef struct csl_scope {
    void *connection;
    struct csl_scope *chain;
    cs_link link, held;
    size_t leases; /* among `held` */
} csl_scope;

typedef struct csl_held {
    cs_link link; /* in its scope's list */
    csl_scope *scope;
    void *request;
    void (*let_go)(struct csl_held *held, const char *reason); /* its scope ends */
    csl_owner owner;                                           /* may be none */
    void (*orphaned)(struct csl_held *held);                   /* its owner has ended */
} csl_held;

/* `find` gives the present request or NULL, and `add` is ngx_http_cleanup_add. */
void csl_follow_requests(void *(*find)(lua_State *L), void *(*add)(void *request, size_t size));
/* The present request's, if it holds or has held anything. */
csl_scope *csl_scope_of(lua_State *L);
/* Has the present request let go of `held` when it ends. False without memory. */
bool csl_tie_to_request(lua_State *L, csl_held *held);
/* Has `held`, if it is this request's, orphaned soon after the running coroutine ends. */
void csl_tie_to_coroutine(lua_State *L, csl_held *held);
void csl_untie(csl_held *held);
/* In a main request: finds what csl_is_in_subrequest_of needs. */
void csl_learn_requests(lua_State *L);
bool csl_is_in_subrequest_of(lua_State *L, const csl_held *held);
/* Whether a request other than the present one has it. */
bool csl_is_anothers(lua_State *L, const csl_held *held);
/* On each turn of the loop. */
void csl_patrol_requests(void);

/* ---- calls.c ---- */

typedef struct csl_waker csl_waker;
typedef struct csl_lease csl_lease;

typedef struct {
    csl_held held;
    cistern_call *call;
    cistern_result *result; /* taken from the call, and not yet turned into tables */
    cistern_call *alarm;    /* ends the wait early, if it is set */
    csl_waker *waker;       /* in nginx, while it waits */
    cs_link ready;          /* elsewhere, from its end until the loop has been told */
    cs_link *ready_list;
    lua_Integer ticket;

    /* Of a statement or an acquire. */
    cistern_pool *pool;
    csl_lease *lease;        /* whose `call` it is */
    cs_link stuck;           /* the leases whose holders wait for it */
    cistern_error *deadlock; /* why it was timed out early */
} csl_call;

/* Pushes a call that is yet to be started. */
csl_call *csl_new_call(lua_State *L);
void csl_end_call(csl_call *call);
/* NULL if the call succeeded, or did so earlier and still has its result. */
cistern_error *csl_take_outcome(lua_State *L, csl_call *call);
/* Whether it is done, or its alarm has gone off. */
bool csl_wait_is_over(const csl_call *call);
void csl_notify_when_over(csl_call *call, void (*notify)(void *context), void *context);

/* ---- leases.c ---- */

struct csl_lease {
    csl_held held;
    cs_link link; /* in the state's list, or once its request has ended in that of unreported leaks */
    cistern_conn *conn;
    cistern_pool *pool;
    const char *ended; /* how, once it may not be used */
    uint64_t undoing;  /* its connection's id, from when it is taken back until the rollback is over */
    double undone_by;  /* when to stop waiting for that */

    csl_call *call; /* that runs on it */

    /* A csl_coroutine in nginx, and elsewhere a Lua state that is only compared. NULL if it is not known. */
    const void *taker, *user; /* the second used it last, or is the one that it is bound to */
    bool bound;               /* for a function's run, after which it is committed or released */
    cs_link stuck;
    csl_call *awaited; /* what `user` waits for, while it is in that call's list */
    csl_kinship kinship;
    bool blocked; /* that wait holds up the whole thread */
};

void csl_note_use(lua_State *L, csl_lease *lease);
/* Rolls back a lease whose holder has ended. Its later calls fail. */
void csl_take_back(csl_lease *lease, const char *reason);
/* Of the leases that ended with their requests, and were not released in the log phase. */
void csl_report_leaks(void);
void csl_release_leases_of(csl_state *state);
/* This and csl_open_deadlocks take the state from above the module's table. */
void csl_open_leases(lua_State *L);

/* ---- deadlocks.c ---- */

/* Takes over the error of a call, and gives it or a better one. */
cistern_error *csl_explain_timeout(lua_State *L, csl_call *call, cistern_error *error);
void csl_open_deadlocks(lua_State *L);

/* ---- nginx.c ---- */

void csl_return_waker(csl_waker *waker);

#endif
