/* Changing a pool's settings, and with them where it connects. New credentials are only a candidate until a
 * connect proves them, so wrong ones cost no connection. */
#ifndef CS_ENGINE_TARGETS_H
#define CS_ENGINE_TARGETS_H

#include "engine/state.h"

/* For a new pool, which no other thread has yet. */
bool cs_set_first_target(cistern_pool *pool, cistern_error **error);
/* See cistern_pool_configure. */
bool cs_configure(cistern_pool *pool, const cistern_options *options, cistern_error **error);
/* Before a connect: takes an edit of the service file as a change of the pool's settings. Returns why it
 * cannot be used, or NULL. */
cistern_error *cs_follow_files(cistern_pool *pool);
/* Has a connection opened to try any candidate, now and then. Returns when to call it again. */
cs_time cs_probe_candidate_locked(cistern_pool *pool, cs_time now);
/* Makes the candidate the pool's target, with its connect_timeout. */
void cs_adopt_candidate_locked(cistern_pool *pool);

#endif
