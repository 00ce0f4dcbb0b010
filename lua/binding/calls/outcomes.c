/* Taking what a call produced, once it is done: an error, rows or a lease. */
#include "base/error.h"
#include "binding/calls/calls.h"
#include "binding/values/rows.h"

/* NULL if the call succeeded, or did so earlier and still has its result. */
static cistern_error *take_outcome(lua_State *L, csl_call *call) {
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
    csl_call *call = csl_check_call(L);
    cistern_error *error = take_outcome(L, call);
    csl_end_call(call);
    return csl_push_outcome(L, error);
}

/* Leaves the call open, so that take_rows can give what a script did before it failed. */
static int take_error(lua_State *L) {
    csl_call *call = csl_check_call(L);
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

/* Of a call that is done. Nothing if it has no result. */
static int type_base(lua_State *L) {
    csl_call *call = csl_check_call(L);
    if (call->call && !call->result)
        call->result = cistern_call_take_result(call->call);
    if (call->result)
        lua_pushinteger(L, csl_type_base(call->result));
    return call->result != NULL;
}

/* (call, plans, arrays, shape). If a column's type has no plan it returns false and the types, and can be
 * called again. Once it has given rows, the call may be another's, and must not be touched. */
static int take_rows(lua_State *L) {
    csl_call *call = csl_check_call(L);
    bool arrays = lua_toboolean(L, 3);
    csl_shape shape = (csl_shape)lua_tointeger(L, 4);
    luaL_checktype(L, 2, LUA_TTABLE);
    cistern_error *error = take_outcome(L, call);
    if (error)
        return csl_push_failure(L, error);
    int count = csl_push_result(L, call->result, 2, arrays, shape, &error);
    if (error) {
        csl_end_call(call);
        return csl_push_failure(L, error);
    }
    if (lua_toboolean(L, -count)) {
        csl_end_call(call);
        csl_keep_spare_call(L);
    }
    return count;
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
        {"finish", finish},
        {"take_error", take_error},
        {"type_base", type_base},
        {"take_rows", take_rows},
        {"take_lease", take_lease},
        {"delays", delays},
        {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
}
