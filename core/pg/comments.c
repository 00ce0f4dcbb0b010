#include "pg/comments.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "pg/scanner.h"

#define TRACE_WORD "traceparent"
#define BLANKS " \t\n\v\f\r"

typedef struct {
    cs_scanner scanner;
    const char *start, *end; /* of the comment that was found last */
    const char *token;       /* the first after it */
} search;

static search begin(const char *sql) {
    return (search){.scanner = {.at = sql}, .end = sql, .token = sql};
}

/* It may give up once it is `reach` bytes past the last one. */
static bool next_trace(search *found, size_t reach) {
    const char *from = found->end + strspn(found->end, BLANKS);
    for (const char *at = found->end;;) {
        while (at < found->token) {
            found->start = at + strspn(at, BLANKS);
            at = found->end = cs_skip_comment(found->start);
            if (memmem(found->start, (size_t)(at - found->start), TRACE_WORD, strlen(TRACE_WORD)))
                return true;
        }
        at = found->scanner.at;
        if (!*at || (at > from && (size_t)(at - from) > reach))
            return false;
        found->token = cs_scan(&found->scanner).start;
    }
}

bool cs_sql_has_trace(const char *sql) {
    if (!strstr(sql, TRACE_WORD))
        return false;
    search found = begin(sql);
    return next_trace(&found, SIZE_MAX);
}

typedef struct {
    char *text;
    size_t length, room;
} output;

static void append(output *out, const char *text, size_t length) {
    length = length < out->room - out->length ? length : out->room - out->length;
    memcpy(out->text + out->length, text, length);
    out->length += length;
}

size_t cistern_sql_untraced(const char *sql, char *text, size_t size) {
    if (size == 0)
        return 0;
    output out = {.text = text, .room = size - 1};
    const char *rest = sql;
    for (search found = begin(sql); out.length < out.room && next_trace(&found, size);) {
        append(&out, rest, (size_t)(found.start - rest));
        rest = found.end + strspn(found.end, BLANKS);
        bool ends_statement = !*rest || *rest == ';';
        /* A line break may end another comment. */
        while (ends_statement && out.length > 0 && strchr(*rest ? " \t" : BLANKS, text[out.length - 1]))
            out.length--;
        if (!ends_statement && out.length > 0 && !strchr(BLANKS, text[out.length - 1]))
            append(&out, " ", 1);
    }
    append(&out, rest, strnlen(rest, size));
    text[out.length] = '\0';
    return out.length;
}

/* Without memory the call only counts as a statement of its own. */
uint64_t cs_sql_hash_untraced(const char *key, size_t key_length) {
    char *copy = malloc(key_length);
    if (!copy)
        return cs_text_hash(key, key_length);
    size_t whole = strlen(key), length = cistern_sql_untraced(key, copy, whole + 1);
    memcpy(copy + length, key + whole, key_length - whole);
    uint64_t hash = cs_text_hash(copy, length + key_length - whole);
    free(copy);
    return hash;
}
