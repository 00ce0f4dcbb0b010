/* Text for a recording's file: lines of JSON, and packed numbers. Nothing here depends on the locale. */
#ifndef CS_RECORD_LINES_H
#define CS_RECORD_LINES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* It starts zeroed. Once memory has run out it takes no more, until it is cut. */
typedef struct {
    char *text;
    size_t length, capacity;
    bool failed;
} cs_lines;

void cs_lines_add(cs_lines *lines, const char *text, size_t length);
void cs_lines_put(cs_lines *lines, const char *text);
void cs_lines_cut(cs_lines *lines, size_t length);
void cs_lines_release(cs_lines *lines);

/* Whether it is UTF-8 with no control character. */
bool cs_is_printable(const char *text);

/* Opens an event's object. cs_json_end closes it, and the line. */
void cs_json_begin(cs_lines *lines, const char *type, double time);
void cs_json_end(cs_lines *lines);
/* These add a member to the object that is open. A byte that is not UTF-8 becomes `?`, so no text grows. */
void cs_json_raw(cs_lines *lines, const char *name, const char *json);
void cs_json_text(cs_lines *lines, const char *name, const char *text);
/* From 0 up, to a millionth. */
void cs_json_number(cs_lines *lines, const char *name, double number);

/* One group of a second's line, without its trailing zeros. */
void cs_lines_pack(cs_lines *lines, const uint64_t *numbers, size_t count);

#endif
