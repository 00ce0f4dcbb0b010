/* Starting threads, and waiting on the monotonic clock. */
#ifndef CS_BASE_THREAD_H
#define CS_BASE_THREAD_H

#include <errno.h>

#include "base/time.h"
#include "cistern.h"

/* Starts a detached one. */
static inline bool cs_thread_start(const char *name, void *(*run)(void *), void *argument,
                                   cistern_error **error) {
    pthread_t thread;
    if (!cistern_start_thread(&thread, name, 0, run, argument, error))
        return false;
    pthread_detach(thread);
    return true;
}

static inline void cs_cond_init(pthread_cond_t *cond) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* For a condition made by cs_cond_init. False once the deadline has passed. */
static inline bool cs_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, cs_time deadline) {
    if (deadline >= CS_NEVER)
        return pthread_cond_wait(cond, mutex) == 0;
    struct timespec until = cs_to_timespec(deadline);
    return pthread_cond_timedwait(cond, mutex, &until) != ETIMEDOUT;
}

#endif
