#include "pg/shape.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "pg/scanner.h"

/* Statements that are alike this far count as one. */
enum {
    LONGEST_SHAPE = 1024,
    MOST_TOKENS = 2048,
    HASH_LENGTH = 10
};

typedef struct {
    char text[LONGEST_SHAPE + 1];
    size_t length, strings;
    bool is_whole;
} shape;

static void append(shape *out, const char *text, size_t length) {
    length = length < LONGEST_SHAPE - out->length ? length : LONGEST_SHAPE - out->length;
    memcpy(out->text + out->length, text, length);
    out->length += length;
}

/* Drops the last `length` bytes, with their comma, if the item before them in a list is the same. */
static void drop_repeat(shape *out, size_t length) {
    size_t start = out->length - length, end = start;
    end -= end > 0 && out->text[end - 1] == ' ';
    if (end > length && out->text[end - 1] == ',' &&
        memcmp(out->text + end - 1 - length, out->text + start, length) == 0)
        out->length = end - 1;
}

/* Of the brackets that have just been closed, or 0. */
static size_t bracketed_length(const shape *out) {
    for (size_t at = out->length, depth = 0; at-- > 0;) {
        depth += out->text[at] == ')';
        if (out->text[at] == '(' && --depth == 0)
            return out->length - at;
    }
    return 0;
}

static bool is_literal(cs_token token, cs_token previous) {
    return token.kind == CISTERN_TOKEN_STRING || token.kind == CISTERN_TOKEN_NUMBER ||
           (cs_token_is(token, "true false null ") && !cs_token_is(previous, "is not "));
}

typedef enum {
    OUTSIDE_SET,
    BEFORE_SET, /* in an ALTER or a CREATE that may store a setting */
    SET_NAME,
    SET_VALUE
} set_place;

/* SET takes no parameter, and reads a word or a quoted name as a string. Returns whether this is one. */
static bool is_set_value(set_place *place, cs_token token, cs_token previous) {
    if (previous.kind == CISTERN_TOKEN_END || cs_token_is_symbol(previous, ";"))
        *place = cs_token_is(token, "set ") ? SET_NAME : OUTSIDE_SET;
    else if (cs_token_is(previous, "alter create replace ") &&
             cs_token_is(token, "role user database system function procedure routine "))
        *place = BEFORE_SET;
    else if (*place == BEFORE_SET && cs_token_is(token, "set "))
        *place = SET_NAME;
    else if (*place == SET_NAME && *token.start != '.' &&
             (cs_token_is_symbol(previous, "=") || cs_token_is(previous, "to role authorization zone ")))
        *place = SET_VALUE;
    return *place == SET_VALUE && !cs_token_is(token, "to default ") &&
           (token.kind == CISTERN_TOKEN_WORD || token.kind == CISTERN_TOKEN_NAME);
}

static bool is_sign(cs_token token, cs_token previous, const cs_scanner *scanner) {
    return cs_token_is_symbol(token, "-") && cs_token_is_symbol(previous, "(,=<>[+-*/") &&
           cs_peek(*scanner).kind == CISTERN_TOKEN_NUMBER;
}

/* In an encoding such as SJIS, the byte of a backslash can end a character, and then escapes nothing. */
static bool may_have_false_escape(cs_token token) {
    for (size_t at = 1; at + 1 < token.length; at++)
        if (token.start[at] == '\\' && (token.start[at - 1] & 0x80) && strchr("\\'", token.start[at + 1]))
            return true;
    return false;
}

/* The text does not say how it is read, so after a string that might end elsewhere, no token can be told from
 * a string's own text. An unclosed comment comes as one long symbol. */
static bool hides_the_rest(cs_token token) {
    if (token.kind != CISTERN_TOKEN_STRING)
        return cs_token_is_symbol(token, "/") && token.length > 1;
    if (*token.start == '$' || !memchr(token.start, '\\', token.length))
        return false;
    return may_have_false_escape(token) ||
           cs_peek((cs_scanner){.at = token.start, .backslashes = true}).length != token.length;
}

/* A quote that was not doubled, as in 'O'Brien', ends its string early. Then a word follows at once, or the
 * last quote opens what never closes. */
static bool shows_stray_quote(cs_token token, bool is_first_string, const cs_scanner *scanner) {
    char quote = token.kind == CISTERN_TOKEN_NAME ? '"' : '\'';
    if ((token.kind != CISTERN_TOKEN_STRING && token.kind != CISTERN_TOKEN_NAME) || *token.start == '$')
        return false;
    if (*scanner->at)
        return quote == '\'' && cs_peek(*scanner).kind == CISTERN_TOKEN_WORD &&
               cs_peek(*scanner).start == scanner->at;
    if (is_first_string)
        return false;
    size_t quotes = 0;
    for (size_t at = 0; at < token.length; at++)
        quotes += token.start[at] == quote;
    return token.start[token.length - 1] != quote || (quotes % 2 == 1 && !token.obscure);
}

/* The scanner ends a number as servers before 16 do, which leaves a tail of 0x1F and 1_000. */
static cs_token with_tail(cs_token number, cs_scanner *scanner) {
    for (cs_token next; (next = cs_peek(*scanner)).start == scanner->at &&
                        (next.kind == CISTERN_TOKEN_WORD || next.kind == CISTERN_TOKEN_NUMBER);)
        number.length += cs_scan(scanner).length;
    return number;
}

static uint64_t bit_of(cs_token token, bool written) {
    char name[CS_NAME_SIZE];
    cs_token_name(token, name);
    return UINT64_C(2) << (cs_text_hash(name, strlen(name)) + written) % 63;
}

typedef struct {
    uint64_t tables, functions;
    bool is_due, is_written; /* the next name is a table's */
} names;

static void note_name(names *found, cs_token token, cs_token previous, const cs_scanner *scanner) {
    if (token.kind != CISTERN_TOKEN_WORD && token.kind != CISTERN_TOKEN_NAME) {
        found->is_due &= cs_token_is_symbol(token, ".");
    } else if (cs_token_is(token, "from join into update ") && !cs_token_is(previous, "for do ")) {
        found->is_due = true;
        found->is_written = cs_token_is(token, "into update ") || cs_token_is(previous, "delete ");
    } else if (found->is_due && *scanner->at != '.' && !cs_token_is(token, "only lateral ")) {
        found->tables |= bit_of(token, found->is_written);
        found->is_due = false;
    } else if (!found->tables && *scanner->at == '(') {
        found->functions |= bit_of(token, false);
    }
}

/* Returns its tables. */
static uint64_t read_shape(const char *sql, shape *out) {
    names seen = {0};
    out->length = out->strings = 0;
    out->is_whole = false;
    cs_scanner scanner = {.at = sql};
    cs_token previous = {.kind = CISTERN_TOKEN_END, .start = sql};
    set_place place = OUTSIDE_SET;
    bool in_list = false; /* after IN, where the number of parameters varies as that of literals does */
    size_t before_quotes = LONGEST_SHAPE; /* the length at the first string */
    for (int left = MOST_TOKENS; left > 0 && out->length < LONGEST_SHAPE; left--) {
        cs_token token = cs_scan(&scanner);
        out->is_whole = token.kind == CISTERN_TOKEN_END ||
                        (cs_token_is_symbol(token, ";") && cs_peek(scanner).kind == CISTERN_TOKEN_END);
        if (out->is_whole)
            break;
        if (out->length > 0 && token.start > previous.start + previous.length)
            append(out, " ", 1);
        bool is_first_string = token.kind == CISTERN_TOKEN_STRING && out->strings++ == 0;
        if (is_first_string)
            before_quotes = out->length;
        bool is_stray = shows_stray_quote(token, is_first_string, &scanner);
        if (is_stray && out->length > before_quotes)
            out->length = before_quotes;
        if (is_stray || hides_the_rest(token)) {
            append(out, "...", 3);
            break;
        }
        if (is_sign(token, previous, &scanner))
            token = cs_scan(&scanner);
        if (token.kind == CISTERN_TOKEN_NUMBER)
            token = with_tail(token, &scanner);
        if (is_set_value(&place, token, previous) || is_literal(token, previous) ||
            (in_list && token.kind == CISTERN_TOKEN_PARAMETER)) {
            append(out, "?", 1);
            drop_repeat(out, 1);
        } else {
            append(out, token.start, token.length);
            in_list = cs_token_is_symbol(token, "(") ? cs_token_is(previous, "in ")
                                                     : in_list && cs_token_is_symbol(token, ",");
            if (cs_token_is_symbol(token, ")"))
                drop_repeat(out, bracketed_length(out));
        }
        note_name(&seen, token, previous, &scanner);
        previous = token;
    }
    out->strings += cs_peek(scanner).kind != CISTERN_TOKEN_END;
    out->text[out->length] = '\0';
    return seen.tables ? seen.tables : seen.functions;
}

void cistern_sql_shape(const char *sql, char *text, size_t size) {
    shape out;
    read_shape(sql, &out);
    if (size > 0)
        cs_text_copy(text, size, out.text);
}

void cs_sql_shape(const char *sql, cs_shape *found) {
    shape out;
    found->tables = read_shape(sql, &out);
    found->strings = out.strings;
    char *name = found->name;
    bool fits = out.length < CISTERN_NAME_SIZE;
    cs_text_copy(name, fits ? CISTERN_NAME_SIZE : CISTERN_NAME_SIZE - HASH_LENGTH, out.text);
    found->hash = cs_text_hash(out.text, out.length);
    found->is_whole = out.is_whole;
    if (!fits)
        (void)snprintf(name + strlen(name), HASH_LENGTH + 1, " #%08" PRIx32, (uint32_t)found->hash);
}

bool cs_sql_only_begins(const char *sql) {
    cs_scanner scanner = {.at = sql};
    cs_token token = cs_scan(&scanner);
    if (!cs_token_is(token, "begin start "))
        return false;
    while (token.kind != CISTERN_TOKEN_END && !cs_token_is_symbol(token, ";"))
        token = cs_scan(&scanner);
    return cs_scan(&scanner).kind == CISTERN_TOKEN_END;
}
