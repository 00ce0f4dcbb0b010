/* Lua values to parameters, and results to Lua values. */
#ifndef CSL_VALUES_H
#define CSL_VALUES_H

#include "binding/binding.h"
#include "common/numbers.h"

/* Names in the registry. */
#define CSL_JSON_ARRAY "cistern.json_array"   /* a metatable */
#define CSL_EMPTY_ARRAY "cistern.empty_array" /* another, for a table that is an array while it is empty */
#define CSL_JSON_MEMORY "cistern.json_memory" /* see json.c */

enum {
    CSL_FEW_PARAMS = 16
};

/* Room on the C stack for the usual case. */
typedef struct {
    cistern_param params[CSL_FEW_PARAMS];
    char numbers[CSL_FEW_PARAMS][CSL_NUMBER_SIZE];
    unsigned char forms[CSL_FEW_PARAMS];
} csl_few_params;

/* Both fill in the request's parameters, which point at values that they leave on the stack, and return NULL
 * or the reason for a refusal. The first reads the arguments from `first` on, and sets the count. The second
 * reads `rows * count` entries of a list. `forms` is given what csl_push_suspects needs. */
cistern_error *csl_read_params(lua_State *L, int first, csl_few_params *few, cistern_request *request,
                               const unsigned char **forms);
cistern_error *csl_read_param_list(lua_State *L, int list, cistern_request *request,
                                   const unsigned char **forms);
/* If the server may misread some parameters, depending on the types that it gives them, pushes a table with
 * what to check for each, and returns true. */
bool csl_push_suspects(lua_State *L, const cistern_request *request, const unsigned char *forms);

/* How a column's text becomes a value. A plan is one of these, a function, or for an array type the table
 * { its element's plan, its delimiter }. */
typedef enum {
    CSL_TEXT = 1,
    CSL_BOOLEAN,
    CSL_INTEGER,
    CSL_FLOAT,
    CSL_BYTEA
} csl_kind;

/* Pushes the value of terminated text under the plan at the absolute index `plan`. On failure it pushes a
 * message instead, and returns false. */
bool csl_push_value(lua_State *L, int plan, const char *text, size_t length);
void csl_push_simple(lua_State *L, csl_kind kind, const char *text, size_t length);

static inline bool csl_needs_length(csl_kind kind) {
    return kind != CSL_BOOLEAN && kind != CSL_INTEGER && kind != CSL_FLOAT;
}

typedef enum {
    CSL_ONE,    /* the rows of all parts, as one result with the last part's tag */
    CSL_EACH,   /* a list with a result for each part */
    CSL_SPARSE, /* the same, but a NULL leaves the value of an earlier column with its name, as in pgmoon */
    CSL_TOTAL,  /* the sum of the rows affected */
    CSL_PARAMETERS, /* a list of a description's parameter types */
    CSL_COPIED      /* the COPY data as one string, and the rows affected once it has ended */
} csl_shape;

/* What the Lua layer adds to the OID of a type that is not built in, so that each database has its own. */
static inline int64_t csl_type_base(const cistern_result *result) {
    return (int64_t)(cistern_result_origin(result) & 0xFFFFF) << 32;
}

/* Pushes the result and returns how many values that is; or pushes false and a list of the types that `plans`
 * lacks; or sets `error`. */
int csl_push_result(lua_State *L, const cistern_result *result, int plans, bool arrays, csl_shape shape,
                    cistern_error **error);
/* For copying a result to another state. If the value at `index` is a result, the first pushes the two values
 * that describe its tag, columns and count. The second pops them, and makes the list below them a result. */
bool csl_push_result_fields(lua_State *L, int index);
void csl_set_result_fields(lua_State *L);
void csl_open_rows(lua_State *L);
void csl_open_json(lua_State *L);

#endif
