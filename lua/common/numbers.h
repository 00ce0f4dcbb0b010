/* Numbers to and from PostgreSQL's text, exactly, and whatever the locale. */
#ifndef CSL_COMMON_NUMBERS_H
#define CSL_COMMON_NUMBERS_H

#include "common/compat.h"

enum {
    CSL_NUMBER_SIZE = 32
};

/* Writes the number at `index`, with a terminator, and returns its length. */
size_t csl_format_number(lua_State *L, int index, char out[CSL_NUMBER_SIZE]);
double csl_parse_number(const char *text);
/* Takes digits with an optional minus. False, and nothing is pushed, unless this Lua has that integer
 * exactly. */
bool csl_push_integer(lua_State *L, const char *text, size_t length);

#endif
