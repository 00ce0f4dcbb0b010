/* One loop for each calling thread: its busy sockets, its deadlines, and wake-ups from other threads.
 *
 * A host's event loop watches the one descriptor from cistern_loop_fd. A thread with no event loop waits in
 * cs_loop_turn. Everything here runs on the loop's own thread, except cs_task_post and cs_loop_wake.
 */
#ifndef CS_LOOP_LOOP_H
#define CS_LOOP_LOOP_H

#include "base/heap.h"
#include "base/list.h"
#include "base/time.h"
#include "cistern.h"

typedef struct cs_loop cs_loop;

enum {
    CS_TASK_POSTED = 1,
    CS_TASK_EXPIRED = 2,
    CS_TASK_SOCKET = 4
};

typedef struct cs_task {
    cs_loop *loop; /* NULL while it is in none */
    void (*run)(struct cs_task *task, unsigned causes);
    unsigned causes;
    cs_link ready;
    cs_link posted; /* the loop's inbox lock */
    cs_link watching;
    cs_time deadline;
    cs_heap_node by_deadline;
    int fd;
    bool writing;
} cs_task;

/* This thread's loop, made on first use. */
cs_loop *cs_loop_current(cistern_error **error);
/* Runs whatever is due, after waiting for something if `block`. */
void cs_loop_turn(cs_loop *loop, bool block);
/* Runs the tasks that this thread made ready. Every public function that can ready one ends with it. */
void cs_loop_run_ready(void);
/* A list that the loop keeps for its user: the connections on which this thread has room for more calls. */
cs_link *cs_loop_shareable(cs_loop *loop);

void cs_task_add(cs_loop *loop, cs_task *task, void (*run)(cs_task *, unsigned));
/* No other thread may still be able to post it. */
void cs_task_remove(cs_task *task);
void cs_task_expire_at(cs_task *task, cs_time deadline);
/* Runs the task when `fd` gets input, or has room if `writing`. `serial` tells sockets with the same number
 * apart. The first watch after a send may only report new input; `again` also reports what is unread.
 * Returns 0 or an errno value. */
int cs_task_watch(cs_task *task, int fd, uint64_t serial, bool writing, bool again);

/* From any thread, which must know that the task stays in its loop meanwhile. It does no I/O: if it returns
 * a loop, pass that to cs_loop_wake once no lock is held. */
cs_loop *cs_task_post(cs_task *task);
void cs_loop_wake(cs_loop *loop);

#endif
