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
 * { its element's plan, its delimiter, the value for NULL if not the usual, a metatable if any }.
 *
 * A function that has much to do may return `core.unfinished` and another function, to be called in its
 * place.
 */
typedef enum {
    CSL_TEXT = 1,
    CSL_BOOLEAN,
    CSL_INTEGER,
    CSL_FLOAT,
    CSL_BYTEA
} csl_kind;

enum {
    CSL_MAX_DIMENSIONS = 6, /* PostgreSQL's own limit */
    CSL_SMALL_VALUE = 512,
    CSL_DECODER_SLOTS = 32 /* of Lua's stack */
};

/* Where the decoding of a value has got to. It may be moved between slices. */
typedef struct {
    csl_pace pace;
    bool in_scalar, in_array; /* at a pause */
    union {
        csl_json_reader json;
        struct {
            size_t at, size;
        } bytea;
    };
    struct {
        const char *at;
        enum {
            CSL_BETWEEN_ELEMENTS,
            CSL_COPYING_ELEMENT,
            CSL_DECODING_ELEMENT
        } place;
        bool quoted;
        size_t element_length;
        int base, depth, counts[CSL_MAX_DIMENSIONS];
    } array;
} csl_decoder;

static inline void csl_start_decoder(csl_decoder *decoder, csl_pace pace) {
    decoder->pace = pace;
    decoder->in_scalar = decoder->in_array = false;
}

/* Pushes the value of terminated text under the plan at the absolute index `plan`. On failure it pushes a
 * message instead. */
csl_progress csl_push_value(lua_State *L, csl_decoder *self, int plan, const char *text, size_t length);
/* For any kind but bytea. */
void csl_push_simple(lua_State *L, csl_kind kind, const char *text, size_t length);
/* A Lua function: as csl_decode_json, with CSL_LOOSE_ARRAY. */
int csl_decode_json_loosely(lua_State *L);

static inline bool csl_needs_length(csl_kind kind) {
    return kind != CSL_BOOLEAN && kind != CSL_INTEGER && kind != CSL_FLOAT;
}

#endif
