/* Running a statement on the connection that it holds, on the caller's thread. */
#ifndef CS_ENGINE_STATEMENT_H
#define CS_ENGINE_STATEMENT_H

#include "engine/caller.h"

/* It has its own copy of the request and of the view's client. With no `lease` it copies the settings too. */
cs_statement *cs_statement_new(const cs_call_type *type, cistern_pool *pool, cs_lease *lease,
                               const cistern_view *view, const cistern_request *request,
                               cistern_error **error);
/* Copies what it needs of the pool, just before it is sent. */
void cs_statement_prepare_locked(cs_statement *statement);
void cs_statement_send(cs_statement *statement, cs_time now);
/* Its call was woken: ends it if it has timed out, or if its connection has been revoked. */
void cs_statement_wake(cs_statement *statement, unsigned causes);
/* Ends it, whether or not it was sent. */
void cs_statement_stop(cs_statement *statement, cistern_error *error);

#endif
