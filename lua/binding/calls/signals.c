/* Signals as Lua holds them, and the calls that wait for one. */
#include "binding/calls/calls.h"

#define SIGNAL "cistern.signal"

cistern_signal *csl_check_signal(lua_State *L, int index) {
    cistern_signal *signal = *(cistern_signal **)luaL_checkudata(L, index, SIGNAL);
    luaL_argcheck(L, signal, index, "the signal was collected");
    return signal;
}

static int new_signal(lua_State *L) {
    cistern_signal **handle = csl_new_object(L, sizeof(cistern_signal *), SIGNAL);
    *handle = cistern_signal_new();
    return *handle ? 1 : luaL_error(L, "not enough memory");
}

static int collect_signal(lua_State *L) {
    cistern_signal **handle = lua_touserdata(L, 1);
    cistern_signal_unref(*handle);
    *handle = NULL;
    return 0;
}

static int raise_signal(lua_State *L) {
    cistern_signal_raise(csl_check_signal(L, 1));
    return 0;
}

static int lower_signal(lua_State *L) {
    cistern_signal_lower(csl_check_signal(L, 1));
    return 0;
}

/* (signal or nil, timeout) */
static int call_signal(lua_State *L) {
    cistern_signal *signal = lua_isnil(L, 1) ? NULL : csl_check_signal(L, 1);
    double timeout = luaL_checknumber(L, 2);
    csl_call *call = csl_new_call(L);
    cistern_error *error = NULL;
    call->call = cistern_call_signal(signal, timeout, &error);
    return call->call ? 1 : csl_push_failure(L, error);
}

void csl_open_signals(lua_State *L) {
    static const luaL_Reg methods[] = {{"raise", raise_signal}, {"lower", lower_signal}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"signal", new_signal}, {"call_signal", call_signal}, {NULL, NULL}};
    csl_define_type(L, SIGNAL, methods, collect_signal);
    luaL_setfuncs(L, functions, 0);
}
