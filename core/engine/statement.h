/* A statement's start, and what may cut it short. It runs on the caller's thread: see sending.h and
 * completion.h. */
#ifndef CS_ENGINE_STATEMENT_H
#define CS_ENGINE_STATEMENT_H

#include "engine/caller.h"

/* It has its own copy of the request and of the view's client. With no `lease` it copies the settings too. */
cs_statement *cs_statement_new(const cs_call_type *type, cistern_pool *pool, cs_lease *lease,
                               const cistern_view *view, const cistern_request *request,
                               cistern_error **error);
/* Its call was woken: ends it if it has timed out, or if its connection has been revoked. */
void cs_statement_wake(cs_statement *statement, unsigned causes);

#endif
