/* Calls and leases as Lua holds them. A coroutine can vanish in the middle of a wait, so each is a userdata
 * that gives back what it holds when it is collected, or sooner when its nginx request ends. */
#ifndef CSL_CALLS_H
#define CSL_CALLS_H

#include "base/list.h"
#include "binding/binding.h"

#define CSL_CALL "cistern.call"

typedef struct csl_held {
    cs_link link; /* in its request's list */
    void *request;
    void (*let_go)(struct csl_held *held, const char *reason);
} csl_held;

typedef struct csl_waker csl_waker;

typedef struct {
    csl_held held;
    cistern_call *call;
    cistern_result *result; /* taken from the call, and not yet turned into tables */
    csl_waker *waker;       /* in nginx, while it waits */
    cs_link ready;          /* elsewhere, from its end until the loop has been told */
    cs_link *ready_list;
    lua_Integer ticket;
} csl_call;

/* Pushes a call that is yet to be started. */
csl_call *csl_new_call(lua_State *L);

/* In nginx, has the present request let go of `held` when it ends. Elsewhere it does nothing. */
bool csl_tie_to_request(lua_State *L, csl_held *held);
/* Whether a request other than the present one has it. */
bool csl_is_anothers(lua_State *L, const csl_held *held);
void csl_return_waker(csl_waker *waker);

#endif
