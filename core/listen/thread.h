/* A listener's thread. It owns one session, outside the pool's slots, and replaces it whenever it is lost. */
#ifndef CS_LISTEN_THREAD_H
#define CS_LISTEN_THREAD_H

#include "listen/state.h"

/* Starts it as one of the pool's addons, unless the pool has no room for another. */
bool cs_listener_start_locked(cistern_listener *listener, cistern_error **error);

#endif
