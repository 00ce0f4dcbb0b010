/* The parts of a session's life that block, for helper threads. Each ends by its deadline. */
#ifndef CS_PG_BLOCKING_H
#define CS_PG_BLOCKING_H

#include "pg/login.h"
#include "pg/session.h"
#include "pg/target.h"

typedef struct {
    cs_time deadline;
    int stop; /* a descriptor that ends the wait when it is readable, or -1 */
} cs_patience;

/* Sleeps. False if `stop` became readable first. */
bool cs_sleep(int stop, cs_time duration);

/* Only a name lookup can outlast the deadline. `login` may be NULL. */
cs_session *cs_session_connect(cs_target *target, cs_login *login, cs_patience patience,
                               cistern_error **error);
/* The same, with no second choice: a standby, or a primary, that is not among the bits of `skipped`. */
cs_session *cs_session_connect_only(cs_target *target, cs_login *login, bool standby, uint32_t skipped,
                                    cs_patience patience, cistern_error **error);
/* cs_session_initialise, after the target's settings if a pooler kept them from the server. */
bool cs_session_start(cs_session *session, const char *init_sql, cs_patience patience, cistern_error **error);
/* Runs a job to its end. If time runs out, the session is broken. */
void cs_session_run(cs_session *session, cs_pg_job *job, const cs_session_limits *limits,
                    cs_patience patience);
/* Submits a job, and returns once all of it has been sent, or it is in `ended`. It has no deadline: to stop
 * it, shut the socket down. */
void cs_session_upload(cs_session *session, cs_pg_job *job, const cs_session_limits *limits, cs_link *ended);
/* Waits for everything in flight. False if time runs out first, or the session breaks. */
bool cs_session_await(cs_session *session, cs_patience patience);
/* Runs a script as it is, with no set-up and no cleaning. */
cistern_result *cs_session_ask(cs_session *session, const char *sql, cs_patience patience,
                               cistern_error **error);
/* The same, for its effect. */
bool cs_session_execute(cs_session *session, const char *sql, cs_patience patience, cistern_error **error);
/* False, and the session is broken, unless the server answers. */
bool cs_session_ping(cs_session *session, cs_patience patience);
/* Reads and drops what is in flight. True once nothing is, and the session is still whole. */
bool cs_session_drain(cs_session *session, cs_patience patience);
/* Whether the backend that answers is the one that libpq logged in to. */
bool cs_session_is_direct(cs_session *session, cs_patience patience);
/* Finds out what the session is connected to, runs `init_sql` (or NULL), and notes how to get back to the
 * state that results. */
bool cs_session_initialise(cs_session *session, const char *init_sql, cs_patience patience,
                           cistern_error **error);
/* Rolls back, and cleans if there is need. With `discard` it always does, and the statement cache goes too.
 */
bool cs_session_reset(cs_session *session, bool discard, cs_patience patience);
/* Puts a statement in the cache without running it. One that the server refuses is skipped. */
void cs_session_warm(cs_session *session, const char *sql, const cs_session_limits *limits,
                     cs_patience patience);
/* Closes and frees the session. True if the server's end closed too, so that the backend is gone. */
bool cs_session_close(cs_session *session, cs_patience patience);

/* A cancel request can block with no deadline, so it is made here and sent from any other thread. */
typedef struct cs_cancel cs_cancel;

cs_cancel *cs_cancel_new(cs_session *session);
/* True once the server has acted on it, so that it cannot hit a later statement. */
bool cs_cancel_send(cs_cancel *cancel);
void cs_cancel_free(cs_cancel *cancel);

#endif
