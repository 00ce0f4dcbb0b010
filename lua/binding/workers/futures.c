/* A future as a userdata. Nothing here waits: lua/cistern/workers/future.lua does, on a signal. */
#include "binding/workers/host.h"
#include "workers/workers.h"

#define FUTURE "cistern.future"

csl_future *csl_push_future(lua_State *L) {
    return csl_new_object(L, sizeof(csl_future), FUTURE);
}

/* Upvalue 1 is the metatable: comparing with it is much cheaper than a lookup by name. */
static csl_future *check_future(lua_State *L) {
    csl_future *self = lua_touserdata(L, 1);
    if (!self || !lua_getmetatable(L, 1) || !lua_rawequal(L, -1, lua_upvalueindex(1)))
        self = luaL_checkudata(L, 1, FUTURE);
    lua_pop(L, 1);
    return self;
}

/* While the task waits for room, it is the ticket that Lua waits for. */
static cistern_future *check_awaited(lua_State *L) {
    csl_future *self = check_future(L);
    luaL_argcheck(L, self->future, 1, "the future was collected");
    return self->ticket ? self->ticket : self->future;
}

static int future_done(lua_State *L) {
    lua_pushboolean(L, cistern_future_done(check_awaited(L)));
    return 1;
}

static int future_cancel(lua_State *L) {
    lua_pushboolean(L, cistern_future_cancel(check_awaited(L)));
    return 1;
}

static int future_result(lua_State *L) {
    cistern_future *future = check_awaited(L);
    const csl_task *task = cistern_future_argument(future);
    cistern_error *error = NULL;
    if (cistern_future_wait(future, 0, &error))
        return task ? csl_parcel_push(L, &task->parcel) : 0;
    bool raised = cistern_error_code(error) == CISTERN_TASK_FAILED;
    int count = csl_push_failure(L, error);
    if (raised && csl_parcel_push(L, &task->parcel))
        lua_setfield(L, -2, "error");
    return count;
}

static void raise_signal(void *signal) {
    cistern_signal_raise(signal);
    cistern_signal_unref(signal);
}

static int future_watch(lua_State *L) {
    cistern_future *future = check_awaited(L);
    cistern_signal *signal = cistern_signal_ref(csl_check_signal(L, 2));
    cistern_error *error = NULL;
    if (!cistern_future_watch(future, raise_signal, signal, &error)) {
        cistern_signal_unref(signal);
        return csl_push_failure(L, error);
    }
    lua_pushboolean(L, true);
    return 1;
}

static int future_unwatch(lua_State *L) {
    cistern_future *future = check_awaited(L);
    cistern_signal *signal = csl_check_signal(L, 2);
    if (cistern_future_unwatch(future, raise_signal, signal))
        cistern_signal_unref(signal);
    return 0;
}

static bool settle(csl_future *self, cistern_error **error) {
    bool admitted = cs_workers_settle(self->workers, self->future, self->ticket, error);
    if (admitted)
        self->unsent = NULL;
    cistern_workers_unref(self->workers);
    self->ticket = NULL;
    self->workers = NULL;
    return admitted;
}

static int future_settle(lua_State *L) {
    csl_future *self = check_future(L);
    luaL_argcheck(L, self->ticket, 1, "the task is not waiting for room");
    cistern_error *error = NULL;
    if (!settle(self, &error))
        return csl_push_failure(L, error);
    lua_settop(L, 1);
    return 1;
}

static int future_collect(lua_State *L) {
    csl_future *self = check_future(L);
    if (self->ticket)
        settle(self, NULL);
    cistern_future_unref(self->future);
    if (self->unsent)
        csl_task_free(self->unsent);
    *self = (csl_future){0};
    return 0;
}

/* Adds `core.future`, whose functions take a future, and `core.future.methods`, which Lua fills. */
void csl_open_futures(lua_State *L) {
    static const luaL_Reg functions[] = {{"done", future_done},
                                         {"cancel", future_cancel},
                                         {"result", future_result},
                                         {"watch", future_watch},
                                         {"unwatch", future_unwatch},
                                         {"settle", future_settle},
                                         {NULL, NULL}};
    static const luaL_Reg collect[] = {{"__gc", future_collect}, {NULL, NULL}};
    static const luaL_Reg none[] = {{NULL, NULL}};
    csl_define_type(L, FUTURE, none, NULL);
    luaL_getmetatable(L, FUTURE);
    lua_pushvalue(L, -1);
    luaL_setfuncs(L, collect, 1);
    lua_newtable(L);
    lua_getfield(L, -2, "__index");
    lua_setfield(L, -2, "methods");
    lua_insert(L, -2);
    luaL_setfuncs(L, functions, 1);
    lua_setfield(L, -2, "future");
}
