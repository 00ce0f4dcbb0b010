#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_DETAILS = 16
};

struct cistern_error {
    cistern_code code;
    bool is_constant; /* not told by its address, since the simulator has a copy of this file */
    char *message;
    size_t count;
    struct {
        const char *key;
        char *value;
    } details[MAX_DETAILS];
};

static const char *const names[] = {
    [CISTERN_OK] = "ok",
    [CISTERN_SERVER] = "server",
    [CISTERN_TIMEOUT] = "timeout",
    [CISTERN_UNAVAILABLE] = "unavailable",
    [CISTERN_OVERLOADED] = "overloaded",
    [CISTERN_DENIED] = "denied",
    [CISTERN_QUERY_TIMEOUT] = "query_timeout",
    [CISTERN_CONNECTION_LOST] = "connection_lost",
    [CISTERN_ROLLED_BACK] = "rolled_back",
    [CISTERN_TOO_LARGE] = "too_large",
    [CISTERN_CLOSED] = "closed",
    [CISTERN_INVALID] = "invalid",
    [CISTERN_CANCELLED] = "cancelled",
    [CISTERN_TASK_FAILED] = "task_failed",
    [CISTERN_PENDING] = "pending",
    [CISTERN_NO_RESOURCES] = "no_resources",
    [CISTERN_UNEXPECTED_ROWS] = "unexpected_rows",
};

static const cistern_error out_of_memory = {
    .code = CISTERN_NO_RESOURCES, .is_constant = true, .message = "out of memory"};

cistern_error *cs_error_memory(void) {
    return (cistern_error *)&out_of_memory;
}

cistern_error *cistern_error_newv(cistern_code code, const char *format, va_list arguments) {
    cistern_error *error = calloc(1, sizeof *error);
    if (!error || vasprintf(&error->message, format, arguments) < 0) {
        free(error);
        return cs_error_memory();
    }
    error->code = code;
    return error;
}

cistern_error *cistern_error_new(cistern_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    cistern_error *error = cistern_error_newv(code, format, arguments);
    va_end(arguments);
    return error;
}

cistern_error *cs_error_copy(const cistern_error *error) {
    cistern_error *copy = cistern_error_new(error->code, "%s", error->message);
    for (size_t i = 0; i < error->count; i++)
        cs_error_set(copy, error->details[i].key, error->details[i].value);
    return copy;
}

cistern_error *cs_error_reword(cistern_error *error, const char *format, ...) {
    char *message;
    va_list arguments;
    va_start(arguments, format);
    if (!error->is_constant && vasprintf(&message, format, arguments) >= 0) {
        free(error->message);
        error->message = message;
    }
    va_end(arguments);
    return error;
}

static size_t find(const cistern_error *error, const char *key) {
    size_t i = 0;
    while (i < error->count && strcmp(error->details[i].key, key) != 0)
        i++;
    return i;
}

cistern_error *cs_error_set(cistern_error *error, const char *key, const char *value) {
    size_t i = find(error, key);
    char *copy = value && !error->is_constant && i < MAX_DETAILS ? strdup(value) : NULL;
    if (copy) {
        free(error->details[i].value);
        error->details[i].key = key;
        error->details[i].value = copy;
        error->count += i == error->count;
    }
    return error;
}

cistern_error *cs_error_set_number(cistern_error *error, const char *key, int64_t value) {
    char text[24];
    snprintf(text, sizeof text, "%lld", (long long)value);
    return cs_error_set(error, key, text);
}

bool cs_error_detail_at(const cistern_error *error, size_t index, const char **key, const char **value) {
    if (index >= error->count)
        return false;
    *key = error->details[index].key;
    *value = error->details[index].value;
    return true;
}

void cistern_error_free(cistern_error *error) {
    if (!error || error->is_constant)
        return;
    for (size_t i = 0; i < error->count; i++)
        free(error->details[i].value);
    free(error->message);
    free(error);
}

cistern_code cistern_error_code(const cistern_error *error) {
    return error ? error->code : CISTERN_OK;
}

const char *cistern_error_name(const cistern_error *error) {
    const char *sqlstate = error->code == CISTERN_SERVER ? cistern_error_detail(error, "sqlstate") : NULL;
    return sqlstate ? sqlstate : names[error->code];
}

bool cs_error_is_name(const char *name) {
    for (size_t code = CISTERN_SERVER; code < sizeof names / sizeof *names; code++)
        if (strcmp(names[code], name) == 0)
            return true;
    return false;
}

const char *cistern_error_message(const cistern_error *error) {
    return error->message;
}

const char *cistern_error_detail(const cistern_error *error, const char *key) {
    size_t i = find(error, key);
    return i < error->count ? error->details[i].value : NULL;
}
