/* JSON text as Lua values. */
#ifndef CSL_COMMON_JSON_H
#define CSL_COMMON_JSON_H

#include "common/compat.h"
#include "common/pace.h"

/* Names in the registry. A state that never encodes needs neither. */
#define CSL_JSON_ARRAY "cistern.json_array"   /* a metatable */
#define CSL_JSON_MEMORY "cistern.json_memory" /* see json.c */

/* A Lua function, from the text to its value. It raises if that is malformed. */
int csl_decode_json(lua_State *L);
/* The same, with another of the registry's metatables for arrays. */
int csl_decode_json_marking(lua_State *L, const char *array_mark);

enum {
    CSL_FEW_JSON_LEVELS = 16
};

typedef struct {
    bool is_array, unsorted, has_memo;
    int count;
    int remembered; /* of its members, once it has closed */
} csl_json_level;

/* For reading in slices. It may be moved between them. */
typedef struct {
    lua_State *L;
    csl_pace *pace;
    const char *start, *at, *end, *array_mark;
    enum {
        CSL_JSON_AT_START,
        CSL_JSON_AT_MEMBER,
        CSL_JSON_IN_STRING,
        CSL_JSON_AT_CLOSE
    } place;
    size_t string_length;
    csl_json_level *levels, few[CSL_FEW_JSON_LEVELS];
    int depth, capacity, key_count;
} csl_json_reader;

/* The text is terminated, and must outlast the reading. */
void csl_start_json(csl_json_reader *self, const char *text, size_t length, const char *array_mark);
/* Pushes the value; or the reason why it failed; or at a pause, what it needs on the stack to go on. */
csl_progress csl_read_json(lua_State *L, csl_json_reader *self, csl_pace *pace);

#endif
