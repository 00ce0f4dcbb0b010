/* Which writes a read_only call must see, and so which replicas may answer it.
 *
 * An nginx request, a cqueues task and a luv coroutine see their own, and those that the Lua state made
 * outside any of them. A timer also sees what the process wrote before its first read. All other code sees
 * all of the process's.
 */
#include <math.h>

#include "binding/calls/calls.h"

#define TIMES "cistern.written_at"

/* Asks the Lua layer, which knows the event loops. */
static bool is_own_request(lua_State *L) {
    csl_require(L, "cistern.loops");
    lua_getfield(L, -1, "is_request");
    lua_call(L, 0, 1);
    bool is_request = lua_toboolean(L, -1);
    lua_pop(L, 2);
    return is_request;
}

static double time_of_coroutine(lua_State *L) {
    csl_push_weak_table(L, TIMES, "k");
    lua_pushthread(L);
    lua_rawget(L, -2);
    double time = lua_tonumber(L, -1);
    lua_pop(L, 2);
    return time;
}

static void note(lua_State *L, double time) {
    csl_scope *scope = csl_provide_scope(L);
    if (scope) {
        scope->written_at = fmax(scope->written_at, time);
    } else if (!csl_follows_requests() && is_own_request(L)) {
        time = fmax(time_of_coroutine(L), time);
        csl_push_weak_table(L, TIMES, "k");
        lua_pushthread(L);
        lua_pushnumber(L, time);
        lua_rawset(L, -3);
        lua_pop(L, 1);
    } else {
        csl_state *state = csl_find_state(L);
        state->written_at = fmax(state->written_at, time);
    }
}

void csl_note_write(lua_State *L, const csl_call *call) {
    if (call->call && cistern_call_has_written(call->call))
        note(L, cistern_now());
}

void csl_adopt_writes(lua_State *L) {
    if (cistern_written_at() > 0)
        note(L, cistern_written_at());
}

double csl_written_at(lua_State *L) {
    csl_scope *scope = csl_provide_scope(L);
    if (scope && !scope->has_read) {
        scope->has_read = true;
        scope->written_at = is_own_request(L) ? scope->written_at : cistern_written_at();
    }
    if (!scope && (csl_follows_requests() || !is_own_request(L)))
        return 0;
    double time = fmax(scope ? scope->written_at : time_of_coroutine(L), csl_find_state(L)->written_at);
    return time > 0 ? time : CISTERN_NEVER_WROTE;
}
