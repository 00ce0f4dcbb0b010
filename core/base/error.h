/* Building errors. None of these can fail: without memory they give one shared, constant error. */
#ifndef CS_BASE_ERROR_H
#define CS_BASE_ERROR_H

#include "cistern.h"

/* Stores a new error in *out unless out is NULL. Returns false, so that a caller can return it. */
bool cs_fail(cistern_error **out, cistern_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
bool cs_fail_memory(cistern_error **out);
/* Zeroed memory, or NULL after cs_fail_memory. */
void *cs_allocate(size_t size, cistern_error **error);
/* CISTERN_NO_RESOURCES, as "cannot <action>: <the text for errno_value>". */
bool cs_fail_system(cistern_error **out, const char *action, int errno_value);
/* Moves `error` into *out, or frees it. Returns false. */
bool cs_fail_with(cistern_error **out, cistern_error *error);

cistern_error *cs_error_memory(void);
cistern_error *cs_error_copy(const cistern_error *error);
/* Gives `error` another message, which may quote the old one, and returns it. */
cistern_error *cs_error_reword(cistern_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Adds or replaces a detail, and returns `error`. `key` is a string constant; a NULL value is skipped. */
cistern_error *cs_error_set(cistern_error *error, const char *key, const char *value);
cistern_error *cs_error_set_number(cistern_error *error, const char *key, int64_t value);
/* Gives the details one by one; false past the last. */
bool cs_error_detail_at(const cistern_error *error, size_t index, const char **key, const char **value);
/* Whether one of cistern's own codes has this name. */
bool cs_error_is_name(const char *name);

#endif
