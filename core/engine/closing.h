/* The stages of a pool's close: it serves whom it has accepted, stops those left at the deadline, and ends.
 */
#ifndef CS_ENGINE_CLOSING_H
#define CS_ENGINE_CLOSING_H

#include "engine/state.h"

/* The pool's `control` is held too. */
void cs_begin_close_locked(cistern_pool *pool, cs_time deadline);
void cs_force_close_locked(cistern_pool *pool, cs_time now);
/* Ends a closing pool if nothing is left to wait for. */
void cs_follow_close_locked(cistern_pool *pool);
/* Has the pool keep a connection for housekeeping while that may need one. It must follow the coming or going
 * of an addon that does. */
void cs_update_linger_locked(cistern_pool *pool);
/* See CISTERN_LOOKS_UP_TYPES. */
void cs_count_lookups_locked(cistern_pool *pool, int change);

#endif
