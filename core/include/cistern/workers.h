/* The worker thread pool. */
#ifndef CISTERN_WORKERS_H
#define CISTERN_WORKERS_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Worker pools and futures may be used from any thread. In a forked child a pool starts again, empty, and
 * the futures that were not done at the fork read as cancelled: their tasks belong to the parent. */
typedef struct cistern_workers cistern_workers;
typedef struct cistern_future cistern_future;

typedef enum cistern_preset {
    CISTERN_PRESET_DEFAULT, /* from no thread up to 2 x CPUs + 2 */
    CISTERN_PRESET_SINGLE,  /* one thread, which no policy changes, so tasks run in strict order */
    CISTERN_PRESET_FIXED,   /* always 2 x CPUs + 2 threads */
    CISTERN_PRESET_CACHED   /* from no thread up to 1,024 */
} cistern_preset;

typedef enum cistern_order {
    CISTERN_FIFO,
    CISTERN_LIFO,
    CISTERN_PRIORITY /* the highest first; equals in the order they came */
} cistern_order;

typedef enum cistern_on_full {
    CISTERN_REJECT,      /* fail with CISTERN_OVERLOADED */
    CISTERN_WAIT,        /* wait for room for `submit_timeout`, then fail with CISTERN_TIMEOUT */
    CISTERN_CALLER_RUNS, /* run the task on the submitting thread */
    CISTERN_DROP_OLDEST  /* cancel the task that has been queued longest */
} cistern_on_full;

/* Every field counts, zero included: start from cistern_workers_preset or cistern_workers_configured. */
typedef struct cistern_workers_settings {
    size_t size;
    int min, max;
    int limit;         /* the ceiling that no policy passes; `max` if that is higher */
    int queue;         /* how many tasks may wait once `max` threads are busy */
    double keep_alive; /* how long a thread above `min` stays idle */
    double submit_timeout;
    cistern_order order;
    cistern_on_full on_full;
} cistern_workers_settings;

typedef enum cistern_workers_event_type {
    CISTERN_WORKERS_THREAD_START, /* on the new thread, before its first task */
    CISTERN_WORKERS_THREAD_STOP,  /* on that thread, after its last */
    CISTERN_WORKERS_TASK_START,   /* on the task's thread */
    CISTERN_WORKERS_TASK_END,     /* on the task's thread, before its future is done */
    CISTERN_WORKERS_REJECTED,
    CISTERN_WORKERS_RESIZE
} cistern_workers_event_type;

typedef struct cistern_workers_event {
    size_t size;
    cistern_workers_event_type type;
    void *argument;             /* the task's */
    const cistern_error *error; /* why the task failed or was rejected */
    double wait, run;           /* the task's time in the queue, and running */
    int min, max;               /* after a resize */
    const char *reason;         /* of a resize, or of a thread's stop */
} cistern_workers_event;

/* `event` runs on the thread where the event happened, with no lock held. */
typedef struct cistern_workers_hooks {
    size_t size;
    void *context;
    uint32_t mask; /* bit `1 << type` selects a type */
    void (*event)(void *context, const cistern_workers_event *event);
    void (*release)(void *context); /* the pool is being freed; not called if making it fails */
} cistern_workers_hooks;

/* Fills in the settings, whose `size` must be set. */
CISTERN_API void cistern_workers_preset(cistern_preset preset, cistern_workers_settings *settings);
/* Starts `min` threads. `settings` and `hooks` may be NULL. Under cistern_defer_threads it starts none: a
 * task then runs on the submitting thread, and a scheduled one is refused. */
CISTERN_API cistern_workers *cistern_workers_new(const char *name, const cistern_workers_settings *settings,
                                                 const cistern_workers_hooks *hooks, cistern_error **error);
CISTERN_API cistern_workers *cistern_workers_ref(cistern_workers *workers);
/* Never waits. Dropping the last reference is cistern_workers_shutdown with no grace. */
CISTERN_API void cistern_workers_unref(cistern_workers *workers);
CISTERN_API const char *cistern_workers_name(const cistern_workers *workers);
/* Starts `min` threads in a forked child. Submitting a task does the same. */
CISTERN_API bool cistern_workers_start(cistern_workers *workers, cistern_error **error);
/* Replaces the mask of the pool's hooks. */
CISTERN_API void cistern_workers_select(cistern_workers *workers, uint32_t mask);
/* The settings without any policy's decision. Set `size` first. */
CISTERN_API void cistern_workers_configured(cistern_workers *workers, cistern_workers_settings *settings);
/* Applies all of the settings or none. A surplus thread leaves after its task; no queued task is dropped. */
CISTERN_API bool cistern_workers_configure(cistern_workers *workers, const cistern_workers_settings *settings,
                                           cistern_error **error);

#define CISTERN_KEEP (-1)     /* leaves a size as it is */
#define CISTERN_WITHDRAW (-2) /* returns a size to its configured value */

/* A policy's decision: outranks the configuration, and is clamped to `limit`. */
CISTERN_API bool cistern_workers_decide(cistern_workers *workers, int min, int max, const char *reason,
                                        cistern_error **error);

typedef struct cistern_task {
    size_t size;
    /* Returns NULL, or an error that the future takes over. An error also ends a repeating task. */
    cistern_error *(*run)(void *argument);
    void *argument;
    /* May be NULL. Runs once the task has ended and its future is freed; never if the task was refused. */
    void (*release)(void *argument);
    int priority;
    /* The submitter is an event loop: CISTERN_WAIT and CISTERN_CALLER_RUNS reject instead. */
    bool in_loop;
    /* A schedule: the first run comes `after` this long. With `every`, runs start at that rate, and those
     * that a slow run covered are skipped. With `delay`, each starts that long after the last one ended. */
    double after, every, delay;
} cistern_task;

/* The caller owns one reference to the future. */
CISTERN_API cistern_future *cistern_workers_submit(cistern_workers *workers, const cistern_task *task,
                                                   cistern_error **error);
/* The same, for a caller that wants no future. */
CISTERN_API bool cistern_workers_execute(cistern_workers *workers, const cistern_task *task,
                                         cistern_error **error);
/* cistern_workers_submit for an event loop, which waits in its own way. Where CISTERN_WAIT would block, it
 * returns the future at once, and sets `admission` to another that is done when the task is let in or
 * refused. Wait for that, up to `submit_timeout`, then call cistern_workers_end_offer. Otherwise it is NULL.
 */
CISTERN_API cistern_future *cistern_workers_offer(cistern_workers *workers, const cistern_task *task,
                                                  cistern_future **admission, cistern_error **error);
/* Ends the wait for room, and frees the admission. False if the task was not let in: the future then stands
 * for nothing, and only has to be dropped. */
CISTERN_API bool cistern_workers_end_offer(cistern_workers *workers, cistern_future *future,
                                           cistern_error **error);
/* Inside a task: whether a cancel or an immediate shutdown has asked it to stop. */
CISTERN_API bool cistern_task_stopping(void);

/* Refuses new tasks and lets the accepted ones finish. Repeating tasks are cancelled, as are delayed ones
 * that are not due within `grace`. Never waits. */
CISTERN_API void cistern_workers_shutdown(cistern_workers *workers, double grace);
/* Refuses new tasks, asks the running ones to stop and cancels the rest. `dropped` may be NULL; it is given
 * each task that never ran, and may take a reference. Returns how many those were. Never waits. */
CISTERN_API size_t cistern_workers_shutdown_now(cistern_workers *workers,
                                                void (*dropped)(void *context, cistern_future *future),
                                                void *context);
/* A new reference to a future that is done once the pool is shut down and its last thread has left. */
CISTERN_API cistern_future *cistern_workers_ended(cistern_workers *workers, cistern_error **error);
/* Waits for that end. Fails with CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_workers_wait(cistern_workers *workers, double timeout, cistern_error **error);

typedef struct cistern_workers_stats {
    size_t size;
    /* Gauges. threads = active + idle. */
    int64_t min, max, limit, queue, threads, active, idle, queued, scheduled, peak_threads;
    bool is_closed;
    /* Counters. `completed` and `failed` count runs, so a repeating task adds one each time. */
    uint64_t submitted, completed, failed, cancelled, rejected, caller_ran, threads_started, thread_errors;
    double oldest_wait;
    cistern_histogram wait, run;
} cistern_workers_stats;

/* Set `size` first. */
CISTERN_API void cistern_workers_read_stats(cistern_workers *workers, cistern_workers_stats *stats);

CISTERN_API cistern_future *cistern_future_ref(cistern_future *future);
/* Dropping a future does not cancel its task. */
CISTERN_API void cistern_future_unref(cistern_future *future);
/* The task's argument, which is also where a task leaves its result. */
CISTERN_API void *cistern_future_argument(const cistern_future *future);
CISTERN_API bool cistern_future_done(const cistern_future *future);
/* True if the task succeeded. Otherwise gives a copy of its error, or CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_future_wait(cistern_future *future, double timeout, cistern_error **error);
/* True once all are done, however they ended. Fails with CISTERN_PENDING at the timeout. */
CISTERN_API bool cistern_future_wait_all(cistern_future *const *futures, size_t count, double timeout,
                                         cistern_error **error);
/* The same for the first to be done, whose position goes to `index`. */
CISTERN_API bool cistern_future_wait_any(cistern_future *const *futures, size_t count, double timeout,
                                         size_t *index, cistern_error **error);
/* True if this call kept the task from starting, or from repeating: the future then ends with
 * CISTERN_CANCELLED. A running task is asked to stop, and ends as it chooses. */
CISTERN_API bool cistern_future_cancel(cistern_future *future);
/* Calls `notify` once, with no lock held: on the thread that ends the future, or at once if it is done. */
CISTERN_API bool cistern_future_watch(cistern_future *future, void (*notify)(void *context), void *context,
                                      cistern_error **error);
/* True if that call was withdrawn. False if it has been made, or is about to be. */
CISTERN_API bool cistern_future_unwatch(cistern_future *future, void (*notify)(void *context), void *context);

#ifdef __cplusplus
}
#endif

#endif
