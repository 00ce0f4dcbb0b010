/* Leases that lie unused: reporting them, and taking them back.
 *
 * One that holds a session's advisory lock, as an elected leader does, is at work without any statement, and
 * would not learn of the loss. The pool's own max_hold leaves it alone. A function can take such a lock
 * unseen, so the server is asked.
 */
#ifndef CS_ENGINE_LEAKS_H
#define CS_ENGINE_LEAKS_H

#include "engine/lease.h"
#include "pg/blocking.h"

void cs_report_leak_locked(cs_lease *lease, const char *reason, bool reclaimed, cs_time now);
/* For how long the lease may lie unused before it is taken back. */
cs_time cs_hold_limit_locked(const cs_lease *lease);
/* Returns when to patrol again. */
cs_time cs_patrol_leases_locked(cistern_pool *pool, cs_time now);
/* On a helper thread. */
void cs_inquire_locks(cs_connection *connection, cs_patience patience);

#endif
