/* Reads the server's lock waits, and follows them to the sessions that cause them. */
#ifndef CSL_RUNNER_BLOCKERS_H
#define CSL_RUNNER_BLOCKERS_H

#include "sandbox/locks.h"

/* Of a row of pg_stat_get_activity. After SET ROLE, the state of the login's own sessions is hidden too. */
#define CSL_MAY_WAIT_FOR_LOCK                                                                                \
    "(wait_event_type = 'Lock' or state is null and pg_catalog.pg_get_userbyid(usesysid) = session_user)"

typedef struct {
    int64_t all;
    int64_t ours; /* with this pool's application_name, in any process */
} csl_session_counts;

/* It blocks. Each statement is run with `view`. */
bool csl_read_locks(cistern_conn *conn, const cistern_view *view, csl_locks *locks,
                    csl_session_counts *sessions, cistern_error **error);

#endif
