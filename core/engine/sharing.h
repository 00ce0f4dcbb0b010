/* Which statements from one thread go on one connection at once.
 *
 * A group is plain reads that leave together and return together. It forms on a connection that has nothing
 * else. With `pipeline`, any quick statement may also wait behind others, if there is no connection for it.
 *
 * Those that join a connection have boarded it: the connection's own source sends them.
 */
#ifndef CS_ENGINE_SHARING_H
#define CS_ENGINE_SHARING_H

#include "engine/caller.h"

enum {
    CS_LARGEST_GROUP = 64
};

/* How long a group may take before its reads are sent again, each by itself: one may be stuck, on a lock say.
 */
static inline cs_time cs_group_patience(const cs_connection *connection) {
    return 100 * CS_MILLISECOND + 2 * cs_session_round_trip(connection->session);
}

/* Tells its waiter what it may share, before that asks for a connection. */
void cs_plan_sharing_locked(cs_statement *statement, cs_time now);
/* Whether a statement that holds `connection`, or is about to, could be in a group on it. */
bool cs_may_group(cs_connection *connection, cs_statement *statement, cs_time now);
/* For the first on a connection. */
void cs_open_group(cs_connection *connection, cs_statement *statement, cs_time now);
void cs_board(cs_statement *statement);
/* A caller that may share has been queued: fills a connection that its thread is using. That is returned if
 * any boarded it. */
cs_connection *cs_offer_sharing_locked(const cs_caller *caller, cs_time now);
/* Lets as many waiters board a connection as it has room for. False if none did. */
bool cs_gather_sharers_locked(cs_connection *connection, cs_time now);
/* Whether its group has room for another like those in it. */
bool cs_group_has_room(const cs_connection *connection);

#endif
