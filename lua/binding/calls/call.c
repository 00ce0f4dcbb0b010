/* A call's life as a userdata, and what a Lua state keeps for all of its calls. */
#include <stdlib.h>

#include "binding/calls/calls.h"

#define CALL "cistern.call"
#define STATE "cistern.state"
#define SPARES "cistern.spare_calls"
#define SPARE_CALLS lua_upvalueindex(2)

enum {
    MOST_SPARE_CALLS = 1024,
    HEAP_TOP_SIZE = 120 * 1024 /* more than most gaps in the heap, and too little to be mapped apart */
};

csl_state *csl_find_state(lua_State *L) {
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    csl_state *state = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return state;
}

/* A module that is loaded again shares both with its earlier copy, since the state counts the list. */
void csl_add_call_functions(lua_State *L, const luaL_Reg *functions) {
    if (!csl_find_state(L)) {
        lua_newtable(L);
        lua_setfield(L, LUA_REGISTRYINDEX, SPARES);
        csl_state *state = lua_newuserdata(L, sizeof *state);
        *state = (csl_state){0};
        cs_list_init(&state->leases);
        cs_list_init(&state->ready);
        lua_setfield(L, LUA_REGISTRYINDEX, STATE);
    }
    lua_getfield(L, LUA_REGISTRYINDEX, STATE);
    lua_getfield(L, LUA_REGISTRYINDEX, SPARES);
    luaL_setfuncs(L, functions, 2);
}

csl_call *csl_check_call_at(lua_State *L, int index) {
    return luaL_checkudata(L, index, CALL);
}

csl_call *csl_check_call(lua_State *L) {
    return csl_check_call_at(L, 1);
}

static void free_call(cistern_call **field) {
    cistern_call *inner = *field;
    *field = NULL;
    cistern_call_free(inner);
}

void csl_end_reading(csl_call *call) {
    if (!call->sliced && !call->json)
        return;
    free(call->rows);
    csl_free_json_rows(call->json);
    if (call->sliced)
        call->state->sliced_calls--;
    call->rows = NULL;
    call->json = NULL;
    call->sliced = false;
}

/* libpq frees a result's many small blocks from the top of the heap down, and malloc would give them back
 * with a system call for every few. A block above them makes that one call, and ten times as quick. */
static void free_large_result(csl_call *call) {
    void *volatile top = malloc(HEAP_TOP_SIZE);
    cistern_result_free(call->result);
    call->result = NULL;
    free(top);
}

void csl_end_call(csl_call *call) {
    if (call->sliced)
        free_large_result(call);
    csl_end_reading(call);
    free_call(&call->call);
    free_call(&call->alarm);
    cistern_result_free(call->result);
    call->result = NULL;
    cistern_error_free(call->deadlock);
    call->deadlock = NULL;
    while (cs_list_pop_front(&call->stuck))
        continue;
    if (call->lease)
        call->lease->call = NULL;
    call->lease = NULL;
    csl_untie(&call->resource);
    cs_list_remove(&call->ready);
    if (call->waker) {
        csl_end_wait(&call->waker->guard);
        call->waker->next_spare = call->state->spare_wakers;
        call->state->spare_wakers = call->waker;
        call->waker = NULL;
    }
}

static void end_resource(csl_resource *resource) {
    csl_end_call(CS_CONTAINER(resource, csl_call, resource));
}

static int collect(lua_State *L) {
    csl_end_call(lua_touserdata(L, 1));
    return 0;
}

csl_call *csl_new_call(lua_State *L) {
    csl_call *call = csl_new_object(L, sizeof *call, CALL);
    call->resource.on_request_end = call->resource.on_owner_end = end_resource;
    cs_list_init(&call->resource.link);
    cs_list_init(&call->stuck);
    cs_list_init(&call->ready);
    return call;
}

/* A userdata with a finalizer is the dearest thing that a query would leave to the collector. */
csl_call *csl_push_spare_call(lua_State *L) {
    csl_state *state = csl_state_of(L);
    if (state->spare_calls == 0)
        return csl_new_call(L);
    lua_rawgeti(L, SPARE_CALLS, state->spare_calls);
    lua_pushboolean(L, false);
    lua_rawseti(L, SPARE_CALLS, state->spare_calls--);
    return lua_touserdata(L, -1);
}

void csl_keep_spare_call(lua_State *L) {
    csl_state *state = csl_state_of(L);
    if (state->spare_calls < MOST_SPARE_CALLS) {
        lua_pushvalue(L, 1);
        lua_rawseti(L, SPARE_CALLS, state->spare_calls + 1);
        state->spare_calls++;
    }
}

static bool is_done(const csl_call *call) {
    return !call->call || cistern_call_done(call->call);
}

bool csl_wait_is_over(const csl_call *call) {
    if (call->sliced)
        return !call->alarm || cistern_call_done(call->alarm);
    return is_done(call) || (call->alarm && cistern_call_done(call->alarm));
}

void csl_notify_when_over(csl_call *call, void (*notify)(void *context), void *context) {
    cistern_call_notify(call->call, notify, context);
    if (call->alarm)
        cistern_call_notify(call->alarm, notify, context);
}

static int done(lua_State *L) {
    lua_pushboolean(L, is_done(csl_check_call(L)));
    return 1;
}

/* (call, seconds or nil for none). Has waits for the call end by then. False if it set none. */
static int set_alarm(lua_State *L) {
    csl_call *call = csl_check_call(L);
    free_call(&call->alarm);
    if (!is_done(call) && !lua_isnoneornil(L, 2))
        call->alarm = cistern_call_signal(NULL, lua_tonumber(L, 2), NULL);
    lua_pushboolean(L, call->alarm != NULL);
    return 1;
}

/* Of a call between two slices. Has the next wait for it last until the event loop has polled: only a turn of
 * the core's loop finds that a time has passed, and that turn comes when its descriptor is readable. */
static int pause_call(lua_State *L) {
    csl_call *call = csl_check_call(L);
    free_call(&call->alarm);
    if (call->sliced)
        call->alarm = cistern_call_signal(NULL, cs_to_seconds(1), NULL);
    return 0;
}

void csl_open_call(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"done", done}, {"set_alarm", set_alarm}, {"pause_call", pause_call}, {NULL, NULL}};
    csl_define_type(L, CALL, NULL, collect);
    csl_add_call_functions(L, functions);
}
