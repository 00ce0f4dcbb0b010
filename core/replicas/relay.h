/* What the watcher passes between the primary's pool and a replica's. It holds no lock. */
#ifndef CS_REPLICAS_RELAY_H
#define CS_REPLICAS_RELAY_H

#include "replicas/replicas.h"

/* Of one pool that borrows the primary's credentials. It starts as zero. */
typedef struct {
    uint64_t fetch;  /* that it waits for, or 0 */
    cs_login *given; /* the primary's, as of the last */
} cs_loan;

/* The policy's decisions hold for it too, but for the sizes: it has those that name it. */
void cs_relay_decisions(cistern_pool *pool, const cs_replica *replica, size_t index);
/* Under a budget it has an even share of the total, since the primary's demand says nothing of its own. */
void cs_relay_budget(cistern_pool *pool, const cs_replica *replica);
void cs_relay_login(cistern_pool *pool, cistern_pool *borrower, cs_loan *loan);
/* Those that are about callers reach the primary's subscribers, with the field `replica`. */
void cs_relay_events(cistern_pool *pool, const cs_replica *replica, cistern_events *events);

#endif
