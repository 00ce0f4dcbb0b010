/* Which values mean the same through a parameter's old type as they would through a column's new one. */
#ifndef CS_PG_COERCION_H
#define CS_PG_COERCION_H

#include <stdbool.h>
#include <stdint.h>

enum {
    CS_FIRST_USER_TYPE = 16384
};

/* `text` is NULL for SQL's NULL. With `repeatable`, a failure does no harm, since the statement is sent
 * again; otherwise the type must take the value too, and must be one that cannot be dropped. */
bool cs_passes_unchanged(uint32_t type, const char *text, bool repeatable);

#endif
