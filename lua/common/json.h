/* JSON text as Lua values. */
#ifndef CSL_COMMON_JSON_H
#define CSL_COMMON_JSON_H

#include "common/compat.h"

/* Names in the registry. A state that never encodes needs neither. */
#define CSL_JSON_ARRAY "cistern.json_array"   /* a metatable */
#define CSL_JSON_MEMORY "cistern.json_memory" /* see json.c */

/* A Lua function, from the text to its value. It raises if that is malformed. */
int csl_decode_json(lua_State *L);
/* The same, with another of the registry's metatables for arrays. */
int csl_decode_json_marking(lua_State *L, const char *array_mark);

#endif
