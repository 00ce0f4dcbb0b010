/* The part of base/error.h that libcistern-lua uses. libcistern hides its own, and must be the one to make
 * each error, since it frees them. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool cs_fail_with(cistern_error **out, cistern_error *error) {
    if (out)
        *out = error;
    else
        cistern_error_free(error);
    return false;
}

bool cs_fail_memory(cistern_error **out) {
    return cs_fail_with(out, cistern_error_new(CISTERN_NO_RESOURCES, "out of memory"));
}

bool cs_fail(cistern_error **out, cistern_code code, const char *format, ...) {
    char *message;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&message, format, arguments);
    va_end(arguments);
    if (length < 0)
        return cs_fail_memory(out);
    cs_fail_with(out, cistern_error_new(code, "%s", message));
    free(message);
    return false;
}

bool cs_fail_system(cistern_error **out, const char *action, int errno_value) {
    char text[128];
    return cs_fail(out, CISTERN_NO_RESOURCES, "cannot %s: %s", action,
                   strerror_r(errno_value, text, sizeof text));
}
