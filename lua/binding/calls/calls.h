/* Calls and leases as Lua holds them. A coroutine can vanish in the middle of a wait, so each is a userdata
 * that gives back what it holds when it is collected, or sooner when its nginx request or coroutine ends.
 *
 * The files of this folder call only those that are listed above them here.
 */
#ifndef CSL_CALLS_CALLS_H
#define CSL_CALLS_CALLS_H

#include "binding/nginx/requests.h"
#include "binding/values/json_rows.h"
#include "binding/values/rows.h"

typedef struct csl_call csl_call;

/* One of nginx's semaphores. It is kept for good, so that a late post can never reach a freed one. */
typedef struct csl_waker {
    csl_guard guard; /* with its pointer */
    int reference;   /* to its Lua object, in the registry */
    csl_call *call;
    struct csl_waker *next_spare;
} csl_waker;

/* One for each Lua state. */
typedef struct {
    cs_link leases;
    cs_link ready; /* calls whose waits are over, until cqueues or luv has been told */
    lua_Integer tickets;
    int spare_calls;
    int sliced_calls; /* whose results are being read in slices */
    csl_waker *spare_wakers;
    double written_at; /* see writes.c */
} csl_state;

typedef struct {
    csl_resource resource;
    cs_link link; /* in the state's list, or once its request has ended in that of unreported leaks */
    cistern_conn *conn;
    cistern_pool *pool;
    const char *ended; /* how, once it may not be used */
    csl_call *call;    /* that runs on it */

    uint64_t rolling_back;    /* its connection's id, from when it is taken back until the rollback is over */
    double rollback_deadline; /* when to stop waiting for that */

    /* A csl_coroutine in nginx, and elsewhere a Lua state that is only compared. NULL if it is not known. */
    const void *taker, *user; /* the second used it last, or is the one that it is bound to */
    bool bound;               /* for a function's run, after which it is committed or released */
    cs_link stuck;
    csl_call *awaited; /* what `user` waits for, while it is in that call's list */
    csl_relation relation;
    bool blocked; /* that wait holds up the whole thread */
} csl_lease;

struct csl_call {
    csl_resource resource;
    cistern_call *call;
    cistern_result *result; /* taken from the call, and not yet turned into tables */

    /* Of the reading of that result. */
    csl_rows *rows;      /* once it has paused */
    csl_json_rows *json; /* or this */
    bool sliced;         /* it has paused, and from then on a wait for it lasts until its alarm */

    /* Of a wait for it. */
    csl_state *state;
    cistern_call *alarm; /* ends the wait early, if it is set */
    csl_waker *waker;    /* in nginx */
    lua_Integer ticket;  /* in cqueues and luv */
    cs_link ready;

    /* Of a statement or an acquire. */
    cistern_pool *pool;
    csl_lease *lease;        /* whose `call` it is */
    cs_link stuck;           /* the leases whose holders wait for it */
    cistern_error *deadlock; /* why it was timed out early */
};

/* ---- call.c ---- */

/* Adds functions to the module's table. They have the upvalues that csl_state_of and spare calls need. */
void csl_add_call_functions(lua_State *L, const luaL_Reg *functions);

static inline csl_state *csl_state_of(lua_State *L) {
    return lua_touserdata(L, lua_upvalueindex(1));
}

/* NULL if the module has not been loaded. */
csl_state *csl_find_state(lua_State *L);
/* Each pushes a call that is yet to be started. */
csl_call *csl_new_call(lua_State *L);
csl_call *csl_push_spare_call(lua_State *L);
/* Of a Lua function's first argument. */
csl_call *csl_check_call(lua_State *L);
csl_call *csl_check_call_at(lua_State *L, int index);
void csl_end_call(csl_call *call);
/* Frees what the reading of its result holds. */
void csl_end_reading(csl_call *call);
/* Keeps that argument, which has been ended, to be used again. */
void csl_keep_spare_call(lua_State *L);
/* Whether it is done, or its alarm has gone off. Between slices, only the second. */
bool csl_wait_is_over(const csl_call *call);
void csl_notify_when_over(csl_call *call, void (*notify)(void *context), void *context);

/* ---- lease.c ---- */

/* Pushes one that has no connection yet. */
csl_lease *csl_new_lease(lua_State *L, cistern_pool *pool);
/* Gives it the connection of an acquire that succeeded. False without memory. */
bool csl_fill_lease(lua_State *L, csl_lease *lease, cistern_call *acquire);
csl_lease *csl_check_lease(lua_State *L);
void csl_note_use(lua_State *L, csl_lease *lease);
/* Outside nginx: whether it was last used by one of the coroutines that are the keys of that table. */
bool csl_is_used_by_any(lua_State *L, const csl_lease *lease, int threads);
/* Rolls back a lease whose holder has ended. Its later calls fail. */
void csl_take_back(csl_lease *lease, const char *reason);
/* While the server has yet to roll back what an ended coroutine of this request held: pushes a call that
 * waits for it. */
bool csl_push_rollback_call(lua_State *L);
/* Of the leases that ended with their requests, and were not released in the log phase. */
void csl_report_leaks(void);
/* Releases, as leaked, every lease that this state still holds. */
void csl_release_leases(lua_State *L);

/* ---- deadlocks.c ---- */

/* Takes over the error of a call, and gives it or a better one. */
cistern_error *csl_explain_timeout(lua_State *L, csl_call *call, cistern_error *error);

/* ---- places.c ---- */

/* The place is the nearest line of Lua that is neither the `library`'s nor Lapis's. Where a program takes all
 * its leases through a function of its own, the lines above that tell its work apart. */
void csl_find_place(lua_State *L, const char *library, cistern_view *view, char where[CISTERN_TEXT_SIZE]);
/* Mixes the function on top into the view's variant, and pops it. */
void csl_mix_in_function(lua_State *L, cistern_view *view);

/* ---- writes.c ---- */

/* Of a call that is done. */
void csl_note_write(lua_State *L, const csl_call *call);
/* Has the caller see all that the process has written, since a task may have done that for it. */
void csl_adopt_writes(lua_State *L);
/* For the caller's cistern_view. */
double csl_written_at(lua_State *L);

/* ---- signals.c ---- */

/* A signal is a userdata with the methods raise and lower. `loops.wait_signal` waits for one. */
cistern_signal *csl_check_signal(lua_State *L, int index);

#endif
