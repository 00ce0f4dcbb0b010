/* Lua values as a request's parameters. */
#ifndef CSL_VALUES_PARAMS_H
#define CSL_VALUES_PARAMS_H

#include "binding/binding.h"
#include "common/numbers.h"

enum {
    CSL_FEW_PARAMS = 16
};

/* Where parameters are read to. It needs no setting up. */
typedef struct {
    cistern_param *params;
    char (*numbers)[CSL_NUMBER_SIZE];
    unsigned char *forms; /* one for each column */
    /* Room on the C stack for the usual case. */
    cistern_param few_params[CSL_FEW_PARAMS];
    char few_numbers[CSL_FEW_PARAMS][CSL_NUMBER_SIZE];
    unsigned char few_forms[CSL_FEW_PARAMS];
} csl_params;

/* Fills in the request from the arguments from `first` on, which for a batch are a list of all values, the
 * number of rows and their width. It points at values that it leaves on the stack. Returns NULL or a refusal.
 */
cistern_error *csl_read_params(lua_State *L, int first, cistern_request *request, csl_params *room);
/* The same from `request->count` values of a list, from its index `first`. */
cistern_error *csl_read_listed_params(lua_State *L, int list, int first, cistern_request *request,
                                      csl_params *room);
/* If the server may misread some parameters, depending on the types that it gives them, pushes a table with
 * what to check for each, and returns true. */
bool csl_push_suspects(lua_State *L, const cistern_request *request, const csl_params *room);

#endif
