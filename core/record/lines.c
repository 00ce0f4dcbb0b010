#include "record/lines.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

void cs_lines_add(cs_lines *lines, const char *text, size_t length) {
    if (lines->failed || length == 0)
        return;
    if (lines->length + length > lines->capacity) {
        size_t capacity = 2 * (lines->length + length) + 256;
        char *larger = realloc(lines->text, capacity);
        if ((lines->failed = !larger))
            return;
        lines->text = larger;
        lines->capacity = capacity;
    }
    memcpy(lines->text + lines->length, text, length);
    lines->length += length;
}

void cs_lines_put(cs_lines *lines, const char *text) {
    cs_lines_add(lines, text, strlen(text));
}

void cs_lines_cut(cs_lines *lines, size_t length) {
    lines->length = length;
    lines->failed = false;
}

void cs_lines_release(cs_lines *lines) {
    free(lines->text);
}

static bool is_control(unsigned char byte) {
    return byte < ' ' || byte == 0x7F;
}

bool cs_is_printable(const char *text) {
    while (!is_control((unsigned char)*text) && cs_text_character_length(text) > 0)
        text += cs_text_character_length(text);
    return !*text;
}

static void put_string(cs_lines *lines, const char *text) {
    cs_lines_put(lines, "\"");
    while (*text) {
        unsigned char byte = (unsigned char)*text;
        size_t length = cs_text_character_length(text);
        char escape[8];
        if (length == 0) {
            cs_lines_put(lines, "?");
        } else if (is_control(byte)) {
            (void)snprintf(escape, sizeof escape, "\\u%04x", byte);
            cs_lines_put(lines, escape);
        } else {
            cs_lines_add(lines, "\\", byte == '"' || byte == '\\');
            cs_lines_add(lines, text, length);
        }
        text += length ? length : 1;
    }
    cs_lines_put(lines, "\"");
}

void cs_json_raw(cs_lines *lines, const char *name, const char *json) {
    if (lines->length == 0 || lines->text[lines->length - 1] != '{')
        cs_lines_put(lines, ",");
    put_string(lines, name);
    cs_lines_put(lines, ":");
    cs_lines_put(lines, json);
}

void cs_json_text(cs_lines *lines, const char *name, const char *text) {
    cs_json_raw(lines, name, "");
    put_string(lines, text);
}

void cs_json_number(cs_lines *lines, const char *name, double number) {
    char text[32];
    int64_t millionths = llround(fmin(fmax(number, 0), 1e12) * 1e6);
    int length =
        snprintf(text, sizeof text, "%" PRId64 ".%06" PRId64, millionths / 1000000, millionths % 1000000);
    while (text[length - 1] == '0')
        length--;
    text[length - (text[length - 1] == '.')] = '\0';
    cs_json_raw(lines, name, text);
}

void cs_json_begin(cs_lines *lines, const char *type, double time) {
    cs_lines_put(lines, "{");
    cs_json_text(lines, "type", type);
    cs_json_number(lines, "time", floor(time * 1000) / 1000);
}

void cs_json_end(cs_lines *lines) {
    cs_lines_put(lines, "}\n");
}

void cs_lines_pack(cs_lines *lines, const uint64_t *numbers, size_t count) {
    while (count > 1 && numbers[count - 1] == 0)
        count--;
    for (size_t i = 0; i < count; i++) {
        char digits[16], *first = digits + sizeof digits;
        *--first = (char)('#' + numbers[i] % 64);
        for (uint64_t leading = numbers[i] / 64; leading > 0; leading /= 24)
            *--first = (char)('c' + leading % 24);
        cs_lines_add(lines, first, (size_t)(digits + sizeof digits - first));
    }
}
