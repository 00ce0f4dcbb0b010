/* The first and last steps of any session of a pool, whether or not it has a slot. They block. */
#ifndef CS_ENGINE_SESSIONS_H
#define CS_ENGINE_SESSIONS_H

#include "engine/state.h"
#include "pg/blocking.h"

/* connect_timeout from now, or until the pool stops. */
cs_patience cs_connect_patience_locked(const cistern_pool *pool);
/* Runs init_sql on a session that has just logged in. */
bool cs_start_session(cistern_pool *pool, cs_session *session, cs_patience patience, cistern_error **error);
/* Counts and shows a failure to connect that the pool has a way around. */
void cs_report_setback_locked(cistern_pool *pool, const char *message);
/* Interrupts and closes a session. A backend that may live on becomes an orphan. */
void cs_end_session(cistern_pool *pool, cs_session *session, const cs_backend *backend);
/* Terminates some of those, through a session that works. */
void cs_end_orphans(cistern_pool *pool, cs_session *session, cs_patience patience);

#endif
