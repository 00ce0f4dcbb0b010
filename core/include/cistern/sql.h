/* Reading SQL text as the pool does, by the rules of PostgreSQL's own lexer, for those who write a driver on
 * cistern. The text ends at its terminator. It is read as with standard_conforming_strings on, in an encoding
 * such as UTF-8, where no character holds an ASCII byte. */
#ifndef CISTERN_SQL_H
#define CISTERN_SQL_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum cistern_token_kind {
    CISTERN_TOKEN_END,
    CISTERN_TOKEN_WORD,   /* a keyword or a bare name */
    CISTERN_TOKEN_NAME,   /* in double quotes */
    CISTERN_TOKEN_STRING, /* in any kind of quotes, with its prefix */
    CISTERN_TOKEN_NUMBER,
    CISTERN_TOKEN_PARAMETER, /* $1 */
    CISTERN_TOKEN_SYMBOL     /* `::`, or any other single character */
} cistern_token_kind;

typedef struct cistern_token {
    cistern_token_kind kind;
    const char *start;
    size_t length;
    bool has_name; /* it is a word or a name, and has no escape that only the server can read */
    char name[64]; /* folded, unquoted and cut as the server would */
} cistern_token;

/* The first token, after any blanks and comments. The next starts from `start + length`. */
CISTERN_API cistern_token cistern_sql_token(const char *sql);

/* Writes the statement without its literals, cut to fit `size` and to 1,024 bytes. Each literal becomes `?`,
 * as does any value of a SET, and a list of them, or of like rows, becomes one. Comments go, and blanks
 * become one space. It ends in `...` at an unclosed comment, or at a string whose end depends on
 * standard_conforming_strings or the encoding. */
CISTERN_API void cistern_sql_shape(const char *sql, char *text, size_t size);

/* Writes the statement without the comments that have the word `traceparent`, which is how the pool lists it.
 * That is never longer than `sql`, and is cut to fit `size`. Returns the length written. */
CISTERN_API size_t cistern_sql_untraced(const char *sql, char *text, size_t size);

/* What a statement does to the transaction. COMMIT AND CHAIN both commits and begins. */
typedef struct cistern_sql_effects {
    bool begins, commits, rolls_back;
} cistern_sql_effects;

/* Reads the first statement that is not empty, and returns the text after it. NULL if there is none. */
CISTERN_API const char *cistern_sql_statement(const char *sql, cistern_sql_effects *effects);

/* How a statement uses a parameter, wherever it has it. */
enum {
    CISTERN_USED_UNCAST = 1 << 0,
    CISTERN_USED_AS_ONE = 1 << 1,  /* with no cast to an array, and not as the array of ANY or ALL */
    CISTERN_USED_IN_LIST = 1 << 2, /* as a member of IN (...) */
    CISTERN_USED_AS_BYTES = 1 << 3 /* where it may be taken for a bytea */
};

/* Fills in `uses`, which has an entry for each of `count` parameters. */
CISTERN_API void cistern_sql_parameter_uses(const char *sql, unsigned char *uses, size_t count);

#ifdef __cplusplus
}
#endif

#endif
