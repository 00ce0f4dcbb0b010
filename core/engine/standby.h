/* Moving back to a standby, under target_session_attrs=prefer-standby.
 *
 * While any connection has fallen back on a primary, one helper asks the other hosts now and then. Its
 * session has no slot, so that a silent host keeps nobody from connecting. No server gets more than the
 * pool's limit for it, since one of the pool's connections is elsewhere.
 */
#ifndef CS_ENGINE_STANDBY_H
#define CS_ENGINE_STANDBY_H

#include "engine/state.h"

/* A connection has fallen back on a primary. */
void cs_seek_standby_locked(cistern_pool *pool);

#endif
