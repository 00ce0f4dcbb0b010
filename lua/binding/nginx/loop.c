/* Joining nginx's event loop with no patch and no header, through symbols that nginx and its Lua module
 * export. Everything here runs on nginx's own thread.
 *
 * The loop's descriptor is registered as a channel. A request waits on a semaphore, which the end of its call
 * posts.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/process.h"
#include "binding/calls/call.h"

enum {
    READ_EVENT = EPOLLIN | EPOLLRDHUP /* NGX_READ_EVENT on Linux */
};

/* A semaphore, which Lua keeps alive for good, so that a late post can never reach a freed one. */
struct csl_waker {
    csl_guard guard; /* with the semaphore */
    csl_call *call;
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
    void *(*cleanup_add)(void *request, size_t size);
    int (*post)(void *semaphore, int count);
    void *(*request_of)(lua_State *L);
} nginx;

static _Thread_local unsigned attached_epoch;

/* The flag behind ngx.worker.exiting(). A budget's members have threads of their own, and no Lua. */
__attribute__((constructor)) static void find_draining_flag(void) {
    cistern_set_draining_flag(dlsym(RTLD_DEFAULT, "ngx_exiting"));
}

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
    csl_patrol_requests();
    csl_report_leaks();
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
    csl_follow_requests(nginx.request_of, nginx.cleanup_add);
    return true;
}

static int attach_to_loop(lua_State *L) {
    cistern_error *error = NULL;
    attach(&error);
    return csl_push_outcome(L, error);
}

/* Takes a coroutine that nginx has just made. */
static int learn_coroutines(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTHREAD);
    lua_pushboolean(L, csl_learn_coroutines(L, lua_tothread(L, 1)));
    return 1;
}

static int learn_requests(lua_State *L) {
    csl_learn_requests(L);
    return 0;
}

/* A wait in one that nginx did not make would yield to the wrong place. */
static int is_foreign(lua_State *L) {
    lua_pushboolean(L, csl_knows_coroutines() && !csl_coroutine_of(L));
    return 1;
}

void csl_return_waker(csl_waker *waker) {
    csl_end_wait(&waker->guard);
    waker->next = *waker->spare_list;
    *waker->spare_list = waker;
}

static void wake(void *context) {
    nginx.post(((csl_waker *)context)->guard.semaphore, 1);
}

static void end_dropped_call(csl_guard *guard) {
    csl_end_call(CS_CONTAINER(guard, csl_waker, guard)->call);
}

/* Takes a semaphore's pointer, as cdata, and returns its number and a userdata that must be kept with it. */
static int add_waker(lua_State *L) {
    waker_stock *stock = lua_touserdata(L, lua_upvalueindex(1));
    void *const *semaphore = lua_topointer(L, 1);
    luaL_argcheck(L, semaphore, 1, "expected a semaphore's pointer");
    csl_waker *waker = lua_newuserdata(L, sizeof *waker);
    *waker = (csl_waker){.guard = {.dropped = end_dropped_call, .semaphore = *semaphore},
                         .spare_list = &stock->spare,
                         .number = ++stock->count};
    csl_return_waker(waker);
    lua_pushinteger(L, waker->number);
    lua_insert(L, -2);
    return 2;
}

/* Returns the number of the semaphore to wait on, 0 if one must be added first, or nothing if the wait is
 * over. */
static int park(lua_State *L) {
    waker_stock *stock = lua_touserdata(L, lua_upvalueindex(1));
    csl_call *call = luaL_checkudata(L, 1, CSL_CALL);
    if (call->waker)
        csl_end_wait(&call->waker->guard);
    if (csl_wait_is_over(call))
        return 0;
    if (!call->waker && stock->spare) {
        if (!csl_tie_to_request(L, &call->held))
            return luaL_error(L, "not enough memory");
        if (call->pool)
            csl_tie_to_coroutine(L, &call->held);
        call->waker = stock->spare;
        stock->spare = call->waker->next;
        call->waker->call = call;
    }
    /* Starting the patrol may have ended the call. */
    if (csl_wait_is_over(call))
        return 0;
    if (call->waker) {
        csl_notify_when_over(call, wake, call->waker);
        csl_guard_wait(&call->waker->guard, L);
    }
    lua_pushinteger(L, call->waker ? call->waker->number : 0);
    return 1;
}

void csl_open_nginx(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"nginx_symbols", find_symbols},
        {"nginx_attach", attach_to_loop},
        {"nginx_learn_coroutines", learn_coroutines},
        {"nginx_learn_requests", learn_requests},
        {"nginx_is_foreign", is_foreign},
        {"nginx_add_waker", add_waker},
        {"nginx_park", park},
        {NULL, NULL},
    };
    *(waker_stock *)lua_newuserdata(L, sizeof(waker_stock)) = (waker_stock){0};
    luaL_setfuncs(L, functions, 1);
}
