/* The `pipeline` option: quick statements from one thread wait behind each other on one connection. */
#ifndef CS_ENGINE_SHARING_H
#define CS_ENGINE_SHARING_H

#include "engine/caller.h"

/* What its waiter must have to share a connection, or NULL if it may not. */
const void *cs_share_key_locked(const cs_statement *statement);
/* A caller with such a key has been queued: fills the emptiest connection that its thread is using. */
void cs_offer_sharing_locked(const cs_caller *caller, cs_time now);
/* Lets as many waiters join a connection as it has room for. */
void cs_gather_sharers_locked(cs_connection *connection, cs_time now);

#endif
