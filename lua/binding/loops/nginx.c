/* Joining nginx's event loop with no patch and no header, through symbols that nginx and its Lua modules
 * export. Everything here runs on nginx's own thread.
 *
 * The loop's descriptor is registered as a channel. A request waits on a semaphore, which the end of its call
 * posts.
 */
#include <dlfcn.h>
#include <stdatomic.h>
#include <sys/epoll.h>

#include "base/error.h"
#include "base/process.h"
#include "binding/calls/calls.h"
#include "binding/nginx/upgrades.h"

enum {
    READ_EVENT = EPOLLIN | EPOLLRDHUP /* NGX_READ_EVENT on Linux */
};

/* The starts of ngx_module_t, of a block's ngx_http_conf_ctx_t or ngx_stream_conf_ctx_t, and of ngx_cycle_t.
 * A Lua module's main configuration starts with its Lua state. */
typedef struct {
    uintptr_t place_in_block, place_in_cycle;
} module_start;

typedef struct {
    lua_State ***main_configurations;
} block_start;

typedef struct {
    block_start **blocks;
} cycle_start;

static struct {
    cycle_start **cycle;
    const module_start *block_module[CSL_SUBSYSTEMS], *lua_module[CSL_SUBSYSTEMS];
    intptr_t (*add_channel_event)(void *cycle, int fd, intptr_t event, void (*handler)(void *event));
    csl_request_symbols requests[CSL_SUBSYSTEMS];
    int (*post[CSL_SUBSYSTEMS])(void *semaphore, int count);
} nginx;

/* The flag behind ngx.worker.exiting(). A budget's members have threads of their own, and no Lua. */
__attribute__((constructor)) static void find_draining_flag(void) {
    cistern_set_draining_flag(dlsym(RTLD_DEFAULT, "ngx_exiting"));
}

static bool find_symbols(csl_subsystem subsystem, cistern_error **error) {
    bool http = subsystem == CSL_HTTP;
    const struct {
        const char *name;
        void *to;
    } symbols[] = {
        {"ngx_cycle", &nginx.cycle},
        {http ? "ngx_http_module" : "ngx_stream_module", &nginx.block_module[subsystem]},
        {http ? "ngx_http_lua_module" : "ngx_stream_lua_module", &nginx.lua_module[subsystem]},
        {"ngx_add_channel_event", &nginx.add_channel_event},
        {http ? "ngx_http_cleanup_add" : "ngx_stream_lua_cleanup_add",
         &nginx.requests[subsystem].cleanup_add},
        {http ? "ngx_http_lua_ffi_sema_post" : "ngx_stream_lua_ffi_sema_post", &nginx.post[subsystem]},
        {"lua_getexdata", &nginx.requests[subsystem].request_of},
    };
    for (size_t i = 0; i < CS_COUNT(symbols); i++) {
        if (!(*(void **)symbols[i].to = dlsym(RTLD_DEFAULT, symbols[i].name)))
            return cs_fail(error, CISTERN_INVALID,
                           "cistern needs the symbol %s, which this nginx, its Lua module and its LuaJIT do "
                           "not export",
                           symbols[i].name);
    }
    return true;
}

/* Neither init_worker nor init tells of its end. With the code cache off, a worker runs init for each
 * request. */
static void end_blocking_phases(void) {
    csl_end_start_up();
    if (cs_threads_deferred())
        cistern_defer_threads(false);
}

static void on_readable(void *event) {
    (void)event;
    end_blocking_phases();
    cistern_loop_run();
    csl_check_owners();
    csl_report_leaks();
}

static bool attach(cistern_error **error) {
    if (csl_follows_requests())
        return true;
    int fd = cistern_loop_fd(error);
    if (fd < 0)
        return false;
    if (nginx.add_channel_event(*nginx.cycle, fd, READ_EVENT, on_readable) != 0)
        return cs_fail(error, CISTERN_NO_RESOURCES,
                       "cannot join nginx's event loop: raise worker_connections");
    csl_follow_requests(nginx.requests);
    return true;
}

/* (subsystem, whether this is the master, which has no loop to join) */
static int enter(lua_State *L) {
    static const char *const names[] = {[CSL_HTTP] = "http", [CSL_STREAM] = "stream", NULL};
    csl_subsystem subsystem = (csl_subsystem)luaL_checkoption(L, 1, NULL, names);
    cistern_error *error = NULL;
    cistern_defer_threads(lua_toboolean(L, 2));
    if (find_symbols(subsystem, &error)) {
        csl_set_subsystem(L, subsystem);
        if (!lua_toboolean(L, 2))
            attach(&error);
        else if (csl_follows_requests())
            cistern_loop_wake();
    }
    return csl_push_outcome(L, error);
}

static int check_build(lua_State *L) {
    cistern_error *error = NULL;
    csl_check_build(&error);
    return csl_push_outcome(L, error);
}

/* In a worker, after `enter`. False for the Lua state that a request gets when the code cache is off. */
static int state_lasts(lua_State *L) {
    csl_subsystem subsystem = csl_subsystem_of(L);
    if (subsystem == CSL_NO_SUBSYSTEM)
        return 0;
    const block_start *block = (*nginx.cycle)->blocks[nginx.block_module[subsystem]->place_in_cycle];
    lua_State *workers_own = *block->main_configurations[nginx.lua_module[subsystem]->place_in_block];
    lua_pushboolean(L, csl_identity_of(workers_own) == csl_identity_of(L));
    return 1;
}

/* Before each call in init_worker. */
static int begin_start_up(lua_State *L) {
    csl_begin_start_up(L);
    cistern_loop_wake();
    return 0;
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

/* What stands in the way of a new call: false in a coroutine that nginx did not make, where a wait would
 * yield to the wrong place; a call to wait for first; or nothing. */
static int obstacle(lua_State *L) {
    end_blocking_phases();
    if (!csl_is_foreign_coroutine(L))
        return csl_push_rollback_call(L);
    lua_pushboolean(L, false);
    return 1;
}

/* ---- Waiting ---- */

/* The wait may use up a wake-up that was meant for on_readable, so it leaves another. */
static int block(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    while (!csl_wait_is_over(call))
        cistern_loop_wait();
    cistern_loop_wake();
    return 0;
}

static void wake(void *context) {
    const csl_guard *guard = &((csl_waker *)context)->guard;
    nginx.post[guard->subsystem](guard->semaphore, 1);
}

static void end_dropped_call(csl_guard *guard) {
    csl_end_call(CS_CONTAINER(guard, csl_waker, guard)->call);
}

static void add_spare_waker(lua_State *L, csl_state *state) {
    csl_require(L, "ngx.semaphore");
    lua_getfield(L, -1, "new");
    lua_call(L, 0, 2);
    if (lua_isnil(L, -2))
        lua_error(L);
    lua_pop(L, 1);
    lua_getfield(L, -1, "sem");
    void *semaphore = *(void *const *)lua_topointer(L, -1); /* a pointer, as cdata */
    lua_pop(L, 1);
    csl_waker *waker = lua_newuserdata(L, sizeof *waker);
    lua_setfield(L, -2, "cistern_waker");
    int reference = luaL_ref(L, LUA_REGISTRYINDEX);
    *waker = (csl_waker){
        .guard = {.dropped = end_dropped_call, .semaphore = semaphore, .subsystem = csl_subsystem_of(L)},
        .reference = reference,
        .next_spare = state->spare_wakers};
    state->spare_wakers = waker;
}

static void give_waker(lua_State *L, csl_call *call) {
    csl_state *state = call->state = csl_state_of(L);
    if (!state->spare_wakers)
        add_spare_waker(L, state);
    if (!csl_tie_to_request(L, &call->resource))
        luaL_error(L, "not enough memory");
    if (call->pool)
        csl_tie_to_coroutine(L, &call->resource);
    call->waker = state->spare_wakers;
    state->spare_wakers = call->waker->next_spare;
    call->waker->call = call;
}

/* Gives the semaphore to wait on, or nothing if the wait is over. */
static int semaphore_for(lua_State *L) {
    csl_call *call = csl_check_call(L);
    if (call->waker)
        csl_end_wait(&call->waker->guard);
    else if (!csl_wait_is_over(call))
        give_waker(L, call);
    /* Tying it to its coroutine may have ended the call. */
    if (csl_wait_is_over(call))
        return 0;
    csl_notify_when_over(call, wake, call->waker);
    csl_guard_wait(&call->waker->guard, L);
    lua_rawgeti(L, LUA_REGISTRYINDEX, call->waker->reference);
    return 1;
}

/* True for the first caller in the process. See `drain` in lua/cistern/loops/nginx.lua. */
static int claim_drain(lua_State *L) {
    static atomic_bool claimed;
    lua_pushboolean(L, !atomic_exchange(&claimed, true));
    return 1;
}

static int holds_anything(lua_State *L) {
    lua_pushboolean(L, csl_requests_hold_anything(L));
    return 1;
}

static int in_handler(lua_State *L) {
    lua_pushboolean(L, csl_is_in_handler(L));
    return 1;
}

void csl_open_nginx(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"nginx_check_build", check_build},       {"nginx_enter", enter},
        {"nginx_begin_start_up", begin_start_up}, {"nginx_block", block},
        {"nginx_holds_anything", holds_anything}, {"nginx_learn_coroutines", learn_coroutines},
        {"nginx_learn_requests", learn_requests}, {"nginx_obstacle", obstacle},
        {"nginx_in_handler", in_handler},         {"nginx_resumers", csl_push_resumers},
        {"nginx_semaphore_for", semaphore_for},   {"nginx_state_lasts", state_lasts},
        {"nginx_claim_drain", claim_drain},       {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
}
