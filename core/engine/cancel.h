/* Cancelling what a session is running. Both functions block, and end by the deadline. */
#ifndef CS_ENGINE_CANCEL_H
#define CS_ENGINE_CANCEL_H

#include "engine/state.h"
#include "pg/blocking.h"

/* How long a session is given to go, when nobody will use it again. */
#define CS_CLOSE_PATIENCE CS_SECOND

/* Sends one request. True once the server has acted on it. */
bool cs_request_cancel(cistern_pool *pool, cs_session *session, cs_time deadline);
/* Sends them until the statement ends, if there is one. True if the session is then idle, with no cancel on
 * its way. */
bool cs_interrupt(cistern_pool *pool, cs_session *session, cs_time deadline);

#endif
