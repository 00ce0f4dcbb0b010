/* Sending statements on the connection that they hold, and following its socket, on the caller's thread. */
#ifndef CS_ENGINE_SENDING_H
#define CS_ENGINE_SENDING_H

#include "engine/caller.h"

/* When one that was sent runs out of time. */
static inline cs_time cs_statement_due(const cs_statement *statement) {
    return cs_earlier(cs_after(statement->sent_at, statement->query_timeout), statement->caller.deadline);
}

/* Of the only one on its connection. If it `may_wait`, others that are about to call can go with it. */
void cs_statement_send(cs_statement *statement, bool may_wait, cs_time now);
/* For one whose upload is over. */
void cs_statement_follow_upload(cs_statement *statement);
/* Some have boarded it. They leave at once, or if they `may_wait` and there is room, at the loop's next turn.
 */
void cs_schedule_departure(cs_connection *connection, bool may_wait);

#endif
