/* What a worker pool needs in order to run Lua tasks. The pool owns it, so it outlives the state that made
 * the pool for as long as a thread is left. */
#ifndef CSL_TASKS_HOST_H
#define CSL_TASKS_HOST_H

#include <stdatomic.h>

#include "base/list.h"
#include "binding/tasks/packed.h"

/* A submitter's package.path and package.cpath. Constant, and kept until the host is freed. */
typedef struct csl_paths {
    struct csl_paths *older;
    const char *cpath;
    char path[];
} csl_paths;

typedef struct csl_task_state csl_task_state;

/* The core's events, then those that only Lua tasks have. */
enum {
    CSL_EVENT_TASK_FAILED = CISTERN_WORKERS_RESIZE + 1,
    CSL_EVENT_REPLACED,
    CSL_EVENT_TYPES
};

typedef struct {
    /* Constant. */
    char *init;
    uint64_t max_memory;

    csl_paths *all_paths;            /* the submitter's alone */
    _Atomic(csl_paths *) paths;      /* the latest */
    _Atomic(csl_task_state *) spare; /* for tasks that run on the submitter's thread */
    atomic_uint wanted;              /* bit `1 << type` for each event that has a hook */
    atomic_size_t unseen_bytes;      /* large results, which the submitter's collector cannot see */
    _Atomic(uint64_t) replaced, events_dropped;

    /* Under csl_lock. */
    cs_link events;
    int event_count;
    unsigned events_epoch;
} csl_host;

typedef struct {
    csl_host *host; /* valid only while the task runs */
    const csl_paths *paths;
    csl_packed values; /* its arguments; once it has ended, its results or the table that it raised */
    cistern_future *dropped_before; /* in a csl_workers' list */
    uint32_t name_at, key_length;
    bool repeats;
    char key[]; /* the module's name and the function's, each with a terminator */
} csl_task;

/* states.c */
cistern_error *csl_task_run(void *argument);
void csl_task_free(void *argument);
/* Gives the calling worker thread its Lua state, and takes it away. */
void csl_host_enter(csl_host *host);
void csl_host_leave(void);
void csl_task_state_close(csl_task_state *state);

/* events.c */
extern const char *const csl_worker_event_names[CSL_EVENT_TYPES + 1];
/* Queues the event if it has a hook. */
void csl_host_queue_event(csl_host *host, int type, const cistern_workers_event *event);
/* Pushes the oldest event's name and table and returns 2, or returns 0. */
int csl_host_push_event(lua_State *L, csl_host *host);
void csl_host_drop_events(csl_host *host);

#endif
