/* Starting calls, and collecting what they produced. Waiting is the Lua layer's: C never yields. */
#include "binding/calls/call.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "binding/values/values.h"

#define STATE "cistern.state"
#define SPARES "cistern.spare_calls"

enum {
    PREPARE_FLAG = 0x100,
    CHECKED_FLAG = 0x200, /* the Lua layer has cleared the suspects among the parameters */
    FRAMES_SEARCHED = 12,
    MOST_SPARE_CALLS = 1024
};

/* Every function of this file has two upvalues: the state, and a list of calls to use again. */
#define SPARE_CALLS lua_upvalueindex(2)

void csl_release_leases(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    csl_state *state = lua_touserdata(L, -1);
    lua_pop(L, 1);
    if (state)
        csl_release_leases_of(state);
}

/* ---- Calls ---- */

static void clear_alarm(csl_call *call) {
    cistern_call *alarm = call->alarm;
    call->alarm = NULL;
    cistern_call_free(alarm);
}

void csl_end_call(csl_call *call) {
    cistern_call *inner = call->call;
    call->call = NULL;
    cistern_call_free(inner);
    clear_alarm(call);
    cistern_result_free(call->result);
    call->result = NULL;
    cistern_error_free(call->deadlock);
    call->deadlock = NULL;
    while (cs_list_pop_front(&call->stuck))
        continue;
    if (call->lease)
        call->lease->call = NULL;
    call->lease = NULL;
    csl_untie(&call->held);
    cs_list_remove(&call->ready);
    if (call->waker)
        csl_return_waker(call->waker);
    call->waker = NULL;
}

static void orphan_call(csl_held *held) {
    csl_end_call(CS_CONTAINER(held, csl_call, held));
}

static void let_call_go(csl_held *held, const char *reason) {
    (void)reason;
    orphan_call(held);
}

static int collect_call(lua_State *L) {
    csl_end_call(lua_touserdata(L, 1));
    return 0;
}

csl_call *csl_new_call(lua_State *L) {
    csl_call *call = csl_new_object(L, sizeof *call, CSL_CALL);
    call->held.let_go = let_call_go;
    call->held.orphaned = orphan_call;
    cs_list_init(&call->held.link);
    cs_list_init(&call->stuck);
    cs_list_init(&call->ready);
    return call;
}

/* A userdata with a finalizer is the dearest thing that a query would leave to the collector. */
static csl_call *push_spare_call(lua_State *L) {
    csl_state *state = csl_state_of(L);
    if (state->spare_calls == 0)
        return csl_new_call(L);
    lua_rawgeti(L, SPARE_CALLS, state->spare_calls);
    lua_pushboolean(L, false);
    lua_rawseti(L, SPARE_CALLS, state->spare_calls--);
    return lua_touserdata(L, -1);
}

static void keep_spare_call(lua_State *L, int index) {
    csl_state *state = csl_state_of(L);
    if (state->spare_calls < MOST_SPARE_CALLS) {
        lua_pushvalue(L, index);
        lua_rawseti(L, SPARE_CALLS, state->spare_calls + 1);
        state->spare_calls++;
    }
}

static csl_call *check_call(lua_State *L) {
    return luaL_checkudata(L, 1, CSL_CALL);
}

static bool is_done(const csl_call *call) {
    return !call->call || cistern_call_done(call->call);
}

bool csl_wait_is_over(const csl_call *call) {
    return is_done(call) || (call->alarm && cistern_call_done(call->alarm));
}

void csl_notify_when_over(csl_call *call, void (*notify)(void *context), void *context) {
    cistern_call_notify(call->call, notify, context);
    if (call->alarm)
        cistern_call_notify(call->alarm, notify, context);
}

static int started(lua_State *L, const csl_call *call, cistern_error *error) {
    return call->call ? 1 : csl_push_failure(L, error);
}

/* The view is a table that the Lua layer made, and that keeps its strings alive: { client, acquire_timeout,
 * query_timeout, internal, no_cache, { a setting's name, its value, ... }, max_hold, past_max }. */
static cistern_view read_view(lua_State *L, int index, int deadline_index,
                              cistern_setting settings[CISTERN_MAX_SETTINGS]) {
    cistern_view view = CISTERN_INIT(cistern_view, .deadline = lua_tonumber(L, deadline_index));
    if (!lua_istable(L, index))
        return view;
    lua_rawgeti(L, index, 7);
    lua_rawgeti(L, index, 8);
    view.max_hold = lua_tonumber(L, -2);
    view.past_max = lua_toboolean(L, -1);
    lua_pop(L, 2);
    for (int i = 1; i <= 6; i++)
        lua_rawgeti(L, index, i);
    view.client = lua_type(L, -6) == LUA_TSTRING ? lua_tostring(L, -6) : NULL;
    view.acquire_timeout = lua_tonumber(L, -5);
    view.query_timeout = lua_tonumber(L, -4);
    view.internal = lua_toboolean(L, -3);
    view.no_cache = lua_toboolean(L, -2);
    view.settings = settings;
    view.setting_count = lua_istable(L, -1) ? lua_rawlen(L, -1) / 2 : 0;
    for (int i = 0; i < (int)view.setting_count && i < CISTERN_MAX_SETTINGS; i++) {
        lua_rawgeti(L, -1, 2 * i + 1);
        lua_rawgeti(L, -2, 2 * i + 2);
        settings[i] = (cistern_setting){lua_tostring(L, -2), lua_tostring(L, -1)};
        lua_pop(L, 2);
    }
    lua_pop(L, 6);
    return view;
}

/* Expects (pool or lease, view, deadline) at the bottom of the stack. */
static int dispatch(lua_State *L, const cistern_request *request) {
    cistern_setting settings[CISTERN_MAX_SETTINGS];
    cistern_view view = read_view(L, 2, 3, settings);
    csl_call *call = push_spare_call(L);
    cistern_error *error = NULL;
    cistern_pool *pool = csl_test_pool(L, 1);
    csl_lease *lease = pool ? NULL : luaL_checkudata(L, 1, CSL_LEASE);
    call->pool = lease ? lease->pool : pool;
    if (!lease) {
        call->call = cistern_call_pool(pool, &view, request, &error);
        return started(L, call, error);
    }
    if (lease->ended)
        return luaL_error(L, "attempt to use a released connection: %s", lease->ended);
    csl_note_use(L, lease);
    call->call = cistern_call_conn(lease->conn, &view, request, &error);
    if (call->call && !cistern_call_done(call->call)) {
        if (lease->call)
            lease->call->lease = NULL;
        lease->call = call;
        call->lease = lease;
    }
    return started(L, call, error);
}

/* Gives false and the suspects, if there are any to check first. */
static int check_and_dispatch(lua_State *L, const cistern_request *request, const unsigned char *forms) {
    if ((lua_tointeger(L, 4) & CHECKED_FLAG) || request->verb == CISTERN_DESCRIBE ||
        !csl_push_suspects(L, request, forms))
        return dispatch(L, request);
    lua_pushboolean(L, false);
    lua_insert(L, -2);
    return 2;
}

/* (target, view, deadline, verb, sql, ...), or for a batch (lease, view, deadline, verb, sql, values, rows,
 * count) */
static int send_request(lua_State *L) {
    int verb = (int)lua_tointeger(L, 4);
    cistern_request request = CISTERN_INIT(cistern_request, .verb = (cistern_verb)(verb & (PREPARE_FLAG - 1)),
                                           .prepare = verb & PREPARE_FLAG, .flags = CISTERN_LOOKS_UP_TYPES);
    request.sql = lua_tolstring(L, 5, &request.sql_length);
    csl_few_params few;
    const unsigned char *forms;
    cistern_error *error;
    if (request.verb == CISTERN_BATCH) {
        luaL_checktype(L, 6, LUA_TTABLE);
        request.rows = (size_t)luaL_checkinteger(L, 7);
        request.count = (size_t)luaL_checkinteger(L, 8);
        error = csl_read_param_list(L, 6, &request, &forms);
    } else {
        error = csl_read_params(L, 6, &few, &request, &forms);
    }
    return error ? csl_push_failure(L, error) : check_and_dispatch(L, &request, forms);
}

/* The nearest line of Lua whose source does not start with `library`. */
static const char *find_caller(lua_State *L, const char *library, char *out, size_t size) {
    lua_Debug frame;
    for (int level = 1; level <= FRAMES_SEARCHED && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "Sl", &frame);
        if (frame.currentline > 0 && strncmp(frame.source, library, strlen(library)) != 0) {
            snprintf(out, size, "%s:%d", *frame.source == '@' ? frame.source + 1 : frame.short_src,
                     frame.currentline);
            return out;
        }
    }
    return NULL;
}

/* (pool, view, deadline, library) */
static int acquire(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    cistern_setting settings[CISTERN_MAX_SETTINGS];
    cistern_view view = read_view(L, 2, 3, settings);
    char where[CISTERN_TEXT_SIZE];
    view.where = find_caller(L, luaL_checkstring(L, 4), where, sizeof where);
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->pool = pool;
    call->call = cistern_call_acquire(pool, &view, &error);
    return started(L, call, error);
}

static int watch_pool(lua_State *L, cistern_call *(*start)(cistern_pool *, double, cistern_error **)) {
    cistern_pool *pool = csl_check_pool(L, 1);
    double timeout = luaL_checknumber(L, 2);
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->call = start(pool, timeout, &error);
    return started(L, call, error);
}

static int ready(lua_State *L) {
    return watch_pool(L, cistern_call_ready);
}

static int close_pool(lua_State *L) {
    return watch_pool(L, cistern_call_close);
}

cistern_error *csl_take_outcome(lua_State *L, csl_call *call) {
    if (!call->call)
        return call->result ? NULL : cistern_error_new(CISTERN_CANCELLED, "the call's request has ended");
    cistern_error *error = cistern_call_take_error(call->call);
    if (error) {
        error = csl_explain_timeout(L, call, error);
        csl_end_call(call);
    } else if (!call->result) {
        call->result = cistern_call_take_result(call->call);
    }
    return error;
}

static int finish(lua_State *L) {
    csl_call *call = check_call(L);
    cistern_error *error = csl_take_outcome(L, call);
    csl_end_call(call);
    return csl_push_outcome(L, error);
}

/* Leaves the call open, so that take_rows can give what a script did before it failed. */
static int take_error(lua_State *L) {
    csl_call *call = check_call(L);
    cistern_error *error = call->call ? cistern_call_take_error(call->call) : NULL;
    return csl_push_outcome(L, csl_explain_timeout(L, call, error));
}

/* Of a call that is done. Nothing if it has no result. */
static int type_base(lua_State *L) {
    csl_call *call = check_call(L);
    if (call->call && !call->result)
        call->result = cistern_call_take_result(call->call);
    if (call->result)
        lua_pushinteger(L, csl_type_base(call->result));
    return call->result != NULL;
}

/* (call, plans, arrays, shape). If a column's type has no plan it returns false and the types, and can be
 * called again. Once it has given rows, the call may be another's, and must not be touched. */
static int take_rows(lua_State *L) {
    csl_call *call = check_call(L);
    bool arrays = lua_toboolean(L, 3);
    csl_shape shape = (csl_shape)lua_tointeger(L, 4);
    luaL_checktype(L, 2, LUA_TTABLE);
    cistern_error *error = csl_take_outcome(L, call);
    if (error)
        return csl_push_failure(L, error);
    int count = csl_push_result(L, call->result, 2, arrays, shape, &error);
    if (error) {
        csl_end_call(call);
        return csl_push_failure(L, error);
    }
    if (lua_toboolean(L, -count)) {
        csl_end_call(call);
        keep_spare_call(L, 1);
    }
    return count;
}

/* ---- Waiting ---- */

static int done(lua_State *L) {
    lua_pushboolean(L, is_done(check_call(L)));
    return 1;
}

static int wait_is_over(lua_State *L) {
    lua_pushboolean(L, csl_wait_is_over(check_call(L)));
    return 1;
}

/* (call, seconds or nil for none). Has waits for the call end by then. False if it set none. */
static int set_alarm(lua_State *L) {
    csl_call *call = check_call(L);
    clear_alarm(call);
    if (!is_done(call) && !lua_isnoneornil(L, 2))
        call->alarm = cistern_call_signal(NULL, lua_tonumber(L, 2), NULL);
    lua_pushboolean(L, call->alarm != NULL);
    return 1;
}

static int block(lua_State *L) {
    csl_call *call = check_call(L);
    while (!csl_wait_is_over(call))
        cistern_loop_wait();
    /* The wait may have used up a wake-up that was meant for an event loop on this thread. */
    if (!cs_list_empty(&csl_state_of(L)->ready))
        cistern_loop_wake();
    return 0;
}

static void note_ready(void *context) {
    csl_call *call = context;
    if (cs_list_empty(&call->ready))
        cs_list_push_back(call->ready_list, &call->ready);
    cistern_loop_wake();
}

/* Returns a ticket that next_ready will give once the wait is over, or nothing if it is already. */
static int enlist(lua_State *L) {
    csl_call *call = check_call(L);
    if (csl_wait_is_over(call))
        return 0;
    call->ready_list = &csl_state_of(L)->ready;
    call->ticket = ++csl_state_of(L)->tickets;
    csl_notify_when_over(call, note_ready, call);
    lua_pushinteger(L, call->ticket);
    return 1;
}

static int next_ready(lua_State *L) {
    cs_link *link = cs_list_pop_front(&csl_state_of(L)->ready);
    if (!link)
        return 0;
    lua_pushinteger(L, CS_CONTAINER(link, csl_call, ready)->ticket);
    return 1;
}

static int loop_fd(lua_State *L) {
    cistern_error *error = NULL;
    int fd = cistern_loop_fd(&error);
    if (fd < 0)
        return csl_push_failure(L, error);
    lua_pushinteger(L, fd);
    return 1;
}

static int loop_run(lua_State *L) {
    (void)L;
    cistern_loop_run();
    return 0;
}

static void make_state(lua_State *L) {
    lua_newtable(L);
    lua_setfield(L, LUA_REGISTRYINDEX, SPARES);
    csl_state *fresh = lua_newuserdata(L, sizeof *fresh);
    *fresh = (csl_state){0};
    cs_list_init(&fresh->leases);
    cs_list_init(&fresh->ready);
    lua_setfield(L, LUA_REGISTRYINDEX, STATE);
}

/* A module that is loaded again shares both with its earlier copy, since the state counts the list. */
static void push_upvalues(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    if (lua_isnil(L, -1))
        make_state(L);
    lua_pop(L, 1);
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    lua_getfield(L, LUA_REGISTRYINDEX, SPARES);
}

void csl_open_calls(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"send", send_request},
        {"acquire", acquire},
        {"ready", ready},
        {"close", close_pool},
        {"finish", finish},
        {"take_error", take_error},
        {"take_rows", take_rows},
        {"type_base", type_base},
        {"done", done},
        {"wait_is_over", wait_is_over},
        {"set_alarm", set_alarm},
        {"block", block},
        {"enlist", enlist},
        {"next_ready", next_ready},
        {"loop_fd", loop_fd},
        {"loop_run", loop_run},
        {NULL, NULL},
    };
    csl_define_type(L, CSL_CALL, NULL, collect_call);
    push_upvalues(L);
    luaL_setfuncs(L, functions, 2);
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    csl_open_leases(L);
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    csl_open_deadlocks(L);

    lua_newtable(L);
    csl_set_integer(L, "query", CISTERN_QUERY);
    csl_set_integer(L, "prepared", CISTERN_QUERY | PREPARE_FLAG);
    csl_set_integer(L, "script", CISTERN_SCRIPT);
    csl_set_integer(L, "describe", CISTERN_DESCRIBE);
    csl_set_integer(L, "batch", CISTERN_BATCH);
    csl_set_integer(L, "checked", CHECKED_FLAG);
    csl_set_integer(L, "stream", CISTERN_STREAM);
    csl_set_integer(L, "copy_out", CISTERN_COPY_OUT);
    csl_set_integer(L, "fetch", CISTERN_FETCH);
    csl_set_integer(L, "copy_in", CISTERN_COPY_IN);
    csl_set_integer(L, "put", CISTERN_PUT);
    csl_set_integer(L, "put_end", CISTERN_PUT_END);
    lua_setfield(L, -2, "verbs");
}
