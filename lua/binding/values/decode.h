/* One value, from the server's text. */
#ifndef CSL_VALUES_DECODE_H
#define CSL_VALUES_DECODE_H

#include "binding/binding.h"
#include "common/json.h"

/* In the registry, the metatable of a table that is an array while it is empty. */
#define CSL_EMPTY_ARRAY "cistern.empty_array"
/* Of a JSON array that becomes an object if it is given a key, which lua-cjson drops under its own mark. */
#define CSL_LOOSE_ARRAY "cistern.loose_array"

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

#endif
