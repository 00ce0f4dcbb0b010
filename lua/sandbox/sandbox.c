/* Bounds what a script can spend: memory, instructions and, under supervision, processor time.
 *
 * No hook fires inside a C function such as a backtracking pattern, and a thread cannot be killed. So a
 * supervised call has a thread of its own, which touches only the sandbox and can be left to run.
 */
#include "sandbox/sandbox.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "base/thread.h"

enum {
    MEMORY_CAP = 16 << 20,
    /* LuaJIT does not collect when an allocation fails, so garbage gets room above the cap. */
    ALLOCATION_CAP = 2 * MEMORY_CAP,
    INSTRUCTION_BUDGET = 5000000,
    HOOK_PERIOD = 100,
    BYTES_AN_INSTRUCTION = 32, /* about what takes as long to allocate and fill */
    LOWEST_PRIORITY = 19       /* under SCHED_IDLE, a busy machine would never let a slow call end */
};

/* Processor time, so that a loaded or suspended machine does not condemn a sound script. */
#define PROCESSOR_TIME_CAP CS_SECOND
#define CHECK_EVERY (50 * CS_MILLISECOND)

#define OVER_MEMORY "the script passed its memory cap of 16 MB"
#define STUCK "the script is stuck in a C function, such as a pattern that backtracks"

static void *allocate(void *context, void *block, size_t old_size, size_t size) {
    csl_sandbox *box = context;
    size_t others = box->memory - (block ? old_size : 0);
    void *moved = NULL;
    if (size == 0)
        free(block);
    else if (size > ALLOCATION_CAP - others || !(moved = realloc(block, size)))
        return NULL;
    box->memory = others + size;
    if (box->coverage)
        box->coverage->instructions += (long)(size / BYTES_AN_INSTRUCTION);
    return moved;
}

csl_sandbox *csl_sandbox_of(lua_State *L) {
    void *box;
    lua_getallocf(L, &box);
    return box;
}

static bool note_line(csl_sandbox *box, lua_State *L, lua_Debug *frame) {
    if (!lua_getinfo(L, "Sl", frame) || strcmp(frame->source, "=" CSL_CHUNK) != 0)
        return false;
    box->line = frame->currentline;
    csl_coverage *coverage = box->coverage;
    size_t line = (size_t)box->line;
    if (coverage && line < coverage->size) {
        coverage->has_run[line] = true;
        coverage->latest = box->line;
        coverage->top = line > coverage->top ? line : coverage->top;
    }
    return true;
}

static const char *cause_to_stop(csl_sandbox *box, lua_State *L) {
    box->instructions += HOOK_PERIOD;
    if (box->coverage)
        box->coverage->instructions += HOOK_PERIOD;
    if (box->instructions > INSTRUCTION_BUDGET)
        return "the script passed its budget of 5 million instructions";
    if (box->stack_top - (uintptr_t)__builtin_frame_address(0) > CSL_STACK_CAP)
        return "C stack overflow";
    if (box->memory > MEMORY_CAP)
        lua_gc(L, LUA_GCCOLLECT, 0);
    box->out_of_memory = box->memory > MEMORY_CAP;
    if (box->out_of_memory)
        return OVER_MEMORY;
    return atomic_load(&box->abandoned) ? STUCK : NULL;
}

static void enforce_limits(lua_State *L, lua_Debug *event) {
    csl_sandbox *box = csl_sandbox_of(L);
    if (event->event == LUA_HOOKLINE) {
        note_line(box, L, event);
        return;
    }
    if (!box->stopped) {
        box->stopped = cause_to_stop(box, L);
        if (!box->stopped)
            return;
        lua_Debug frame;
        for (int level = 0; level < 32 && lua_getstack(L, level, &frame) && !note_line(box, L, &frame);)
            level++;
        /* From here on each instruction raises, so the error gets out of any pcall. */
        lua_sethook(L, enforce_limits, LUA_MASKCOUNT, 1);
    }
    lua_pushboolean(L, false);
    lua_error(L);
}

static int protect(csl_sandbox *box, lua_CFunction step, void *argument) {
    lua_State *L = box->L;
    box->instructions = 0;
    box->stack_top = (uintptr_t)__builtin_frame_address(0);
    box->stopped = NULL;
    box->out_of_memory = false;
    box->line = 0;
    lua_settop(L, 0);
    lua_sethook(L, enforce_limits, LUA_MASKCOUNT | (box->trace_lines || box->coverage ? LUA_MASKLINE : 0),
                HOOK_PERIOD);
    return lua_cpcall(L, step, argument);
}

static bool conclude(csl_sandbox *box, int status, const char *path, cistern_error **error) {
    if (status == 0 && !box->stopped)
        return true;
    char text[2 * CISTERN_TEXT_SIZE];
    const char *cause = "the script raised an error that is not a string";
    if (box->stopped) {
        cause = box->stopped;
    } else if (status == LUA_ERRMEM) {
        box->out_of_memory = true;
        cause = OVER_MEMORY;
    } else if (lua_type(box->L, -1) == LUA_TSTRING) {
        csl_copy_line(text, sizeof text, lua_tostring(box->L, -1));
        cause = text;
    }
    size_t prefix = strlen(CSL_CHUNK);
    if (strncmp(cause, CSL_CHUNK ":", prefix + 1) == 0)
        return cs_fail(error, CISTERN_INVALID, "%s%s", path, cause + prefix);
    if (box->line > 0)
        return cs_fail(error, CISTERN_INVALID, "%s:%d: %s", path, box->line, cause);
    return cs_fail(error, CISTERN_INVALID, "%s: %s", path, cause);
}

bool csl_sandbox_do(csl_sandbox *box, lua_CFunction step, void *argument, const char *path,
                    cistern_error **error) {
    if (csl_sandbox_is_stuck(box))
        return cs_fail(error, CISTERN_INVALID, "%s: " STUCK, path);
    atomic_store(&box->abandoned, false);
    return conclude(box, protect(box, step, argument), path, error);
}

csl_sandbox *csl_sandbox_new(uint64_t seed, cistern_error **error) {
    csl_sandbox *box = calloc(1, sizeof *box);
    if (box)
        box->L = lua_newstate(allocate, box);
    if (!box || !box->L) {
        free(box);
        cs_fail(error, CISTERN_NO_RESOURCES, "cannot make a Lua state for the policy%s",
                CSL_LUAJIT ? ": out of memory, or LuaJIT was built without GC64" : ": out of memory");
        return NULL;
    }
    atomic_init(&box->references, 1);
    pthread_mutex_init(&box->lock, NULL);
    cs_cond_init(&box->came_back);
    if (csl_sandbox_do(box, csl_environment_open, &seed, "the policy sandbox", error))
        return box;
    csl_sandbox_free(box);
    return NULL;
}

void csl_sandbox_free(csl_sandbox *box) {
    if (!box || atomic_fetch_sub(&box->references, 1) > 1)
        return;
    lua_close(box->L);
    pthread_cond_destroy(&box->came_back);
    pthread_mutex_destroy(&box->lock);
    free(box->coverage);
    free(box);
}

bool csl_sandbox_cover(csl_sandbox *box, size_t last_line, cistern_error **error) {
    box->coverage = cs_allocate(sizeof *box->coverage + last_line + 1, error);
    if (box->coverage)
        box->coverage->size = last_line + 1;
    return box->coverage != NULL;
}

bool csl_sandbox_is_stuck(csl_sandbox *box) {
    return box->is_out;
}

/* ---- Supervision ---- */

static void *run_step(void *argument) {
    csl_sandbox *box = argument;
    box->thread_id = gettid();
    box->status = protect(box, box->step, NULL);
    pthread_mutex_lock(&box->lock);
    box->is_out = false;
    pthread_cond_signal(&box->came_back);
    pthread_mutex_unlock(&box->lock);
    csl_sandbox_free(box);
    return NULL;
}

static cs_time time_spent(pthread_t thread) {
    clockid_t clock;
    struct timespec spent;
    if (pthread_getcpuclockid(thread, &clock) != 0 || clock_gettime(clock, &spent) != 0)
        return 0;
    return spent.tv_sec * CS_SECOND + spent.tv_nsec;
}

bool csl_sandbox_supervise(csl_sandbox *box, lua_CFunction step, const char *path, cistern_error **error) {
    pthread_t thread;
    box->step = step;
    box->is_out = true;
    atomic_fetch_add(&box->references, 1);
    if (!cistern_start_thread(&thread, "cistern-script", CSL_STACK_SIZE, run_step, box, error)) {
        atomic_fetch_sub(&box->references, 1);
        box->is_out = false;
        return false;
    }
    /* The thread is not joined: once the process is exiting, its end is held back for seconds. */
    pthread_mutex_lock(&box->lock);
    while (box->is_out && time_spent(thread) < PROCESSOR_TIME_CAP)
        cs_cond_wait_until(&box->came_back, &box->lock, cs_now() + CHECK_EVERY);
    bool stuck = box->is_out;
    if (stuck) {
        /* The call is left to its thread, which gives way to all other work. */
        atomic_store(&box->abandoned, true);
        setpriority(PRIO_PROCESS, (id_t)box->thread_id, LOWEST_PRIORITY); /* on Linux, of that thread alone */
    }
    pthread_mutex_unlock(&box->lock);
    pthread_detach(thread);
    return stuck ? cs_fail(error, CISTERN_INVALID, "%s: " STUCK, path)
                 : conclude(box, box->status, path, error);
}

void csl_copy_line(char *to, size_t size, const char *from) {
    cs_text_copy(to, size, from);
    for (; *to; to++) {
        if ((unsigned char)*to < ' ' || *to == '\x7F')
            *to = ' ';
    }
}
