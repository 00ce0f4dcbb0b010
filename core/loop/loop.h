/* One loop for each calling thread: its busy sockets, its deadlines, and wake-ups from other threads.
 *
 * A host's event loop watches the one descriptor from cistern_loop_fd. A thread with no event loop waits in
 * cs_loop_turn. Everything here runs on the loop's own thread, unless it says otherwise.
 */
#ifndef CS_LOOP_LOOP_H
#define CS_LOOP_LOOP_H

#include "base/heap.h"
#include "base/list.h"
#include "base/time.h"
#include "cistern.h"

typedef struct cs_loop cs_loop;

enum {
    CS_SOURCE_POSTED = 1,
    CS_SOURCE_EXPIRED = 2,
    CS_SOURCE_SOCKET = 4
};

/* Something that the loop runs when it is posted, its deadline passes or its socket is ready. */
typedef struct cs_source {
    cs_loop *loop; /* NULL while it is in none */
    void (*run)(struct cs_source *source, unsigned causes);
    unsigned causes;
    cs_link ready;
    cs_link posted; /* the loop's posted_lock */
    cs_link watching;
    cs_time deadline;
    uint64_t turn; /* equal deadlines pass in the order in which they were set */
    cs_heap_node by_deadline;
    int fd;
    bool writing;
} cs_source;

/* Which loop's poller holds a socket. It starts as zero, and goes with the socket from thread to thread. */
typedef struct {
    cs_loop *loop;
} cs_polled;

/* This thread's loop, made on first use. */
cs_loop *cs_loop_current(cistern_error **error);
/* Runs whatever is due, after waiting for something if `block`. */
void cs_loop_turn(cs_loop *loop, bool block);
/* Runs the sources that this thread made ready. Every public function that can ready one ends with it. */
void cs_loop_run_ready(void);
/* A list that the loop keeps for its user: the connections on which this thread has room for more calls. */
cs_link *cs_loop_shareable(cs_loop *loop);

/* Whether it was called for `owner` since the loop's last turn. It may now and then take one owner for
 * another. */
bool cs_loop_mark(cs_loop *loop, const void *owner);

void cs_source_add(cs_loop *loop, cs_source *source, void (*run)(cs_source *, unsigned));
/* No other thread may still be able to post it. */
void cs_source_remove(cs_source *source);
/* Runs it in the loop's next turn, and so after whatever else the host's event loop has in hand. */
void cs_source_postpone(cs_source *source);
void cs_source_expire_at(cs_source *source, cs_time deadline);
/* Runs the source when `fd` gets input, or has room if `writing`. The first watch after a send may only
 * report new input; `again` also reports what is unread. Returns 0 or an errno value. */
int cs_source_watch(cs_source *source, int fd, cs_polled *polled, bool writing, bool again);
/* For whichever thread closes the socket. */
void cs_polled_clear(cs_polled *polled);

/* From any thread, which must know that the source stays in its loop meanwhile. It does no I/O: if it returns
 * a loop, pass that to cs_loop_wake once no lock is held. */
cs_loop *cs_source_post(cs_source *source);
void cs_loop_wake(cs_loop *loop);

#endif
