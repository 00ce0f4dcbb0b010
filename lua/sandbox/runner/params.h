/* The layers of a policy's parameters, each outranking the one before. */
#ifndef CSL_RUNNER_PARAMS_H
#define CSL_RUNNER_PARAMS_H

#include <stdlib.h>

/* Any may be NULL. */
typedef struct {
    char *configured;     /* a Lua table constructor */
    char *fleet, *server; /* JSON objects */
} csl_params;

static inline void csl_params_clear(csl_params *params) {
    free(params->configured);
    free(params->fleet);
    free(params->server);
    *params = (csl_params){0};
}

#endif
