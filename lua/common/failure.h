/* An error of the core, as Lua's results. */
#ifndef CSL_COMMON_FAILURE_H
#define CSL_COMMON_FAILURE_H

#include "cistern.h"
#include "common/compat.h"

/* Pushes `true` and returns 1 if `error` is NULL. Otherwise it is csl_push_failure. */
int csl_push_outcome(lua_State *L, cistern_error *error);
/* Pushes `nil, message, code, details`, frees the error, and returns 4. */
int csl_push_failure(lua_State *L, cistern_error *error);

#endif
