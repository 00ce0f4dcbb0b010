/* Everything here runs on nginx's own thread. A clean-up record on the request tells of its end. Nothing
 * tells of a redirect, a subrequest's end or a killed thread, so owners are polled. */
#include "binding/nginx/requests.h"

#include "base/process.h"

#define CHECK_INTERVAL 0.05
enum {
    SCOPE_BUCKETS = 4096,
    FARTHEST_MAIN = 256
};

/* The starts of ngx_http_request_t and ngx_stream_lua_request_t. A subrequest has its parent's connection; a
 * timer, a TLS phase and each stream of HTTP/2 have one of their own. */
typedef union {
    struct {
        uint32_t signature;
        void *connection;
    } http;
    struct {
        void *connection;
    } stream;
} request_start;

typedef struct {
    csl_subsystem subsystem;
    void *request, *connection; /* NULL for none */
} present;

/* ngx_http_cleanup_t and ngx_stream_lua_cleanup_t */
typedef struct {
    void (*handler)(void *data);
    void *data, *next;
} cleanup_record;

static const csl_request_symbols *nginx;
static _Thread_local unsigned followed_epoch;
static size_t parent_at; /* in an http request, counted in pointers; 0 until it is known */

/* A scope lives in its request's own memory. */
static csl_scope *buckets[SCOPE_BUCKETS];
static cs_link scopes = {&scopes, &scopes};
static cistern_call *next_check;

/* What init_worker holds has no scope, so that it is looked at as a blocking script's is. */
static cs_link start_up = {&start_up, &start_up};
static csl_subsystem starting = CSL_NO_SUBSYSTEM;

void csl_follow_requests(const csl_request_symbols symbols[CSL_SUBSYSTEMS]) {
    nginx = symbols;
    followed_epoch = cs_fork_epoch();
}

bool csl_follows_requests(void) {
    return followed_epoch == cs_fork_epoch();
}

static present present_request(lua_State *L) {
    csl_subsystem subsystem = csl_follows_requests() ? csl_subsystem_of(L) : CSL_NO_SUBSYSTEM;
    request_start *request = subsystem == CSL_NO_SUBSYSTEM ? NULL : nginx[subsystem].request_of(L);
    if (!request)
        return (present){.subsystem = subsystem};
    return (present){subsystem, request,
                     subsystem == CSL_HTTP ? request->http.connection : request->stream.connection};
}

static csl_scope **find_scope(const void *connection) {
    csl_scope **at = &buckets[((uintptr_t)connection * 0x9E3779B97F4A7C15U >> 40) % SCOPE_BUCKETS];
    while (*at && (*at)->connection != connection)
        at = &(*at)->chain;
    return at;
}

csl_scope *csl_scope_of(lua_State *L) {
    present now = present_request(L);
    return now.request ? *find_scope(now.connection) : NULL;
}

/* The newest first: a call goes before the lease that it runs on. */
static void end_resources(cs_link *resources) {
    while (!cs_list_empty(resources)) {
        csl_resource *resource = CS_CONTAINER(resources->prev, csl_resource, link);
        resource->on_request_end(resource);
    }
}

static void end_scope(void *data) {
    csl_scope *scope = data;
    *find_scope(scope->connection) = scope->chain;
    cs_list_remove(&scope->link);
    end_resources(&scope->resources);
}

void csl_end_start_up(void) {
    starting = CSL_NO_SUBSYSTEM;
    end_resources(&start_up);
}

void csl_begin_start_up(lua_State *L) {
    if (starting != csl_subsystem_of(L))
        csl_end_start_up();
    starting = csl_subsystem_of(L);
}

static csl_scope *provide_scope(present now) {
    csl_scope **at = find_scope(now.connection);
    cleanup_record *record = *at ? NULL : nginx[now.subsystem].cleanup_add(now.request, sizeof(csl_scope));
    if (record) {
        record->handler = end_scope;
        *at = record->data;
        **at = (csl_scope){.connection = now.connection};
        cs_list_init(&(*at)->resources);
        cs_list_push_back(&scopes, &(*at)->link);
    }
    return *at;
}

csl_scope *csl_provide_scope(lua_State *L) {
    present now = present_request(L);
    return now.request && now.subsystem != starting ? provide_scope(now) : NULL;
}

bool csl_tie_to_request(lua_State *L, csl_resource *resource) {
    present now = present_request(L);
    if (!now.request)
        return true;
    if (now.subsystem == starting) {
        cs_list_push_back(&start_up, &resource->link);
        return true;
    }
    if (!(resource->scope = provide_scope(now)))
        return false;
    cs_list_push_back(&resource->scope->resources, &resource->link);
    resource->request = now.request;
    resource->lua = csl_identity_of(L);
    return true;
}

bool csl_requests_hold_anything(lua_State *L) {
    CS_EACH(link, &scopes) {
        CS_EACH(entry, &CS_CONTAINER(link, csl_scope, link)->resources) {
            if (CS_CONTAINER(entry, csl_resource, link)->lua == csl_identity_of(L))
                return true;
        }
    }
    return false;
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

static void *const *present_http_request(lua_State *L) {
    present now = present_request(L);
    return now.subsystem == CSL_HTTP ? (void *const *)now.request : NULL;
}

/* A main request's field `main` points to itself, and `parent` comes next. */
void csl_learn_requests(lua_State *L) {
    void *const *request = present_http_request(L);
    for (size_t i = 0; request && i < FARTHEST_MAIN && !parent_at; i++)
        parent_at = request[i] == request ? i + 1 : 0;
}

bool csl_is_in_subrequest_of(lua_State *L, const csl_resource *resource) {
    void *const *request = parent_at ? present_http_request(L) : NULL;
    while (request && (request = request[parent_at]) != resource->request)
        continue;
    return request != NULL;
}

bool csl_is_anothers(lua_State *L, const csl_resource *resource) {
    return resource->request && resource->request != present_request(L).request;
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
