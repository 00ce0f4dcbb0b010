/* The plan of an atomic, which lua/cistern/query/atomic.lua makes, as a request's steps. */
#ifndef CSL_VALUES_STEPS_H
#define CSL_VALUES_STEPS_H

#include "binding/binding.h"

/* Fills in the request's steps, which point at values that it leaves on the stack, and the options. On top it
 * leaves the steps' suspects by number, as csl_push_suspects gives them, or nil. Returns NULL or a refusal.
 */
cistern_error *csl_read_atomic(lua_State *L, int plan, cistern_request *request,
                               cistern_transaction *options);

#endif
