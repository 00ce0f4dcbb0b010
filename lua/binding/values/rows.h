/* Results as Lua tables. */
#ifndef CSL_VALUES_ROWS_H
#define CSL_VALUES_ROWS_H

#include "binding/values/decode.h"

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

#endif
