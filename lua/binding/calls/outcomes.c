/* Taking what a call produced, once it is done: an error, rows or a lease. */
#include <stdlib.h>

#include "base/error.h"
#include "binding/calls/calls.h"

/* Calls that are read in slices at once share this time in each turn of the event loop. */
#define SLICE (3 * CS_MILLISECOND)

enum {
    PLANS = 2 /* on the stack */
};

static cistern_error *request_ended(void) {
    return cistern_error_new(CISTERN_CANCELLED, "the call's request has ended");
}

/* NULL if the call succeeded, or did so earlier and still has its result. */
static cistern_error *take_outcome(lua_State *L, csl_call *call) {
    if (!call->call)
        return call->result ? NULL : request_ended();
    csl_note_write(L, call);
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
    csl_call *call = csl_check_call(L);
    cistern_error *error = take_outcome(L, call);
    csl_end_call(call);
    return csl_push_outcome(L, error);
}

/* Leaves the call open, so that take_rows can give what a script did before it failed. */
static int take_error(lua_State *L) {
    csl_call *call = csl_check_call(L);
    csl_note_write(L, call);
    cistern_error *error = call->call ? cistern_call_take_error(call->call) : NULL;
    return csl_push_outcome(L, csl_explain_timeout(L, call, error));
}

/* Of a statement that is done, before its outcome is taken. */
static int delays(lua_State *L) {
    const csl_call *call = csl_check_call(L);
    cistern_delays found = call->call ? cistern_call_delays(call->call) : (cistern_delays){0};
    lua_pushnumber(L, found.wait);
    lua_pushinteger(L, found.retries);
    return 2;
}

static const cistern_result *peek_result(csl_call *call) {
    if (call->call && !call->result)
        call->result = cistern_call_take_result(call->call);
    return call->result;
}

/* Of a call that is done. Nothing if it has no result. */
static int type_base(lua_State *L) {
    const cistern_result *result = peek_result(csl_check_call(L));
    if (result)
        lua_pushinteger(L, csl_type_base(result));
    return result != NULL;
}

/* Of a call that is done: the rows that it gave, those that it gave or affected, and its tag if it has one.
 */
static int count_rows(lua_State *L) {
    const cistern_result *result = peek_result(csl_check_call(L));
    int64_t given = 0, touched = 0;
    for (const cistern_result *part = result; part; part = cistern_result_next(part)) {
        int64_t rows = cistern_result_rows(part), affected = cistern_result_affected(part);
        given += rows;
        touched += affected > rows ? affected : rows;
    }
    lua_pushinteger(L, (lua_Integer)given);
    lua_pushinteger(L, (lua_Integer)touched);
    lua_pushstring(L, result && !cistern_result_next(result) ? cistern_result_tag(result) : NULL);
    return 3;
}

/* ---- Rows ---- */

static csl_pace next_slice(lua_State *L, const csl_call *call) {
    return csl_slice_of(SLICE / (csl_state_of(L)->sliced_calls + !call->sliced));
}

/* Gives false, nil and a list of all that is on the stack above the call, with their number at 0. */
static int suspend(lua_State *L, csl_call *call) {
    if (!call->sliced) {
        call->state = csl_state_of(L);
        call->state->sliced_calls++;
        call->sliced = true;
    }
    int count = lua_gettop(L) - 1;
    luaL_checkstack(L, 4, "too many columns");
    lua_pushboolean(L, false);
    lua_pushnil(L);
    lua_createtable(L, count, 1);
    lua_pushinteger(L, count);
    lua_rawseti(L, -2, 0);
    for (int i = 1; i <= count; i++) {
        lua_pushvalue(L, 1 + i);
        lua_rawseti(L, -2, i);
    }
    return 3;
}

/* Takes what a slice gave. */
static int end_slice(lua_State *L, csl_call *call, int count, cistern_error *error) {
    if (error) {
        csl_end_call(call);
        return csl_push_failure(L, error);
    }
    if (count == 0)
        return suspend(L, call);
    if (lua_toboolean(L, -count)) {
        csl_end_call(call);
        csl_keep_spare_call(L);
    } else {
        csl_end_reading(call);
    }
    return count;
}

/* (call, plans, arrays, shape). If a column's type has no plan it returns false and the types, and can be
 * called again. After one slice of a large result it returns false, nil and what take_more needs. Once it has
 * given rows, the call may be another's, and must not be touched. */
static int take_rows(lua_State *L) {
    csl_call *call = csl_check_call(L);
    luaL_checktype(L, PLANS, LUA_TTABLE);
    cistern_error *error = take_outcome(L, call);
    if (error)
        return csl_push_failure(L, error);
    csl_rows rows;
    csl_start_rows(L, &rows, call->result, PLANS, lua_toboolean(L, 3), (csl_shape)lua_tointeger(L, 4));
    int count = csl_push_rows(L, &rows, next_slice(L, call), &error);
    if (count == 0 && !error && (call->rows = cs_allocate(sizeof rows, &error)))
        *call->rows = rows;
    return end_slice(L, call, count, error);
}

static int write_json(lua_State *L, csl_call *call) {
    cistern_error *error = NULL;
    int count = csl_push_json_rows(L, call->json, next_slice(L, call), &error);
    return end_slice(L, call, count, error);
}

/* (call, plans, shape). The same, for JSON text. */
static int take_json(lua_State *L) {
    csl_call *call = csl_check_call(L);
    luaL_checktype(L, PLANS, LUA_TTABLE);
    cistern_error *error = take_outcome(L, call);
    if (error)
        return csl_push_failure(L, error);
    csl_shape shape = (csl_shape)lua_tointeger(L, 3);
    lua_settop(L, PLANS);
    call->json = csl_new_json_rows(call->result, PLANS, shape);
    return call->json ? write_json(L, call) : end_slice(L, call, 0, cs_error_memory());
}

/* (call, what the last slice gave). The next slice of either. */
static int take_more(lua_State *L) {
    csl_call *call = csl_check_call(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    if (!call->sliced)
        return csl_push_failure(L, cs_error_set(request_ended(), "outcome", "unknown"));
    lua_settop(L, 2);
    lua_rawgeti(L, 2, 0);
    int kept = (int)lua_tointeger(L, -1);
    lua_pop(L, 1);
    luaL_checkstack(L, kept + CSL_DECODER_SLOTS, "too many columns");
    for (int i = 1; i <= kept; i++)
        lua_rawgeti(L, 2, i);
    lua_remove(L, 2);
    if (call->json)
        return write_json(L, call);
    cistern_error *error = NULL;
    int count = csl_push_rows(L, call->rows, next_slice(L, call), &error);
    return end_slice(L, call, count, error);
}

static int take_lease(lua_State *L) {
    csl_call *call = csl_check_call(L);
    csl_lease *lease = csl_new_lease(L, call->pool);
    cistern_error *error = take_outcome(L, call);
    if (!error && !csl_fill_lease(L, lease, call->call))
        error = cs_error_memory();
    csl_end_call(call);
    return error ? csl_push_failure(L, error) : 1;
}

void csl_open_outcomes(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"finish", finish},       {"take_error", take_error},
        {"type_base", type_base}, {"count_rows", count_rows},
        {"take_rows", take_rows}, {"take_json", take_json},
        {"take_more", take_more}, {"take_lease", take_lease},
        {"delays", delays},       {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
}
