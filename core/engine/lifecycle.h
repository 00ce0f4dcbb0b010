/* A pool's life: it is made, started in each process that uses it, and closed. */
#ifndef CS_ENGINE_LIFECYCLE_H
#define CS_ENGINE_LIFECYCLE_H

#include "engine/state.h"

/* See cistern_pool_new. `follow_settings_locked` starts the addons that the settings ask for, and tells
 * those that are no longer wanted. It runs as the pool starts and at each tick, and returns when it needs
 * another. */
cistern_pool *cs_engine_new(const cistern_options *options, cs_time (*follow_settings_locked)(cistern_pool *),
                            cistern_error **error);
void cs_begin_close(cistern_pool *pool, cs_time deadline);

#endif
