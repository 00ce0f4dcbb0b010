/* What a policy decides. */
#ifndef CSL_SANDBOX_DECISION_H
#define CSL_SANDBOX_DECISION_H

#include "cistern.h"
#include "common/compat.h"

typedef struct {
    cistern_options *options; /* for cistern_pool_decide; NULL if the pool is to stay as it is */
    int min, max;             /* as in `options`, or CISTERN_KEEP */
    bool sets_clients;
    int workers_min, workers_max;   /* or CISTERN_KEEP */
    char reason[CISTERN_TEXT_SIZE]; /* empty if the script returned nothing */
} csl_decision;

#define CSL_NO_DECISION                                                                                      \
    ((csl_decision){                                                                                         \
        .min = CISTERN_KEEP, .max = CISTERN_KEEP, .workers_min = CISTERN_KEEP, .workers_max = CISTERN_KEEP})

/* For lua_pcall: takes an empty decision as a light userdata, and a script's result. It runs none of the
 * script's code, and raises if that is no decision. `options` is the caller's to free, either way. */
int csl_read_decision(lua_State *L);
/* Frees the error, and raises its message. */
void csl_refuse_decision(lua_State *L, cistern_error *error);
/* Pushes it as a script would write it, or false. */
void csl_push_decision(lua_State *L, const csl_decision *decision);

static inline bool csl_decides_workers(const csl_decision *decision) {
    return decision->workers_min != CISTERN_KEEP || decision->workers_max != CISTERN_KEEP;
}

#endif
