/* What a result has beside its rows: its tag, count and columns, and their types. */
#ifndef CSL_VALUES_RESULTS_H
#define CSL_VALUES_RESULTS_H

#include "binding/binding.h"

enum {
    CSL_MAX_COLUMNS = 1664,        /* PostgreSQL's own limit */
    CSL_FIRST_UNFIXED_TYPE = 10000 /* an OID from here on differs between databases */
};

/* The ways to read a reply. Only the first four can be JSON text. */
typedef enum {
    CSL_QUERY,    /* the rows of all parts, as one result with the last part's tag; or one array */
    CSL_STREAMED, /* the same, but in JSON each row is a text */
    CSL_EACH,     /* a list with a result or an array for each part */
    CSL_SCRIPT,   /* that list, and a second list of the last part's rows; or only the last part's array */
    CSL_ONE,      /* as CSL_QUERY, for cistern's own statements */
    CSL_SPARSE,   /* as CSL_EACH, but a NULL leaves the value of an earlier column with its name, as in pgmoon
                   */
    CSL_FILLED,   /* as CSL_EACH, but a NULL is the plans' field `null` */
    CSL_TOTAL,    /* the sum of the rows affected */
    CSL_PARAMETERS, /* a list of a description's parameter types */
    CSL_COPIED      /* the COPY data as one string, and the rows affected once it has ended */
} csl_shape;

/* What the Lua layer adds to the OID of a type that is not built in, so that each database has its own. */
static inline int64_t csl_type_base(const cistern_result *result) {
    return (int64_t)(cistern_result_origin(result) & 0xFFFFF) << 32;
}

static inline int64_t csl_type_key(const cistern_result *part, uint32_t type) {
    return type < CSL_FIRST_UNFIXED_TYPE ? type : csl_type_base(part) + type;
}

/* Pushes false and the set of the types in `result` and the parts after it. Returns 2. */
int csl_push_types(lua_State *L, const cistern_result *result);
/* Gives the list on top of the stack the fields of `part`. */
void csl_make_result(lua_State *L, const cistern_result *part);
/* For copying a result to another state. If the value at `index` is a result, the first pushes the two values
 * that describe its tag, columns and count. The second pops them, and makes the list below them a result. */
bool csl_push_result_fields(lua_State *L, int index);
void csl_set_result_fields(lua_State *L);

#endif
