#include "pg/sql.h"

#include <stdbool.h>
#include <string.h>
#include <strings.h>

static const char *skip_block_comment(const char *at) {
    for (int depth = 0; *at;) {
        if (at[0] == '/' && at[1] == '*') {
            depth++;
            at += 2;
        } else if (at[0] == '*' && at[1] == '/') {
            at += 2;
            if (--depth == 0)
                break;
        } else {
            at++;
        }
    }
    return at;
}

static const char *next_word(const char *at) {
    for (;;) {
        at += strspn(at, " \t\r\n\f\v(;");
        if (at[0] == '-' && at[1] == '-')
            at += strcspn(at, "\r\n");
        else if (at[0] == '/' && at[1] == '*')
            at = skip_block_comment(at);
        else
            return at;
    }
}

static size_t word_length(const char *at) {
    return strspn(at, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
}

/* `words` holds lower-case words, each followed by a space. */
static bool is_one_of(const char *at, const char *words) {
    size_t length = word_length(at);
    for (const char *end; (end = strchr(words, ' ')); words = end + 1) {
        if ((size_t)(end - words) == length && strncasecmp(at, words, length) == 0)
            return true;
    }
    return false;
}

/* Past a quoted string or name. A doubled quote reads as two of them in a row, which comes to the same. */
static const char *skip_quoted(const char *at, bool has_escapes) {
    char quote = *at++;
    while (*at && *at != quote)
        at += 1 + (has_escapes && *at == '\\' && at[1]);
    return *at ? at + 1 : at;
}

/* COPY's grammar takes STDIN and STDOUT for the same thing: only FROM or TO gives the direction. */
static unsigned copy_direction(const char *at) {
    for (const char *previous = at; *at;) {
        size_t length = word_length(at);
        if (is_one_of(at, "stdin stdout ") && is_one_of(previous, "from to "))
            return is_one_of(previous, "from ") ? CS_SQL_COPY_IN : CS_SQL_COPY_OUT;
        previous = at;
        if (is_one_of(at, "e ") && at[1] == '\'')
            at = skip_quoted(at + 1, true);
        else if (*at == '\'' || *at == '"')
            at = skip_quoted(at, false);
        else
            at += length ? length : 1;
        at = next_word(at);
    }
    return 0;
}

unsigned cs_sql_traits(const char *sql) {
    const char *first = next_word(sql);
    unsigned traits = 0;
    if (is_one_of(first, "select insert update delete with values merge table "))
        traits = CS_SQL_PLAIN;
    else if (is_one_of(first, "commit end ") ||
             (is_one_of(first, "prepare ") && is_one_of(next_word(first + 7), "transaction ")))
        traits = CS_SQL_COMMIT;
    else if (is_one_of(first, "call "))
        traits = CS_SQL_MAY_COMMIT;
    else if (is_one_of(first, "do "))
        traits = CS_SQL_MAY_COMMIT | CS_SQL_LEAVES_STATE;
    else if (is_one_of(first, "copy "))
        traits = copy_direction(first);
    else if (is_one_of(first, "set ") && is_one_of(next_word(first + 3), "local transaction constraints "))
        traits = CS_SQL_LOCAL_SET;

    if (strcasestr(sql, "advisory_lock") || strcasestr(sql, "set_config"))
        traits |= CS_SQL_LEAVES_STATE;
    if (strcasestr(sql, "temp"))
        traits |= CS_SQL_SAYS_TEMP;
    return traits;
}
