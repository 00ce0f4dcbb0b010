/* Waiting for a reply without going to sleep, while that keeps paying.
 *
 * With a server on the same machine, waking an idle core takes about as long as a quick statement.
 */
#ifndef CS_LOOP_EAGER_H
#define CS_LOOP_EAGER_H

#include <poll.h>

#include "base/time.h"

/* One thread's. It starts as zero. */
typedef struct {
    unsigned pause, pause_left; /* counted in waits */
} cs_eagerness;

/* As ppoll. It stays awake for a moment first, unless that has lately been in vain or another thread waits
 * too. */
int cs_poll_eagerly(cs_eagerness *eagerness, struct pollfd *fds, nfds_t count,
                    const struct timespec *timeout);

#endif
