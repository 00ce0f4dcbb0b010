/* SQL as tokens, by the rules of PostgreSQL's own lexer. Everything that reads SQL text reads it through
 * here. */
#ifndef CS_PG_SCANNER_H
#define CS_PG_SCANNER_H

#include "cistern.h"

enum {
    CS_NAME_SIZE = 64 /* the server cuts a longer name */
};

typedef struct {
    cistern_token_kind kind;
    const char *start;
    size_t length;
    bool obscure; /* escapes or a continuation make its value differ from how it is spelled */
} cs_token;

/* A copy of a scanner looks ahead. The text ends at its terminator. */
typedef struct {
    const char *at;
    bool backslashes; /* standard_conforming_strings is off */
    int encoding;     /* libpq's number for one whose characters can hold ASCII bytes, or else 0 */
} cs_scanner;

/* An unclosed string, name or comment runs to the end of the text. */
cs_token cs_scan(cs_scanner *scanner);

static inline cs_token cs_peek(cs_scanner scanner) {
    return cs_scan(&scanner);
}

/* The end of the comment that starts there, or else `at` itself. */
const char *cs_skip_comment(const char *at);

/* Whether it is one of `words`, which are in lower case, each followed by a space. */
bool cs_token_is(cs_token token, const char *words);
/* Whether it is one of these characters. `::` is ':'. */
bool cs_token_is_symbol(cs_token token, const char *symbols);
/* The name that a word or a quoted name stands for. False if only the server can tell. */
bool cs_token_name(cs_token token, char name[CS_NAME_SIZE]);

#endif
