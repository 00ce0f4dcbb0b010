/* Starting threads, and waiting on the monotonic clock. */
#ifndef CS_BASE_THREAD_H
#define CS_BASE_THREAD_H

#include <pthread.h>

#include "base/time.h"
#include "cistern.h"

/* The thread takes no signal that the host's own loop is waiting for. `name` is a string constant of
 * at most 15 bytes. */
bool cs_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                     cistern_error **error);
/* The same with a stack of `stack_size` bytes, or the default one for 0. */
bool cs_thread_start_sized(pthread_t *thread, const char *name, size_t stack_size, void *(*run)(void *),
                           void *argument, cistern_error **error);
void cs_cond_init(pthread_cond_t *cond);
/* For a condition made by cs_cond_init. False once the deadline has passed. */
bool cs_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, cs_time deadline);

/* What each of these threads does last. It is set before any has started. */
void cs_thread_set_last_call(void (*call)(void));

#endif
