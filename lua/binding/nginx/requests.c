/* Everything here runs on nginx's own thread. A clean-up record on the request tells of its end. Nothing
 * tells of a redirect, a subrequest's end or a killed thread, so owners are polled. */
#include "binding/nginx/requests.h"

#include "base/process.h"

#define CHECK_INTERVAL 0.05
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
static cistern_call *next_check;

void csl_follow_requests(void *(*find)(lua_State *L), void *(*add)(void *request, size_t size)) {
    request_of = find;
    cleanup_add = add;
    followed_epoch = cs_fork_epoch();
}

bool csl_follows_requests(void) {
    return followed_epoch == cs_fork_epoch();
}

static request_start *present_request(lua_State *L) {
    return csl_follows_requests() ? request_of(L) : NULL;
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
    csl_scope *scope = data;
    *find_scope(scope->connection) = scope->chain;
    cs_list_remove(&scope->link);
    /* The newest first: a call goes before the lease that it runs on. */
    while (!cs_list_empty(&scope->resources)) {
        csl_resource *resource = CS_CONTAINER(scope->resources.prev, csl_resource, link);
        resource->on_request_end(resource);
    }
}

bool csl_tie_to_request(lua_State *L, csl_resource *resource) {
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
        cs_list_init(&(*at)->resources);
        cs_list_push_back(&scopes, &(*at)->link);
    }
    cs_list_push_back(&(*at)->resources, &resource->link);
    resource->scope = *at;
    resource->request = request;
    return true;
}

/* Without memory for it, the next tie tries again. */
static void plan_check(void) {
    if (!next_check)
        next_check = cistern_call_signal(NULL, CHECK_INTERVAL, NULL);
}

void csl_tie_to_coroutine(lua_State *L, csl_resource *resource) {
    if (!resource->scope || resource->scope != csl_scope_of(L))
        return;
    resource->owner = csl_owner_of(L);
    plan_check();
}

void csl_untie(csl_resource *resource) {
    cs_list_remove(&resource->link);
    resource->scope = NULL;
    resource->owner = (csl_owner){0};
}

/* A main request's field `main` points to itself, and `parent` comes next. */
void csl_learn_requests(lua_State *L) {
    void *const *request = (void *const *)present_request(L);
    for (size_t i = 0; request && i < FARTHEST_MAIN && !parent_at; i++)
        parent_at = request[i] == request ? i + 1 : 0;
}

bool csl_is_in_subrequest_of(lua_State *L, const csl_resource *resource) {
    void *const *request = parent_at ? (void *const *)present_request(L) : NULL;
    while (request && (request = request[parent_at]) != resource->request)
        continue;
    return request != NULL;
}

bool csl_is_anothers(lua_State *L, const csl_resource *resource) {
    return resource->request && resource->request != request_of(L);
}

void csl_check_owners(void) {
    if (!next_check || !cistern_call_done(next_check))
        return;
    cistern_call_free(next_check);
    next_check = NULL;
    CS_EACH(link, &scopes) {
        CS_EACH(entry, &CS_CONTAINER(link, csl_scope, link)->resources) {
            csl_resource *resource = CS_CONTAINER(entry, csl_resource, link);
            if (csl_owner_has_ended(&resource->owner))
                resource->on_owner_end(resource);
            else if (resource->owner.coroutine)
                plan_check();
        }
    }
}
