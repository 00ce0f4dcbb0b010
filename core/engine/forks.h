/* What a fork does to pools. The child forgets its parent's connections and threads, and starts afresh. */
#ifndef CS_ENGINE_FORKS_H
#define CS_ENGINE_FORKS_H

#include "engine/state.h"

/* Sets what belongs to one process, in a new pool and in a forked child's. */
void cs_reset_process_state(cistern_pool *pool);
/* A seed for the logic that no other pool or process has. */
uint64_t cs_fresh_seed(const cistern_pool *pool);

#endif
