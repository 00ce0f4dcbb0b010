/* A value passes if it is spelled as its type would print it, and if every cast from that type keeps it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "pg/internal.h"

enum {
    BOOL = 16,
    BYTEA = 17,
    INT8 = 20,
    INT2 = 21,
    INT4 = 23,
    TEXT = 25,
    JSON = 114,
    FLOAT8 = 701,
    BOOL_ARRAY = 1000,
    INT4_ARRAY = 1007,
    TEXT_ARRAY = 1009,
    VARCHAR_ARRAY = 1015,
    INT8_ARRAY = 1016,
    BPCHAR = 1042,
    VARCHAR = 1043,
    DATE = 1082,
    TIMESTAMP = 1114,
    NUMERIC = 1700,
    UUID = 2950,
    UUID_ARRAY = 2951,
    JSONB = 3802
};

static bool is_integer(const char *text, long long most) {
    const char *digits = text + (*text == '-');
    if (*digits < '1' || *digits > '9')
        return strcmp(text, "0") == 0;
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    return !*end && errno == 0 && value <= most && value >= -most;
}

/* In `pattern`, 9 stands for a digit and f for a hexadecimal one. */
static bool has_form(const char *text, const char *pattern) {
    for (; *pattern; text++, pattern++) {
        bool digit = *text >= '0' && *text <= '9';
        if (*pattern == '9'   ? !digit
            : *pattern == 'f' ? !digit && (*text < 'a' || *text > 'f')
                              : *text != *pattern)
            return false;
    }
    return !*text;
}

bool cs_passes_unchanged(uint32_t type, const char *text, bool repeatable) {
    if (!text)
        return repeatable || type < CS_FIRST_USER_TYPE;
    switch (type) {
    case TEXT:
    case VARCHAR:
        return true;
    case BOOL:
        return strcmp(text, "true") == 0 || strcmp(text, "false") == 0;
    case INT2:
        return is_integer(text, INT16_MAX);
    case INT4:
        return is_integer(text, INT32_MAX);
    case INT8:
    case NUMERIC:
        return is_integer(text, INT64_MAX);
    case FLOAT8:
        return is_integer(text, 1 << 24); /* as far as a real is exact */
    case BPCHAR:
        return !*text || text[strlen(text) - 1] != ' ';
    case UUID:
        return repeatable || has_form(text, "ffffffff-ffff-ffff-ffff-ffffffffffff");
    case DATE:
    case TIMESTAMP:
        return repeatable && has_form(text, "9999-99-99");
    /* A read casts only implicitly, which these do only without loss, or not at all. */
    case BYTEA:
    case JSON:
    case JSONB:
    case BOOL_ARRAY:
    case INT4_ARRAY:
    case INT8_ARRAY:
    case TEXT_ARRAY:
    case VARCHAR_ARRAY:
    case UUID_ARRAY:
        return repeatable;
    default:
        return false;
    }
}
