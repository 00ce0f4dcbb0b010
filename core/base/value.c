#include "base/value.h"

#include <ctype.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"

typedef struct {
    const char *name;
    double factor;
} unit;

static const unit time_units[] = {{"us", 1e-6}, {"ms", 1e-3}, {"s", 1},     {"sec", 1}, {"m", 60},
                                  {"min", 60},  {"h", 3600},  {"d", 86400}, {NULL, 0}};
static const unit byte_units[] = {{"b", 1},       {"k", 0x1p10},   {"kb", 0x1p10},  {"kib", 0x1p10},
                                  {"m", 0x1p20},  {"mb", 0x1p20},  {"mib", 0x1p20}, {"g", 0x1p30},
                                  {"gb", 0x1p30}, {"gib", 0x1p30}, {NULL, 0}};
static const unit no_units[] = {{NULL, 0}};

const char *cs_value_shown(const char *text) {
    return strpbrk(text, "@=") || strstr(text, "://") ? "(not shown)" : text;
}

static const char *skip_spaces(const char *text) {
    return text + strspn(text, " \t");
}

/* A bare number, or a sum of numbers with units. NaN if it is neither. */
static double read_amount(const char *text, const unit *units) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* the host's may write 0,5 */
    if (!plain)
        return NAN;
    double sum = 0, sign = 1;
    text = skip_spaces(text);
    if (*text == '-') {
        sign = -1;
        text++;
    }
    bool first = true;
    do {
        char *end;
        double number = strtod_l(text, &end, plain);
        const char *word = skip_spaces(end);
        size_t length = 0;
        while (isalpha((unsigned char)word[length]))
            length++;
        const unit *found = units;
        while (found->name && (strlen(found->name) != length || strncasecmp(found->name, word, length) != 0))
            found++;
        bool bare = first && !*word;
        if (end == text || signbit(number) || !(bare || found->name))
            sum = NAN;
        sum += bare ? number : number * found->factor;
        text = skip_spaces(word + length);
        first = false;
    } while (*text && !isnan(sum));
    freelocale(plain);
    return sign * sum;
}

bool cs_parse_duration(const char *name, const char *text, cs_time *duration, cistern_error **error) {
    double seconds = read_amount(text, time_units);
    if (isnan(seconds))
        return cs_fail(
            error, CISTERN_INVALID,
            "%s must be a duration, in seconds or such as \"250ms\", \"10m\" or \"1h\", not \"%.40s\"", name,
            cs_value_shown(text));
    if (seconds < 0)
        return cs_fail(error, CISTERN_INVALID, "%s must not be negative, but is %.40s", name, text);
    *duration = cs_from_seconds(seconds);
    return true;
}

static bool parse_duration(const cs_value_spec *spec, const char *text, cs_time *out, cistern_error **error) {
    cs_time duration = 0;
    bool may_be_off = spec->flags & CS_MAY_BE_OFF;
    if (!cs_parse_duration(spec->name, text, &duration, error))
        return false;
    if (duration < spec->least)
        return cs_fail(error, CISTERN_INVALID, "%s must be at least %" PRId64 "ms%s", spec->name,
                       spec->least / CS_MILLISECOND, may_be_off ? ", or false to turn it off" : "");
    if (duration == CS_NEVER && !may_be_off)
        return cs_fail(error, CISTERN_INVALID, "%s must be finite", spec->name);
    *out = duration;
    return true;
}

static bool parse_count(const cs_value_spec *spec, const char *text, int64_t *out, cistern_error **error) {
    bool bytes = spec->kind == CS_VALUE_BYTES;
    double number = read_amount(text, bytes ? byte_units : no_units);
    if (isnan(number) || (!bytes && number != floor(number)))
        return cs_fail(error, CISTERN_INVALID, "%s must be %s, not \"%.40s\"", spec->name,
                       bytes ? "a size, in bytes or such as \"64MB\"" : "a whole number",
                       cs_value_shown(text));
    if (number < (double)spec->least)
        return cs_fail(error, CISTERN_INVALID, "%s must be at least %" PRId64 "%s, but is %.40s", spec->name,
                       spec->least, spec->flags & CS_MAY_BE_OFF ? " (or false to turn it off)" : "", text);
    if (spec->most < INT64_MAX && number > (double)spec->most)
        return cs_fail(error, CISTERN_INVALID, "%s must be at most %" PRId64 ", but is %.40s", spec->name,
                       spec->most, text);
    *out = number >= 0x1p63 ? INT64_MAX : (int64_t)number;
    return true;
}

static bool parse_fraction(const cs_value_spec *spec, const char *text, double *out, cistern_error **error) {
    double number = read_amount(text, no_units);
    if (!(number >= 0 && number <= 1))
        return cs_fail(error, CISTERN_INVALID, "%s must be a number from 0 to 1, not \"%.40s\"", spec->name,
                       cs_value_shown(text));
    *out = number;
    return true;
}

static bool parse_choice(const cs_value_spec *spec, const char *text, int64_t *out, cistern_error **error) {
    char list[128] = "";
    for (int64_t i = 0; spec->choices[i]; i++) {
        if (strcasecmp(text, spec->choices[i]) == 0) {
            *out = i;
            return true;
        }
        size_t used = strlen(list);
        const char *separator = spec->choices[i + 1] ? ", " : " or ";
        (void)snprintf(list + used, sizeof list - used, "%s%s", i ? separator : "", spec->choices[i]);
    }
    return cs_fail(error, CISTERN_INVALID, "%s must be %s, not \"%.40s\"", spec->name, list,
                   cs_value_shown(text));
}

bool cs_value_parse(const cs_value_spec *spec, const char *text, void *record, cistern_error **error) {
    void *field = (char *)record + spec->offset;
    if (!text)
        return cs_fail(error, CISTERN_INVALID, "%s needs a value", spec->name);
    bool off = (spec->flags & CS_MAY_BE_OFF) && strcmp(text, "false") == 0;
    switch (spec->kind) {
    case CS_VALUE_TEXT:
        if ((int64_t)strlen(text) < spec->least)
            return cs_fail(error, CISTERN_INVALID, "%s must not be empty", spec->name);
        if ((int64_t)strlen(text) > spec->most)
            return cs_fail(error, CISTERN_INVALID, "%s must be at most %" PRId64 " bytes long", spec->name,
                           spec->most);
        *(const char **)field = off || !*text ? NULL : text;
        return true;
    case CS_VALUE_DURATION:
        return parse_duration(spec, off ? "inf" : text, field, error);
    case CS_VALUE_FRACTION:
        return parse_fraction(spec, text, field, error);
    case CS_VALUE_CHOICE:
        return parse_choice(spec, text, field, error);
    default:
        return parse_count(spec, off ? "inf" : text, field, error);
    }
}

/* Integers alone are printed, since the locale would change a decimal point. */
static void format_billionths(int64_t billionths, char text[CS_VALUE_SIZE]) {
    int length = snprintf(text, CS_VALUE_SIZE, "%" PRId64 ".%09" PRId64, billionths / CS_SECOND,
                          billionths % CS_SECOND);
    while (text[length - 1] == '0')
        length--;
    text[length - (text[length - 1] == '.')] = '\0';
}

void cs_value_format(const cs_value_spec *spec, const void *record, char text[CS_VALUE_SIZE]) {
    const void *field = (const char *)record + spec->offset;
    if (spec->kind == CS_VALUE_FRACTION) {
        format_billionths(llround(*(const double *)field * 1e9), text);
        return;
    }
    int64_t number = *(const int64_t *)field;
    if (spec->kind == CS_VALUE_CHOICE)
        (void)snprintf(text, CS_VALUE_SIZE, "%s", spec->choices[number]);
    else if ((spec->flags & CS_MAY_BE_OFF) &&
             number == (spec->kind == CS_VALUE_DURATION ? CS_NEVER : INT64_MAX))
        (void)snprintf(text, CS_VALUE_SIZE, "false");
    else if (spec->kind == CS_VALUE_DURATION)
        format_billionths(number, text);
    else
        (void)snprintf(text, CS_VALUE_SIZE, "%" PRId64, number);
}

bool cs_value_equal(const cs_value_spec *spec, const void *a, const void *b) {
    return memcmp((const char *)a + spec->offset, (const char *)b + spec->offset, sizeof(int64_t)) == 0;
}

const cs_value_spec *cs_value_find(const cs_value_spec *table, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(table[i].name, name) == 0)
            return &table[i];
    return NULL;
}
