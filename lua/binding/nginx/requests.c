/* What each nginx request holds. Everything here runs on nginx's own thread.
 *
 * A clean-up record on the request tells of its end. Nothing tells of a redirect, a subrequest's end or a
 * killed thread, so what is tied to a coroutine is patrolled.
 */
#include <stdint.h>

#include "base/process.h"
#include "binding/calls/call.h"

#define PATROL_INTERVAL 0.05
enum {
    SCOPE_BUCKETS = 4096,
    FARTHEST_MAIN = 256
};

/* The start of ngx_http_request_t. A subrequest has its parent's connection; a timer and each stream of
 * HTTP/2 have one of their own. */
typedef struct {
    uint32_t signature;
    void *connection;
} request_start;

/* ngx_http_cleanup_t */
typedef struct {
    void (*handler)(void *data);
    void *data, *next;
} cleanup_record;

static void *(*request_of)(lua_State *L);
static void *(*cleanup_add)(void *request, size_t size);
static _Thread_local unsigned followed_epoch;
static size_t parent_at; /* in a request, counted in pointers; 0 until it is known */

/* A scope lives in its request's own memory. */
static csl_scope *buckets[SCOPE_BUCKETS];
static cs_link scopes = {&scopes, &scopes};
static cistern_call *patrol;

void csl_follow_requests(void *(*find)(lua_State *L), void *(*add)(void *request, size_t size)) {
    request_of = find;
    cleanup_add = add;
    followed_epoch = cs_fork_epoch();
}

static request_start *present_request(lua_State *L) {
    return followed_epoch == cs_fork_epoch() ? request_of(L) : NULL;
}

static csl_scope **find_scope(const void *connection) {
    csl_scope **at = &buckets[((uintptr_t)connection * 0x9E3779B97F4A7C15U >> 40) % SCOPE_BUCKETS];
    while (*at && (*at)->connection != connection)
        at = &(*at)->chain;
    return at;
}

csl_scope *csl_scope_of(lua_State *L) {
    const request_start *request = present_request(L);
    return request ? *find_scope(request->connection) : NULL;
}

static void end_scope(void *data) {
    csl_scope *ending = data;
    *find_scope(ending->connection) = ending->chain;
    cs_list_remove(&ending->link);
    /* The newest first: a call goes before the lease that it runs on. */
    while (!cs_list_empty(&ending->held)) {
        csl_held *held = CS_CONTAINER(ending->held.prev, csl_held, link);
        held->let_go(held, "its request ended");
    }
}

bool csl_tie_to_request(lua_State *L, csl_held *held) {
    request_start *request = present_request(L);
    if (!request)
        return true;
    csl_scope **at = find_scope(request->connection);
    if (!*at) {
        cleanup_record *record = cleanup_add(request, sizeof(csl_scope));
        if (!record)
            return false;
        record->handler = end_scope;
        *at = record->data;
        **at = (csl_scope){.connection = request->connection};
        cs_list_init(&(*at)->held);
        cs_list_push_back(&scopes, &(*at)->link);
    }
    cs_list_push_back(&(*at)->held, &held->link);
    held->scope = *at;
    held->request = request;
    return true;
}

/* Without memory for it, the next tie tries again. */
static void plan_patrol(void) {
    if (!patrol)
        patrol = cistern_call_signal(NULL, PATROL_INTERVAL, NULL);
}

void csl_tie_to_coroutine(lua_State *L, csl_held *held) {
    if (!held->scope || held->scope != csl_scope_of(L))
        return;
    held->owner = csl_owner_of(L);
    plan_patrol();
}

void csl_untie(csl_held *held) {
    cs_list_remove(&held->link);
    held->scope = NULL;
    held->owner = (csl_owner){0};
}

/* A main request's field `main` points to itself, and `parent` comes next. */
void csl_learn_requests(lua_State *L) {
    void *const *request = (void *const *)present_request(L);
    for (size_t i = 0; request && i < FARTHEST_MAIN && !parent_at; i++)
        parent_at = request[i] == request ? i + 1 : 0;
}

bool csl_is_in_subrequest_of(lua_State *L, const csl_held *held) {
    void *const *request = parent_at ? (void *const *)present_request(L) : NULL;
    while (request && (request = request[parent_at]) != held->request)
        continue;
    return request != NULL;
}

bool csl_is_anothers(lua_State *L, const csl_held *held) {
    return held->request && held->request != request_of(L);
}

void csl_patrol_requests(void) {
    if (!patrol || !cistern_call_done(patrol))
        return;
    cistern_call_free(patrol);
    patrol = NULL;
    CS_EACH(link, &scopes) {
        CS_EACH(entry, &CS_CONTAINER(link, csl_scope, link)->held) {
            csl_held *held = CS_CONTAINER(entry, csl_held, link);
            if (csl_owner_has_ended(&held->owner))
                held->orphaned(held);
            else if (held->owner.coroutine)
                plan_patrol();
        }
    }
}
