/* A Lua state with a memory cap and an instruction budget, and the globals that a script sees in it. */
#ifndef CSL_SANDBOX_SANDBOX_H
#define CSL_SANDBOX_SANDBOX_H

#include <stdatomic.h>

#include "cistern.h"
#include "common/compat.h"

/* The script's chunk name. Lua cuts long names short, so messages get the real path afterwards. */
#define CSL_CHUNK "policy"

enum {
    CSL_LOG_LINES = 16, /* in one call; later ones are dropped */
    /* LuaJIT does not count nested C calls, so recursion through string.gsub would overrun any stack. The
     * depth is checked every 100 instructions, and each of those can take 9 kB more. */
    CSL_STACK_CAP = 1 << 20,
    /* A default stack follows `ulimit -s` and the C library, and may be too small to reach that depth. */
    CSL_STACK_SIZE = 4 * CSL_STACK_CAP
};

/* What a script says through the policy library, beside its decision. */
typedef struct {
    double wake; /* the earliest time that it asked to run at, or INFINITY */
    bool wants_peers;
    char window[CISTERN_NAME_SIZE]; /* that the first calendar to have one open followed, or empty */
    int log_count;                  /* the lines of a load wait for the first run */
    char log[CSL_LOG_LINES][CISTERN_TEXT_SIZE];
} csl_output;

typedef struct {
    long instructions; /* of all calls, with what they allocated counted in */
    int latest;        /* the line that ran last */
    size_t top, size;  /* the highest line that has run, and the length of `has_run` */
    bool has_run[];    /* by line of the script */
} csl_coverage;

/* While a supervised call is out, the fields that are not atomic belong to its thread. */
typedef struct {
    lua_State *L;
    atomic_int references; /* the owner, and a call that is out */
    atomic_bool is_out;    /* cleared under `lock` */
    pthread_mutex_t lock;
    pthread_cond_t came_back;
    atomic_bool abandoned; /* the owner has stopped waiting for the call */
    lua_CFunction step;    /* what that call runs, */
    atomic_int thread_id;  /* on which thread, */
    int status;            /* and how it ended */
    size_t memory;
    long instructions;
    uintptr_t stack_top; /* of the C stack, as the call began */
    const char *stopped; /* why the call is being ended; a script cannot catch that for good */
    bool out_of_memory;  /* in the latest call */
    bool trace_lines;
    csl_coverage *coverage; /* or NULL */
    int line;               /* the script's last line that is known to have run, or 0 */
    double time;            /* what os.time gives */
    csl_output output;
} csl_sandbox;

csl_sandbox *csl_sandbox_new(uint64_t seed, cistern_error **error);
void csl_sandbox_free(csl_sandbox *box);
csl_sandbox *csl_sandbox_of(lua_State *L);
/* Keeps `coverage` from now on, for lines up to this one. */
bool csl_sandbox_cover(csl_sandbox *box, size_t last_line, cistern_error **error);
/* Whether an abandoned call is still running. Nothing else may be done with the sandbox until it ends. */
bool csl_sandbox_is_stuck(csl_sandbox *box);
/* Runs `step` protected, with `argument` as a light userdata. Errors name the file `path`. */
bool csl_sandbox_do(csl_sandbox *box, lua_CFunction step, void *argument, const char *path,
                    cistern_error **error);
/* The same on a thread that can be left behind, which is why the step has no argument. */
bool csl_sandbox_supervise(csl_sandbox *box, lua_CFunction step, const char *path, cistern_error **error);

/* Builds the globals that a script sees. Its argument points at the seed. */
int csl_environment_open(lua_State *L);
/* Adds those of library.c to the table on top of the stack. */
void csl_open_library_functions(lua_State *L);
/* Copies what fits of a script's text, as one line. */
void csl_copy_line(char *to, size_t size, const char *from);

#endif
