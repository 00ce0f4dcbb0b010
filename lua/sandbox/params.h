/* Makes `s.params` from its layers. A value that was set is left out unless it has the configured one's type.
 */
#ifndef CSL_SANDBOX_PARAMS_H
#define CSL_SANDBOX_PARAMS_H

#include "sandbox/sandbox.h"

/* Compiles the configured table constructor and decodes the JSON objects. Each may be NULL. */
void csl_params_prepare(lua_State *L, const char *literal, const char *fleet, const char *server);
/* Once after that, and under the limits of a script, since the constructor could loop as well. */
void csl_params_push(lua_State *L);

typedef struct {
    const char *configured, *fleet, *server;
    /* Or NULL. It is given each string and number within a value, at any depth. */
    void (*visit)(void *context, const char *text, bool is_key);
    void *context;
    char misfit[2 * CISTERN_TEXT_SIZE]; /* gets why a value is left out, or stays empty */
} csl_params_survey;

/* Evaluates them in a sandbox of their own. Fails unless the configured ones are a table. */
bool csl_params_evaluate(csl_params_survey *survey, cistern_error **error);

#endif
