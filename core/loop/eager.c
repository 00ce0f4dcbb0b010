#include "loop/eager.h"

#include <stdatomic.h>
#include <stdbool.h>

#define AWAKE (80 * CS_MICROSECOND)

enum {
    LONGEST_PAUSE = 4096
};

/* A forked child may inherit a count that is too high, and then always sleeps. */
static atomic_int waiting_threads;

/* A distant server, slow statements and a machine with no core to spare all soon make the pauses long. */
static int poll_awake(cs_eagerness *eagerness, struct pollfd *fds, nfds_t count) {
    int ready = 0;
    cs_time until = cs_now() + AWAKE;
    bool is_in_time = true;
    while (ready == 0 && is_in_time) {
        ready = poll(fds, count, 0);
        is_in_time = cs_now() < until;
    }
    unsigned pause = is_in_time ? eagerness->pause / 2 : 4 * eagerness->pause + 1;
    eagerness->pause = pause < LONGEST_PAUSE ? pause : LONGEST_PAUSE;
    eagerness->pause_left = is_in_time ? 0 : eagerness->pause;
    return ready;
}

int cs_poll_eagerly(cs_eagerness *eagerness, struct pollfd *fds, nfds_t count,
                    const struct timespec *timeout) {
    bool is_alone = waiting_threads++ == 0;
    int ready = 0;
    if (eagerness->pause_left > 0)
        eagerness->pause_left--;
    else if (is_alone)
        ready = poll_awake(eagerness, fds, count);
    if (ready == 0)
        ready = ppoll(fds, count, timeout, NULL);
    waiting_threads--;
    return ready;
}
