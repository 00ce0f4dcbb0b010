/* Joining nginx's event loop with no patch and no header, through symbols that nginx and its Lua module
 * export. Everything here runs on nginx's own thread.
 *
 * The loop's descriptor is registered as a channel. A request waits on a semaphore, which the end of its call
 * posts. A clean-up record on the request gives back its calls and leases when it ends or aborts.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/process.h"
#include "binding/calls.h"

enum {
    SCOPE_BUCKETS = 4096,
    READ_EVENT = EPOLLIN | EPOLLRDHUP /* NGX_READ_EVENT on Linux */
};

/* ngx_http_cleanup_t */
typedef struct {
    void (*handler)(void *data);
    void *data, *next;
} cleanup_record;

/* What one request holds. It lives in the request's own memory. */
typedef struct scope {
    void *request;
    struct scope *chain;
    cs_link held;
} scope;

/* A semaphore, which Lua keeps alive for good, so that a late post can never reach a freed one. */
struct csl_waker {
    void *semaphore;
    struct csl_waker *next, **spare_list;
    int number;
};

typedef struct {
    csl_waker *spare;
    int count;
} waker_stock;

static struct {
    void **cycle;
    intptr_t (*add_channel_event)(void *cycle, int fd, intptr_t event, void (*handler)(void *event));
    cleanup_record *(*cleanup_add)(void *request, size_t size);
    int (*post)(void *semaphore, int count);
    void *(*request_of)(lua_State *L);
} nginx;

static _Thread_local unsigned attached_epoch;
static scope *scopes[SCOPE_BUCKETS];

static int find_symbols(lua_State *L) {
    const struct {
        const char *name;
        void *to;
    } symbols[] = {
        {"ngx_cycle", &nginx.cycle},
        {"ngx_add_channel_event", &nginx.add_channel_event},
        {"ngx_http_cleanup_add", &nginx.cleanup_add},
        {"ngx_http_lua_ffi_sema_post", &nginx.post},
        {"lua_getexdata", &nginx.request_of},
    };
    for (size_t i = 0; i < CS_COUNT(symbols); i++) {
        if (!(*(void **)symbols[i].to = dlsym(RTLD_DEFAULT, symbols[i].name)))
            return csl_push_failure(
                L, cistern_error_new(CISTERN_INVALID,
                                     "cistern needs the symbol %s, which this nginx, its Lua "
                                     "module and its LuaJIT do not export",
                                     symbols[i].name));
    }
    return csl_push_outcome(L, NULL);
}

static void on_readable(void *event) {
    (void)event;
    cistern_loop_run();
}

static bool attach(cistern_error **error) {
    if (attached_epoch == cs_fork_epoch())
        return true;
    int fd = cistern_loop_fd(error);
    if (fd < 0)
        return false;
    if (nginx.add_channel_event(*nginx.cycle, fd, READ_EVENT, on_readable) != 0)
        return cs_fail(error, CISTERN_NO_RESOURCES,
                       "cannot join nginx's event loop: raise worker_connections");
    attached_epoch = cs_fork_epoch();
    return true;
}

static int attach_to_loop(lua_State *L) {
    cistern_error *error = NULL;
    attach(&error);
    return csl_push_outcome(L, error);
}

static scope **find_scope(const void *request) {
    scope **at = &scopes[((uintptr_t)request * 0x9E3779B97F4A7C15U >> 40) % SCOPE_BUCKETS];
    while (*at && (*at)->request != request)
        at = &(*at)->chain;
    return at;
}

static void end_scope(void *data) {
    scope *ending = data;
    *find_scope(ending->request) = ending->chain;
    /* The newest first: a call goes before the lease that it runs on. */
    while (!cs_list_empty(&ending->held)) {
        csl_held *held = CS_CONTAINER(ending->held.prev, csl_held, link);
        held->let_go(held, "its request ended");
    }
}

bool csl_tie_to_request(lua_State *L, csl_held *held) {
    void *request = attached_epoch == cs_fork_epoch() ? nginx.request_of(L) : NULL;
    if (!request)
        return true;
    scope **at = find_scope(request);
    if (!*at) {
        cleanup_record *record = nginx.cleanup_add(request, sizeof(scope));
        if (!record)
            return false;
        record->handler = end_scope;
        *at = record->data;
        **at = (scope){.request = request};
        cs_list_init(&(*at)->held);
    }
    cs_list_push_back(&(*at)->held, &held->link);
    held->request = request;
    return true;
}

bool csl_is_anothers(lua_State *L, const csl_held *held) {
    return held->request && held->request != nginx.request_of(L);
}

void csl_return_waker(csl_waker *waker) {
    waker->next = *waker->spare_list;
    *waker->spare_list = waker;
}

static void wake(void *context) {
    nginx.post(((csl_waker *)context)->semaphore, 1);
}

/* Takes a semaphore's pointer, as cdata, and returns its number and a userdata that must be kept with it. */
static int add_waker(lua_State *L) {
    waker_stock *stock = lua_touserdata(L, lua_upvalueindex(1));
    void *const *semaphore = lua_topointer(L, 1);
    luaL_argcheck(L, semaphore, 1, "expected a semaphore's pointer");
    csl_waker *waker = lua_newuserdata(L, sizeof *waker);
    *waker = (csl_waker){.semaphore = *semaphore, .spare_list = &stock->spare, .number = ++stock->count};
    csl_return_waker(waker);
    lua_pushinteger(L, waker->number);
    lua_insert(L, -2);
    return 2;
}

/* Returns the number of the semaphore to wait on, 0 if one must be added first, or nothing if the call is
 * done. */
static int park(lua_State *L) {
    waker_stock *stock = lua_touserdata(L, lua_upvalueindex(1));
    csl_call *call = luaL_checkudata(L, 1, CSL_CALL);
    if (!call->call || cistern_call_done(call->call))
        return 0;
    if (!call->waker && stock->spare) {
        if (!csl_tie_to_request(L, &call->held))
            return luaL_error(L, "not enough memory");
        call->waker = stock->spare;
        stock->spare = call->waker->next;
        cistern_call_notify(call->call, wake, call->waker);
    }
    lua_pushinteger(L, call->waker ? call->waker->number : 0);
    return 1;
}

void csl_open_nginx(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"nginx_symbols", find_symbols},
        {"nginx_attach", attach_to_loop},
        {"nginx_add_waker", add_waker},
        {"nginx_park", park},
        {NULL, NULL},
    };
    *(waker_stock *)lua_newuserdata(L, sizeof(waker_stock)) = (waker_stock){0};
    luaL_setfuncs(L, functions, 1);
}
