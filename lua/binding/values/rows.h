/* A reply's rows as Lua tables, in slices. */
#ifndef CSL_VALUES_ROWS_H
#define CSL_VALUES_ROWS_H

#include "binding/values/decode.h"
#include "binding/values/results.h"

/* Where the reading has got to. It may be moved between slices. */
typedef struct {
    const cistern_result *result, *part;
    csl_shape shape;
    bool listed;
    int plans, null, twin; /* places on the stack; the last two are 0 for none */
    int list;              /* each column's name and then its plan lie above this; 0 between results */
    int results, rows, row, column, columns;
    bool in_row, in_value; /* at a pause */
    csl_decoder decoder;
    unsigned char kinds[CSL_MAX_COLUMNS]; /* a csl_kind for csl_push_simple, or 0 */
} csl_rows;

/* With `listed`, a row is a list. */
void csl_start_rows(lua_State *L, csl_rows *self, const cistern_result *result, int plans, bool listed,
                    csl_shape shape);
/* Pushes the result and returns how many values that is; or does as csl_push_types, if a type has no plan.
 * Returns 0 if it has set `error`, or else paused. */
int csl_push_rows(lua_State *L, csl_rows *self, csl_pace pace, cistern_error **error);

#endif
