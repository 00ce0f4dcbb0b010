/* Reading a running pool. */
#ifndef CS_ENGINE_INSPECT_H
#define CS_ENGINE_INSPECT_H

#include "engine/state.h"

/* Fills a whole struct. */
void cs_stats_locked(cistern_pool *pool, cistern_stats *stats, cs_time now);

#endif
