/* Futures as userdata, and submitting the tasks that they stand for. Nothing here waits.
 *
 * A finalizer for every task would cost as much as all the rest of a small one. So a future has none: it
 * refers to a slot, which has one and owns the task. Once small results have been read they move into the
 * future, and the slot serves the next task.
 */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "binding/calls/calls.h"
#include "binding/tasks/workers.h"

#define FUTURE "cistern.future"
#define SLOT "cistern.slot"

/* The upvalues of every function here. */
#define FUTURE_TYPE lua_upvalueindex(1)
#define HANDLE_TYPE lua_upvalueindex(2)
#define SPARES lua_upvalueindex(3)      /* a list of the user values of idle slots */
#define SPARE_SLOTS lua_upvalueindex(4) /* the same slots, as `spares` */

enum {
    MAX_SPARES = 2048
};

typedef struct {
    cistern_future *future;
    csl_task *task; /* until the pool has accepted it */
    /* While the task waits for room. */
    cistern_future *admission;
    cistern_workers *workers;
} slot;

typedef struct {
    int count;
    slot *slots[MAX_SPARES];
} spares;

typedef struct {
    slot *slot; /* kept alive by the user value; NULL once the results are here */
    uint8_t count;
    char results[CSL_SMALL_PACKED];
} future;

/* Comparing with the metatable is much cheaper than looking it up by name. */
static void *check_self(lua_State *L, int type, const char *name) {
    void *self = lua_touserdata(L, 1);
    if (!self || !lua_getmetatable(L, 1) || !lua_rawequal(L, -1, type))
        self = luaL_checkudata(L, 1, name);
    lua_pop(L, 1);
    return self;
}

/* ---- Slots ---- */

static bool end_offer(slot *self, cistern_error **error) {
    bool admitted = cistern_workers_end_offer(self->workers, self->future, error);
    if (admitted)
        self->task = NULL;
    cistern_workers_unref(self->workers);
    self->admission = NULL;
    self->workers = NULL;
    return admitted;
}

static slot *empty_slot(slot *self) {
    if (self->admission)
        end_offer(self, NULL);
    cistern_future_unref(self->future);
    if (self->task)
        csl_task_free(self->task);
    *self = (slot){0};
    return self;
}

static int collect_slot(lua_State *L) {
    empty_slot(luaL_checkudata(L, 1, SLOT));
    return 0;
}

/* Pushes what a future keeps as its user value. On LuaJIT that has to be a table. */
static slot *push_slot(lua_State *L) {
    spares *idle = lua_touserdata(L, SPARE_SLOTS);
    if (idle->count > 0) {
        lua_rawgeti(L, SPARES, idle->count);
        lua_pushboolean(L, false);
        lua_rawseti(L, SPARES, idle->count);
        /* Not sooner: malloc is at its quickest with memory that has just been freed. */
        return empty_slot(idle->slots[--idle->count]);
    }
    slot *fresh = csl_new_object(L, sizeof *fresh, SLOT);
    if (CSL_LUAJIT) {
        lua_createtable(L, 1, 0);
        lua_insert(L, -2);
        lua_rawseti(L, -2, 1);
    }
    return fresh;
}

static future *push_future(lua_State *L) {
    future *self = lua_newuserdata(L, sizeof *self);
    *self = (future){.slot = push_slot(L)};
    lua_setuservalue(L, -2);
    lua_pushvalue(L, FUTURE_TYPE);
    lua_setmetatable(L, -2);
    return self;
}

/* The future is at `index`. */
static void give_slot_back(lua_State *L, int index, future *self) {
    spares *idle = lua_touserdata(L, SPARE_SLOTS);
    slot *freed = self->slot;
    self->slot = NULL;
    if (idle->count < MAX_SPARES) {
        lua_getuservalue(L, index);
        lua_rawseti(L, SPARES, idle->count + 1);
        idle->slots[idle->count++] = freed;
    }
    /* Any table will do, so long as it no longer keeps the slot. */
    lua_pushvalue(L, FUTURE_TYPE);
    lua_setuservalue(L, index);
}

/* ---- Futures ---- */

/* What there is to wait for: the admission while the task waits for room, and NULL once the results are read.
 */
static cistern_future *awaited_by(lua_State *L, const future *self) {
    const slot *owner = self->slot;
    if (!owner)
        return NULL;
    luaL_argcheck(L, owner->future, 1, "the future was collected");
    return owner->admission ? owner->admission : owner->future;
}

static cistern_future *check_awaited(lua_State *L) {
    return awaited_by(L, check_self(L, FUTURE_TYPE, FUTURE));
}

static int future_done(lua_State *L) {
    const cistern_future *awaited = check_awaited(L);
    lua_pushboolean(L, !awaited || cistern_future_done(awaited));
    return 1;
}

static int future_cancel(lua_State *L) {
    cistern_future *awaited = check_awaited(L);
    lua_pushboolean(L, awaited && cistern_future_cancel(awaited));
    return 1;
}

static int push_failure(lua_State *L, const csl_task *task, cistern_error *error) {
    bool raised = cistern_error_code(error) == CISTERN_TASK_FAILED;
    int count = csl_push_failure(L, error);
    if (raised && csl_unpack(L, &task->values))
        lua_setfield(L, -2, "error");
    return count;
}

static int future_result(lua_State *L) {
    future *self = check_self(L, FUTURE_TYPE, FUTURE);
    cistern_future *ended = awaited_by(L, self);
    if (ended) {
        const csl_task *task = cistern_future_argument(ended);
        cistern_error *error = NULL;
        csl_adopt_writes(L);
        if (!cistern_future_wait(ended, 0, &error))
            return push_failure(L, task, error);
        if (!task)
            return 0;
        const csl_packed *results = &task->values;
        if (results->data != results->small || results->pools || results->has_repeats)
            return csl_unpack(L, results);
        self->count = (uint8_t)results->count;
        memcpy(self->results, results->small, sizeof self->results);
        give_slot_back(L, 1, self);
    }
    return csl_unpack(L, &(csl_packed){.data = self->results, .count = self->count});
}

static void raise_signal(void *signal) {
    cistern_signal_raise(signal);
    cistern_signal_unref(signal);
}

static int future_watch(lua_State *L) {
    cistern_future *awaited = check_awaited(L);
    cistern_signal *signal = cistern_signal_ref(csl_check_signal(L, 2));
    if (!awaited) {
        raise_signal(signal);
    } else if (!cistern_future_watch(awaited, raise_signal, signal, NULL)) {
        cistern_signal_unref(signal);
        return luaL_error(L, "not enough memory");
    }
    return 0;
}

static int future_unwatch(lua_State *L) {
    cistern_future *awaited = check_awaited(L);
    cistern_signal *signal = csl_check_signal(L, 2);
    if (awaited && cistern_future_unwatch(awaited, raise_signal, signal))
        cistern_signal_unref(signal);
    return 0;
}

static int future_end_offer(lua_State *L) {
    future *self = check_self(L, FUTURE_TYPE, FUTURE);
    luaL_argcheck(L, self->slot && self->slot->admission, 1, "the task is not waiting for room");
    cistern_error *error = NULL;
    end_offer(self->slot, &error);
    return csl_push_outcome(L, error);
}

/* ---- Making them ---- */

static csl_workers *check_handle(lua_State *L) {
    csl_workers *handle = check_self(L, HANDLE_TYPE, CSL_WORKERS);
    luaL_argcheck(L, handle->workers, 1, "the workers were collected");
    return handle;
}

/* The module's name and the function's are at 3 and 4. */
static csl_task *new_task(lua_State *L, csl_host *host) {
    size_t module_length, name_length;
    const char *module = lua_tolstring(L, 3, &module_length), *name = lua_tolstring(L, 4, &name_length);
    size_t key_length = module_length + 1 + name_length;
    csl_task *task = malloc(sizeof *task + key_length + 1);
    if (!task)
        return NULL;
    *task = (csl_task){.host = host,
                       .paths = atomic_load(&host->paths),
                       .name_at = (uint32_t)module_length + 1,
                       .key_length = (uint32_t)key_length};
    memcpy(task->key, module, module_length + 1);
    memcpy(task->key + task->name_at, name, name_length + 1);
    return task;
}

static void read_timing(lua_State *L, int index, cistern_task *task) {
    task->priority = (int)csl_get_number(L, index, "priority");
    task->after = csl_get_number(L, index, "after");
    task->every = csl_get_number(L, index, "every");
    task->delay = csl_get_number(L, index, "delay");
    task->in_loop = csl_get_boolean(L, index, "in_loop");
}

/* (handle, timing or nil, module, name, ...) gives the future, and `true` if it is waiting for room. */
static int submit(lua_State *L) {
    csl_workers *handle = check_handle(L);
    csl_host *host = handle->host;
    if (lua_type(L, 3) != LUA_TSTRING || lua_type(L, 4) != LUA_TSTRING)
        return luaL_error(L, "a task is named by two strings, its module and its function; got %s and %s",
                          luaL_typename(L, 3), luaL_typename(L, 4));
    cistern_task request = CISTERN_INIT(cistern_task, .run = csl_task_run, .release = csl_task_free);
    if (!lua_isnil(L, 2))
        read_timing(L, 2, &request);
    if (atomic_load_explicit(&host->unseen_bytes, memory_order_relaxed))
        lua_gc(L, LUA_GCSTEP, (int)(atomic_exchange(&host->unseen_bytes, 0) / 1024 % INT32_MAX));

    future *self = push_future(L);
    lua_replace(L, 2);
    slot *owner = self->slot;
    csl_task *task = request.argument = owner->task = new_task(L, host);
    if (!task)
        return csl_push_failure(L, cs_error_memory());
    task->repeats = request.every > 0 || request.delay > 0;
    cistern_error *error = NULL;
    if (csl_pack(L, 5, &task->values, "argument", &error))
        owner->future = cistern_workers_offer(handle->workers, &request, &owner->admission, &error);
    if (!owner->future) {
        csl_packed_clear(&task->values);
        give_slot_back(L, 2, self);
        return csl_push_failure(L, error);
    }
    lua_settop(L, 2);
    if (!owner->admission) {
        owner->task = NULL;
        return 1;
    }
    owner->workers = cistern_workers_ref(handle->workers);
    lua_pushboolean(L, true);
    return 2;
}

/* (handle) gives the future of the pool's end. */
static int ended(lua_State *L) {
    csl_workers *handle = check_handle(L);
    slot *owner = push_future(L)->slot;
    cistern_error *error = NULL;
    owner->future = cistern_workers_ended(handle->workers, &error);
    return owner->future ? 1 : csl_push_failure(L, error);
}

/* Adds `core.future`: these functions, and the `metatable` that Lua gives a future's methods to. */
void csl_open_futures(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"submit", submit},
        {"ended", ended},
        {"done", future_done},
        {"cancel", future_cancel},
        {"result", future_result},
        {"end_offer", future_end_offer},
        {"watch", future_watch},
        {"unwatch", future_unwatch},
        {NULL, NULL},
    };
    csl_define_type(L, SLOT, NULL, collect_slot);
    lua_newtable(L);
    luaL_newmetatable(L, FUTURE);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, "metatable");
    luaL_getmetatable(L, CSL_WORKERS);
    lua_newtable(L);
    ((spares *)lua_newuserdata(L, sizeof(spares)))->count = 0;
    luaL_setfuncs(L, functions, 4);
    lua_setfield(L, -2, "future");
}
