/* Starting a pool's calls. Each function gives the call, and waiting for it is the Lua layer's. */
#include "binding/calls/calls.h"
#include "binding/values/params.h"
#include "binding/values/steps.h"

enum {
    PREPARE_FLAG = 0x100,
    CHECKED_FLAG = 0x200, /* the Lua layer has cleared the suspects among the parameters */
    PATIENT_FLAG = 0x400,
    NOTICES_FLAG = 0x800,
    PLAIN_FLAG = 0x1000
};

static int started(lua_State *L, const csl_call *call, cistern_error *error) {
    return call->call ? 1 : csl_push_failure(L, error);
}

/* (fields). Reads them once for all the calls on a view, and gives the table back with the result as its
 * entry 1. The table keeps the strings alive. */
static int compile_view(lua_State *L) {
    lua_getfield(L, 1, "settings");
    size_t count = lua_istable(L, 2) ? lua_rawlen(L, 2) / 2 : 0;
    cistern_view *view = lua_newuserdata(L, sizeof *view + count * sizeof(cistern_setting));
    cistern_setting *settings = (cistern_setting *)(view + 1);
    for (int i = 0; i < (int)count; i++) {
        lua_rawgeti(L, 2, 2 * i + 1);
        lua_rawgeti(L, 2, 2 * i + 2);
        settings[i] = (cistern_setting){lua_tostring(L, -2), lua_tostring(L, -1)};
        lua_pop(L, 2);
    }
    lua_rawseti(L, 1, 1);
    lua_getfield(L, 1, "client");
    *view = CISTERN_INIT(
        cistern_view, .settings = settings, .setting_count = count,
        .client = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL,
        .acquire_timeout = csl_get_number(L, 1, "acquire_timeout"),
        .query_timeout = csl_get_number(L, 1, "query_timeout"), .max_hold = csl_get_number(L, 1, "max_hold"),
        .no_cache = csl_get_boolean(L, 1, "no_cache"), .internal = csl_get_boolean(L, 1, "internal"),
        .past_max = csl_get_boolean(L, 1, "past_max"), .read_only = csl_get_boolean(L, 1, "read_only"));
    view->written_at = csl_get_boolean(L, 1, "on_primary") ? CISTERN_PRIMARY_ONLY : 0;
    lua_getfield(L, 1, "key");
    if (lua_type(L, -1) == LUA_TSTRING)
        view->key = lua_tolstring(L, -1, &view->key_length);
    lua_settop(L, 1);
    return 1;
}

/* Of the arguments (target, view or nil, deadline or nil). */
static cistern_view read_view(lua_State *L) {
    cistern_view view = {.size = sizeof view};
    if (lua_istable(L, 2)) {
        lua_rawgeti(L, 2, 1);
        luaL_argcheck(L, lua_isuserdata(L, -1), 2, "expected what core.view gives");
        view = *(const cistern_view *)lua_touserdata(L, -1);
        lua_pop(L, 1);
    }
    view.deadline = lua_tonumber(L, 3);
    if (view.read_only && view.written_at == 0 && csl_test_pool(L, 1))
        view.written_at = csl_written_at(L);
    return view;
}

/* Expects (pool or lease, view, deadline) at the bottom of the stack. */
static int dispatch(lua_State *L, const cistern_request *request) {
    cistern_view view = read_view(L);
    csl_call *call = csl_push_spare_call(L);
    cistern_error *error = NULL;
    cistern_pool *pool = csl_test_pool(L, 1);
    csl_lease *lease = pool ? NULL : csl_check_lease(L);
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

/* (target, view, deadline, verb, sql, ...), or for a batch (lease, view, deadline, verb, sql, values, rows,
 * count). Gives false and the suspects, if there are any to check first. */
static int send_request(lua_State *L) {
    int verb = (int)lua_tointeger(L, 4);
    cistern_request request = CISTERN_INIT(cistern_request, .verb = (cistern_verb)(verb & (PREPARE_FLAG - 1)),
                                           .prepare = verb & PREPARE_FLAG, .flags = CISTERN_LOOKS_UP_TYPES);
    request.flags |= (verb & PATIENT_FLAG ? CISTERN_PATIENT : 0) |
                     (verb & NOTICES_FLAG ? CISTERN_ALL_NOTICES : 0) |
                     (verb & PLAIN_FLAG ? CISTERN_ONLY_PLAIN : 0);
    request.sql = lua_tolstring(L, 5, &request.sql_length);
    csl_params params;
    cistern_error *error = csl_read_params(L, 6, &request, &params);
    if (error)
        return csl_push_failure(L, error);
    if ((verb & CHECKED_FLAG) || request.verb == CISTERN_DESCRIBE || !csl_push_suspects(L, &request, &params))
        return dispatch(L, &request);
    lua_pushboolean(L, false);
    lua_insert(L, -2);
    return 2;
}

/* (target, view, deadline, plan, checked). Gives false and the suspects by step, if there are any to check
 * first. */
static int send_atomic(lua_State *L) {
    luaL_checktype(L, 4, LUA_TTABLE);
    bool checked = lua_toboolean(L, 5);
    cistern_transaction transaction;
    cistern_request request = CISTERN_INIT(cistern_request, .verb = CISTERN_ATOMIC,
                                           .transaction = &transaction, .flags = CISTERN_LOOKS_UP_TYPES);
    cistern_error *error = csl_read_atomic(L, 4, &request, &transaction);
    if (error)
        return csl_push_failure(L, error);
    if (checked || lua_isnil(L, -1))
        return dispatch(L, &request);
    lua_pushboolean(L, false);
    lua_insert(L, -2);
    return 2;
}

/* (pool, view, deadline, library, purpose). The purpose, if it is known, is a statement or a function. */
static int acquire(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    cistern_view view = read_view(L);
    char where[CISTERN_TEXT_SIZE];
    csl_find_place(L, luaL_checkstring(L, 4), &view, where);
    if (lua_type(L, 5) == LUA_TSTRING) {
        view.statement = lua_tostring(L, 5);
    } else if (lua_isfunction(L, 5)) {
        lua_pushvalue(L, 5);
        csl_mix_in_function(L, &view);
    }
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->pool = pool;
    call->call = cistern_call_acquire(pool, &view, &error);
    return started(L, call, error);
}

/* (pool, timeout) */
static int start_on_pool(lua_State *L, cistern_call *(*start)(cistern_pool *, double, cistern_error **)) {
    cistern_pool *pool = csl_check_pool(L, 1);
    double timeout = luaL_checknumber(L, 2);
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->call = start(pool, timeout, &error);
    return started(L, call, error);
}

static int ready(lua_State *L) {
    return start_on_pool(L, cistern_call_ready);
}

static int close_pool(lua_State *L) {
    return start_on_pool(L, cistern_call_close);
}

/* (pool, timeout, a connection's id) */
static int call_undone(lua_State *L) {
    cistern_pool *pool = csl_check_pool(L, 1);
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->call = cistern_call_undone(pool, (uint64_t)lua_tointeger(L, 3), lua_tonumber(L, 2), &error);
    return started(L, call, error);
}

void csl_open_start(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"view", compile_view}, {"send", send_request},       {"acquire", acquire},         {"ready", ready},
        {"close", close_pool},  {"call_undone", call_undone}, {"send_atomic", send_atomic}, {NULL, NULL},
    };
    csl_add_call_functions(L, functions);
    lua_newtable(L);
    csl_set_integer(L, "query", CISTERN_QUERY);
    csl_set_integer(L, "prepared", CISTERN_QUERY | PREPARE_FLAG);
    csl_set_integer(L, "script", CISTERN_SCRIPT);
    csl_set_integer(L, "describe", CISTERN_DESCRIBE);
    csl_set_integer(L, "batch", CISTERN_BATCH);
    csl_set_integer(L, "checked", CHECKED_FLAG);
    csl_set_integer(L, "patient", PATIENT_FLAG);
    csl_set_integer(L, "all_notices", NOTICES_FLAG);
    csl_set_integer(L, "only_plain", PLAIN_FLAG);
    csl_set_integer(L, "stream", CISTERN_STREAM);
    csl_set_integer(L, "copy_out", CISTERN_COPY_OUT);
    csl_set_integer(L, "fetch", CISTERN_FETCH);
    csl_set_integer(L, "copy_in", CISTERN_COPY_IN);
    csl_set_integer(L, "put", CISTERN_PUT);
    csl_set_integer(L, "put_end", CISTERN_PUT_END);
    lua_setfield(L, -2, "verbs");
    lua_newtable(L);
    csl_set_integer(L, "steps", CISTERN_MAX_STEPS);
    csl_set_integer(L, "parameters", CISTERN_MAX_PARAMETERS);
    lua_setfield(L, -2, "limits");
}
