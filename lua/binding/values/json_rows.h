/* A reply's rows as the JSON text that json_agg would write, in slices. */
#ifndef CSL_VALUES_JSON_ROWS_H
#define CSL_VALUES_JSON_ROWS_H

#include "binding/values/results.h"
#include "common/pace.h"

typedef struct csl_json_rows csl_json_rows;

/* The plans are those of json_text.h, by type, and are on top of the stack at `plans`. NULL without memory.
 */
csl_json_rows *csl_new_json_rows(const cistern_result *result, int plans, csl_shape shape);
void csl_free_json_rows(csl_json_rows *self);
/* As csl_push_rows. */
int csl_push_json_rows(lua_State *L, csl_json_rows *self, csl_pace pace, cistern_error **error);

#endif
