/* What nginx's Lua modules know of a request's coroutines: which runs under which, and which have ended.
 *
 * A thread is a handler's own coroutine or a light thread. Any other coroutine runs under the one that
 * resumed it last. A pointer to one is good until its main request ends.
 */
#ifndef CSL_NGINX_COROUTINES_H
#define CSL_NGINX_COROUTINES_H

#include "binding/nginx/subsystem.h"

typedef struct csl_coroutine csl_coroutine;

/* Finds the fields in `fresh`, which nginx has just made for `L`. False if they are not where they should be.
 */
bool csl_learn_coroutines(lua_State *L, lua_State *fresh);
/* NULL unless nginx made it, and they are known. */
csl_coroutine *csl_coroutine_of(lua_State *L);
/* Whether it is known that nginx did not make it. */
bool csl_is_foreign_coroutine(lua_State *L);
/* Pushes the coroutines that `L`, which is running, runs under, as far as its thread. Returns how many. */
int csl_push_resumers(lua_State *L);
/* Whether that thread is known to be a handler's own. */
bool csl_is_in_handler(lua_State *L);

/* A coroutine, told from a later handler's that has the same memory. */
typedef struct {
    csl_coroutine *coroutine, *handler; /* NULL for none */
    unsigned stamp;
} csl_owner;

csl_owner csl_owner_of(lua_State *L);
/* Whether it can never run again. */
bool csl_owner_has_ended(const csl_owner *owner);

/* What the thread of `other` is to that of `waiter`. */
typedef enum {
    CSL_APART,
    CSL_SAME_THREAD,
    CSL_AWAITS_IT,    /* in ngx.thread.wait or a capture, which something else may end */
    CSL_ENDED_THREAD, /* and the waiter's is its nearest ancestor that lives */
    CSL_ENDED_HANDLER /* by a redirect, or as a subrequest */
} csl_relation;

csl_relation csl_relation_of(const csl_coroutine *other, const csl_coroutine *waiter, bool in_its_subrequest);
bool csl_thread_has_ended(const csl_coroutine *coroutine);

/* nginx ends a thread's wait when it drops the thread, but not always the wait of a coroutine under
 * it, which then points into a freed request. A guard does that, and calls `dropped`. */
typedef struct csl_guard {
    void (*dropped)(struct csl_guard *guard);
    void *semaphore;
    csl_subsystem subsystem; /* the semaphore's */
    csl_coroutine *waiter, *thread;
    void *data, (*cleanup)(void *); /* the thread's own */
} csl_guard;

/* Before `L` waits on the guard's semaphore. */
void csl_guard_wait(csl_guard *guard, lua_State *L);
/* After that wait, or to end it. */
void csl_end_wait(csl_guard *guard);

#endif
