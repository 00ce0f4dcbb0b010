/* The Lua state of each worker thread: making it, running a task in it, and replacing it when it breaks.
 * Everything that can raise runs protected, and nothing outside that allocates in the state. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "binding/calls/calls.h"
#include "binding/tasks/host.h"

/* What stays at the bottom of a state's stack. */
enum {
    TRACER = 1,
    RUNNER,
    RELEASER
};

enum {
    LARGE_RESULT = 4096
};

struct csl_task_state {
    lua_State *L;
    csl_host *host;
    const csl_paths *paths;
    csl_task *task;
    cistern_error *refusal; /* of the task's results */
    csl_packed raised;      /* the latest error, if it is a table; `load` reports ones that end no task */
    size_t traceback_at;    /* in the latest error's text */

    lua_Alloc allocate;
    void *allocator;
    size_t used;
    size_t refused; /* the latest request for more, if it failed: Lua 5.4 collects, and asks once again */
    bool starved;   /* an earlier one failed for good during this task */
};

static _Thread_local struct {
    csl_host *host;
    csl_task_state *state;
} this_thread;

static void *allocate_within_limit(void *context, void *block, size_t old_size, size_t size) {
    csl_task_state *state = context;
    size_t held = block ? old_size : 0, used = state->used - held + size;
    bool allowed = size <= held || used <= state->host->max_memory;
    void *result = allowed ? state->allocate(state->allocator, block, old_size, size) : NULL;
    if (result || size == 0)
        state->used = used;
    if (size > held) {
        state->starved |= state->refused && !(result && size == state->refused);
        state->refused = result ? 0 : size;
    }
    return result;
}

static bool ran_out_of_memory(const csl_task_state *state) {
    return state->starved || state->refused;
}

/* ---- Inside the state ---- */

static csl_task_state *state_of(lua_State *L) {
    return lua_touserdata(L, lua_upvalueindex(1));
}

static const char *describe_error(lua_State *L) {
    if (lua_isstring(L, 1))
        return lua_tostring(L, 1);
    if (!luaL_callmeta(L, 1, "__tostring") && lua_istable(L, 1))
        lua_getfield(L, 1, "message");
    return lua_isstring(L, -1) ? lua_tostring(L, -1)
                               : lua_pushfstring(L, "it raised a %s value", luaL_typename(L, 1));
}

static int trace(lua_State *L) {
    csl_task_state *state = state_of(L);
    if (state->task) {
        csl_packed_clear(&state->raised);
        if (lua_istable(L, 1) && !csl_pack(L, 1, &state->raised, "error", NULL))
            csl_packed_clear(&state->raised);
    }
    const char *message = describe_error(L);
    luaL_traceback(L, L, message, 1);
    state->traceback_at = strlen(message) + 1;
    return 1;
}

static void use_paths(lua_State *L, csl_task_state *state, const csl_paths *paths) {
    lua_getglobal(L, "package");
    csl_set_string(L, "path", paths->path);
    csl_set_string(L, "cpath", paths->cpath);
    lua_pop(L, 1);
    state->paths = paths;
}

/* Upvalue 2 holds the functions that were found before. */
static void push_function(lua_State *L, const csl_task *task) {
    lua_pushlstring(L, task->key, task->key_length);
    lua_rawget(L, lua_upvalueindex(2));
    if (!lua_isnil(L, -1))
        return;
    const char *name = task->key + task->name_at;
    csl_require(L, task->key);
    if (!lua_istable(L, -1))
        luaL_error(L, "module '%s' returns a %s, not a table of functions", task->key, luaL_typename(L, -1));
    lua_getfield(L, -1, name);
    if (!lua_isfunction(L, -1))
        luaL_error(L, "module '%s' has no function '%s'", task->key, name);
    lua_replace(L, 1);
    lua_settop(L, 1);
    lua_pushlstring(L, task->key, task->key_length);
    lua_pushvalue(L, 1);
    lua_rawset(L, lua_upvalueindex(2));
}

static int run(lua_State *L) {
    csl_task_state *state = state_of(L);
    csl_task *task = state->task;
    if (task->paths != state->paths)
        use_paths(L, state, task->paths);
    push_function(L, task);
    int count = csl_unpack(L, &task->values);
    if (task->repeats) {
        lua_call(L, count, 0);
        return 0;
    }
    csl_packed_clear(&task->values);
    lua_call(L, count, LUA_MULTRET);
    if (!csl_pack(L, 1, &task->values, "result", &state->refusal))
        csl_packed_clear(&task->values);
    return 0;
}

static int release_leases(lua_State *L) {
    csl_release_leases(L);
    return 0;
}

static int refuse_exit(lua_State *L) {
    return luaL_error(L, "a task may not call os.exit, which would end the whole process");
}

static int run_init(lua_State *L) {
    csl_require(L, state_of(L)->host->init);
    if (lua_isfunction(L, -1))
        lua_call(L, 0, 0);
    return 0;
}

/* Leaves the state's standing functions in the registry, as a list under the state's address. */
static int set_up(lua_State *L) {
    csl_task_state *state = lua_touserdata(L, 1);
    luaL_openlibs(L);
    use_paths(L, state, state->paths);
    lua_getglobal(L, "os");
    lua_pushcfunction(L, refuse_exit);
    lua_setfield(L, -2, "exit");

    const lua_CFunction functions[] = {trace, run, release_leases, run_init};
    lua_pushvalue(L, 1);
    lua_newtable(L);
    for (int i = 0; i < (int)CS_COUNT(functions); i++) {
        lua_pushvalue(L, 1);
        lua_newtable(L);
        lua_pushcclosure(L, functions[i], 2);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawset(L, LUA_REGISTRYINDEX);
    return 0;
}

/* ---- Outside it ---- */

static bool set_up_protected(csl_task_state *state) {
    lua_State *L = state->L;
    if (lua_cpcall(L, set_up, state) != 0)
        return false;
    lua_pushlightuserdata(L, state);
    lua_rawget(L, LUA_REGISTRYINDEX);
    for (int i = TRACER; i <= RELEASER + 1; i++)
        lua_rawgeti(L, 1, i);
    lua_remove(L, 1);
    return true;
}

/* Takes the error from the top of the stack. */
static cistern_error *take_failure(csl_task_state *state, int status, const char *what, const char *joint,
                                   const char *name) {
    const char *text = lua_type(state->L, -1) == LUA_TSTRING ? lua_tostring(state->L, -1) : "unknown error";
    cistern_error *error =
        cistern_error_new(CISTERN_TASK_FAILED, "%s%s%s failed%s: %s", what, joint, name,
                          ran_out_of_memory(state) ? ", out of memory (see max_memory)" : "", text);
    if (status == LUA_ERRRUN && state->traceback_at < strlen(text))
        cs_error_set(error, "traceback", text + state->traceback_at);
    lua_pop(state->L, 1);
    return error;
}

void csl_task_state_close(csl_task_state *state) {
    if (!state)
        return;
    /* LuaJIT frees its arena only if it finds its own allocator. */
    lua_setallocf(state->L, state->allocate, state->allocator);
    lua_close(state->L);
    free(state);
}

static csl_task_state *open_state(csl_host *host, const csl_paths *paths, cistern_error **error) {
    csl_task_state *state = malloc(sizeof *state);
    lua_State *L = state ? luaL_newstate() : NULL;
    if (!L) {
        free(state);
        cs_fail_memory(error);
        return NULL;
    }
    *state = (csl_task_state){.L = L, .host = host, .paths = paths};
    state->used = (size_t)lua_gc(L, LUA_GCCOUNT, 0) * 1024 + (size_t)lua_gc(L, LUA_GCCOUNTB, 0);
    state->allocate = lua_getallocf(L, &state->allocator);
    lua_setallocf(L, allocate_within_limit, state);

    if (!set_up_protected(state)) {
        cs_fail_memory(error);
    } else {
        int status = host->init ? lua_pcall(L, 0, 0, TRACER) : 0;
        if (status == 0) {
            lua_settop(L, RELEASER);
            return state;
        }
        cs_fail_with(error, take_failure(state, status, "the init module", " ", host->init));
    }
    csl_task_state_close(state);
    return NULL;
}

/* A failure here is met again by the first task, which has a future to report it to. */
void csl_host_enter(csl_host *host) {
    this_thread.host = host;
    this_thread.state = open_state(host, atomic_load(&host->paths), NULL);
}

void csl_host_leave(void) {
    csl_task_state_close(this_thread.state);
    this_thread.host = NULL;
    this_thread.state = NULL;
}

/* Leaves NULL in `*slot` if the state broke. */
static cistern_error *run_in(csl_task_state **slot, csl_task *task) {
    csl_host *host = task->host;
    cistern_error *error = NULL;
    if (!*slot)
        *slot = open_state(host, task->paths, &error);
    csl_task_state *state = *slot;
    if (!state) {
        csl_packed_clear(&task->values);
        return error;
    }

    state->task = task;
    state->starved = false;
    state->refused = 0;
    lua_pushvalue(state->L, RUNNER);
    int status = lua_pcall(state->L, 0, 0, TRACER);
    state->task = NULL;
    const char *name = task->key + task->name_at;
    if (status != 0) {
        error = take_failure(state, status, task->key, ".", name);
    } else if (state->refusal) {
        error = cistern_error_new(CISTERN_TASK_FAILED, "%s.%s failed: %s", task->key, name,
                                  cistern_error_message(state->refusal));
        cistern_error_free(state->refusal);
        state->refusal = NULL;
    }

    /* Running out of memory can stop any code halfway, so nothing in the state is trusted afterwards. */
    bool broken = status != 0 && (status != LUA_ERRRUN || ran_out_of_memory(state));
    if (status != 0)
        csl_packed_clear(&task->values);
    if (status != 0 && !broken)
        csl_packed_move(&task->values, &state->raised);
    else if (state->raised.data)
        csl_packed_clear(&state->raised);
    lua_pushvalue(state->L, RELEASER);
    if (lua_pcall(state->L, 0, 0, 0) != 0 || broken) {
        csl_task_state_close(state);
        *slot = NULL;
        host->replaced++;
        csl_host_queue_event(host, CSL_EVENT_REPLACED,
                             &(cistern_workers_event){.argument = task, .error = error});
    }
    if (!task->repeats && task->values.length > LARGE_RESULT)
        host->unseen_bytes += task->values.length;
    return error;
}

cistern_error *csl_task_run(void *argument) {
    csl_task *task = argument;
    csl_host *host = task->host;
    if (this_thread.host == host)
        return run_in(&this_thread.state, task);
    csl_task_state *state = atomic_exchange(&host->spare, NULL);
    cistern_error *error = run_in(&state, task);
    csl_task_state_close(atomic_exchange(&host->spare, state));
    return error;
}

void csl_task_free(void *argument) {
    csl_task *task = argument;
    csl_packed_clear(&task->values);
    free(task);
}
