/* A pool's life: it is made, started in each process that uses it, and closed. */
#ifndef CS_ENGINE_LIFECYCLE_H
#define CS_ENGINE_LIFECYCLE_H

#include "engine/state.h"

/* See cistern_pool_new. `primary` is NULL but for a replica's pool. */
cistern_pool *cs_engine_new(const cistern_options *options, const cs_engine_hooks *hooks, cs_target *primary,
                            cistern_error **error);
void cs_begin_close(cistern_pool *pool, cs_time deadline);

#endif
