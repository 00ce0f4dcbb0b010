/* What each nginx request holds, so that it is given back when the request ends, or sooner when the coroutine
 * that owns it does. Outside nginx there is no request, and nothing is tied. */
#ifndef CSL_NGINX_REQUESTS_H
#define CSL_NGINX_REQUESTS_H

#include "base/list.h"
#include "binding/nginx/coroutines.h"

#define CSL_REQUEST_ENDED "its request ended"

/* A main request, with its subrequests and redirects; a stream session; a timer; or a TLS phase. */
typedef struct csl_scope {
    void *connection;
    struct csl_scope *chain;
    cs_link link, resources;
    size_t leases;     /* among those */
    double written_at; /* see calls/writes.c */
    bool has_read;
} csl_scope;

/* A call, a lease or a listener. */
typedef struct csl_resource {
    cs_link link; /* in its scope's list */
    csl_scope *scope;
    void *request;
    const void *lua; /* see csl_identity_of */
    csl_owner owner; /* may be none */
    /* The first must untie it, and the second must at least clear `owner`. */
    void (*on_request_end)(struct csl_resource *resource), (*on_owner_end)(struct csl_resource *resource);
} csl_resource;

/* What a subsystem exports for its requests. */
typedef struct {
    void *(*request_of)(lua_State *L); /* the present one, or NULL */
    void *(*cleanup_add)(void *request, size_t size);
} csl_request_symbols;

/* Takes those of each subsystem, which it keeps. */
void csl_follow_requests(const csl_request_symbols symbols[CSL_SUBSYSTEMS]);
/* Whether that has been called on this thread, since the last fork. */
bool csl_follows_requests(void);
/* The present request's, if it holds or has held anything. */
csl_scope *csl_scope_of(lua_State *L);
/* The same, which it makes if need be. NULL outside a request, in init_worker and without memory. */
csl_scope *csl_provide_scope(lua_State *L);
/* To the present one. False without memory. */
bool csl_tie_to_request(lua_State *L, csl_resource *resource);
/* Makes the running coroutine its owner, if it is this request's. */
void csl_tie_to_coroutine(lua_State *L, csl_resource *resource);
void csl_untie(csl_resource *resource);
/* Whether any request holds anything through this Lua state. */
bool csl_requests_hold_anything(lua_State *L);

/* init_worker has no end that tells of itself. From here on, what is tied lasts until csl_end_start_up, or
 * until the other subsystem's init_worker begins. */
void csl_begin_start_up(lua_State *L);
/* Wherever init_worker is known to be over. */
void csl_end_start_up(void);

/* On each turn of the loop: every so often, looks for owners that have ended. */
void csl_check_owners(void);

/* In a main request: finds what csl_is_in_subrequest_of needs. */
void csl_learn_requests(lua_State *L);
bool csl_is_in_subrequest_of(lua_State *L, const csl_resource *resource);
/* Whether a request other than the present one has it. */
bool csl_is_anothers(lua_State *L, const csl_resource *resource);

#endif
