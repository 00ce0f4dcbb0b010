/* Failing with an error. This uses only the public API, so that libcistern-lua can link it too. */
#include "base/error.h"

#include <stdlib.h>
#include <string.h>

bool cs_fail_with(cistern_error **out, cistern_error *error) {
    if (out)
        *out = error;
    else
        cistern_error_free(error);
    return false;
}

bool cs_fail(cistern_error **out, cistern_code code, const char *format, ...) {
    if (out) {
        va_list arguments;
        va_start(arguments, format);
        *out = cistern_error_newv(code, format, arguments);
        va_end(arguments);
    }
    return false;
}

bool cs_fail_memory(cistern_error **out) {
    return cs_fail(out, CISTERN_NO_RESOURCES, "out of memory");
}

void *cs_allocate(size_t size, cistern_error **error) {
    void *memory = calloc(1, size);
    if (!memory)
        cs_fail_memory(error);
    return memory;
}

bool cs_fail_system(cistern_error **out, const char *action, int errno_value) {
    char text[128];
    return cs_fail(out, CISTERN_NO_RESOURCES, "cannot %s: %s", action,
                   strerror_r(errno_value, text, sizeof text));
}
