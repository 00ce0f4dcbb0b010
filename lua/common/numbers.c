#include "common/numbers.h"

#include <locale.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXACT_LIMIT (UINT64_C(1) << 53)
#define MOST_DIGITS 19

/* The C library keeps this locale ready made, so asking for it cannot fail. */
static locale_t plain_locale;

__attribute__((constructor)) static void find_locale(void) {
    plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

double csl_parse_number(const char *text) {
    return strtod_l(text, NULL, plain_locale);
}

static size_t format_integer(int64_t value, char *out) {
    char digits[24], *at = digits + sizeof digits;
    uint64_t rest = value < 0 ? 0 - (uint64_t)value : (uint64_t)value;
    *--at = '\0';
    do {
        *--at = (char)('0' + rest % 10);
    } while (rest /= 10);
    if (value < 0)
        *--at = '-';
    size_t size = (size_t)(digits + sizeof digits - at);
    memcpy(out, at, size);
    return size - 1;
}

size_t csl_format_number(lua_State *L, int index, char out[CSL_NUMBER_SIZE]) {
#if !CSL_LUAJIT
    if (lua_isinteger(L, index))
        return format_integer(lua_tointeger(L, index), out);
#endif
    double value = lua_tonumber(L, index);
    /* A whole float is written as an integer, so that an integer column takes it. */
    if (value >= -0x1p63 && value < 0x1p63 && value == trunc(value) && (value != 0 || !signbit(value)))
        return format_integer((int64_t)value, out);
    if (!isfinite(value))
        return (size_t)snprintf(out, CSL_NUMBER_SIZE, "%s",
                                isnan(value) ? "NaN"
                                : value > 0  ? "Infinity"
                                             : "-Infinity");
    /* The fewest digits that read back the same, so that 0.1 reaches a numeric column as 0.1. */
    locale_t before = uselocale(plain_locale);
    int length = 0;
    for (int digits = 15; digits <= 17; digits++) {
        length = snprintf(out, CSL_NUMBER_SIZE, "%.*g", digits, value);
        if (csl_parse_number(out) == value)
            break;
    }
    uselocale(before);
    return (size_t)length;
}

bool csl_push_integer(lua_State *L, const char *text, size_t length) {
    bool negative = *text == '-';
    uint64_t magnitude = 0, most = CSL_LUAJIT ? EXACT_LIMIT : (uint64_t)INT64_MAX + negative;
    for (size_t i = negative; i < length; i++)
        magnitude = magnitude * 10 + (uint64_t)(text[i] - '0');
    if (length - negative > MOST_DIGITS || magnitude > most)
        return false;
    lua_pushinteger(L, (lua_Integer)(negative ? 0 - magnitude : magnitude));
    return true;
}
