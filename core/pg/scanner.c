#include "pg/scanner.h"

#include <libpq-fe.h>
#include <string.h>

#include "base/text.h"

/* None of these may depend on the locale. */
static char lower(char c) {
    return (char)(c >= 'A' && c <= 'Z' ? c + 'a' - 'A' : c);
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_letter(char c) {
    return (lower(c) >= 'a' && lower(c) <= 'z') || c == '_' || (c & 0x80);
}

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

static const char *next_character(const cs_scanner *scanner, const char *at) {
    return at + (scanner->encoding && (*at & 0x80) ? PQmblenBounded(at, scanner->encoding) : 1);
}

static const char *skip_block_comment(const char *at) {
    for (size_t depth = 0; *at;) {
        if (at[0] == '/' && at[1] == '*') {
            depth++;
            at += 2;
        } else if (at[0] == '*' && at[1] == '/') {
            at += 2;
            if (--depth == 0)
                return at;
        } else {
            at++;
        }
    }
    return NULL;
}

static const char *skip_blanks(const char *at) {
    while (is_space(*at) || (at[0] == '-' && at[1] == '-'))
        at += *at == '-' ? strcspn(at, "\r\n") : 1;
    return at;
}

const char *cs_skip_comment(const char *at) {
    if (at[0] == '-' && at[1] == '-')
        return at + strcspn(at, "\r\n");
    const char *after = at[0] == '/' && at[1] == '*' ? skip_block_comment(at) : NULL;
    return after ? after : at;
}

/* A string goes on if only blanks, with a line break among them, lie between it and the next. */
static const char *continuation(const char *after) {
    const char *next = skip_blanks(after);
    size_t length = (size_t)(next - after);
    return *next == '\'' && (memchr(after, '\n', length) || memchr(after, '\r', length)) ? next : NULL;
}

static const char *skip_quoted(const cs_scanner *scanner, const char *at, bool escapes, cs_token *token) {
    char quote = *at++;
    token->kind = quote == '"' ? CISTERN_TOKEN_NAME : CISTERN_TOKEN_STRING;
    while (*at) {
        if (*at == quote && at[1] == quote) {
            at++;
        } else if (*at == quote) {
            const char *next = quote == '\'' ? continuation(at + 1) : NULL;
            if (!next)
                return at + 1;
            token->obscure = true;
            at = next;
        } else if (escapes && *at == '\\' && at[1]) {
            token->obscure = true;
            at++;
        }
        at = next_character(scanner, at);
    }
    return at;
}

static const char *skip_dollar(const cs_scanner *scanner, const char *start, cs_token *token) {
    const char *at = start + 1;
    if (is_digit(*at)) {
        token->kind = CISTERN_TOKEN_PARAMETER;
        return at + strspn(at, "0123456789");
    }
    while (is_letter(*at) || is_digit(*at))
        at = next_character(scanner, at);
    if (*at != '$')
        return start + 1;
    size_t tag = (size_t)(++at - start);
    token->kind = CISTERN_TOKEN_STRING;
    for (const char *dollar; (dollar = strchr(at, '$')); at = dollar + 1) {
        if (strncmp(dollar, start, tag) == 0)
            return dollar + tag;
    }
    return at + strlen(at);
}

static const char *skip_number(const char *at) {
    at += strspn(at, "0123456789");
    if (at[0] == '.' && at[1] != '.')
        at += 1 + strspn(at + 1, "0123456789");
    const char *exponent = lower(*at) == 'e' ? at + 1 + (at[1] == '+' || at[1] == '-') : at;
    return is_digit(*exponent) ? exponent + strspn(exponent, "0123456789") : at;
}

static const char *skip_token(const cs_scanner *scanner, const char *at, cs_token *token) {
    char first = lower(*at);
    if (first == '\'' || first == '"')
        return skip_quoted(scanner, at, first == '\'' && scanner->backslashes, token);
    if (first == '$')
        return skip_dollar(scanner, at, token);
    if (is_digit(first) || (first == '.' && is_digit(at[1]))) {
        token->kind = CISTERN_TOKEN_NUMBER;
        return skip_number(at);
    }
    if (!is_letter(first))
        return at + 1 + (first == ':' && at[1] == ':');
    if (at[1] == '\'' && strchr("ebxn", first))
        return skip_quoted(scanner, at + 1, first == 'e' || (first == 'n' && scanner->backslashes), token);
    if (first == 'u' && at[1] == '&' && (at[2] == '\'' || at[2] == '"')) {
        token->obscure = true;
        return skip_quoted(scanner, at + 2, false, token);
    }
    token->kind = CISTERN_TOKEN_WORD;
    while (is_letter(*at) || is_digit(*at) || *at == '$')
        at = next_character(scanner, at);
    return at;
}

cs_token cs_scan(cs_scanner *scanner) {
    const char *at = skip_blanks(scanner->at), *after;
    while (at[0] == '/' && at[1] == '*' && (after = skip_block_comment(at)))
        at = skip_blanks(after);
    cs_token token = {.kind = *at ? CISTERN_TOKEN_SYMBOL : CISTERN_TOKEN_END, .start = at};
    /* An unclosed comment is a syntax error, so it must not pass for a blank. */
    bool unclosed = at[0] == '/' && at[1] == '*';
    scanner->at = !*at || unclosed ? at + strlen(at) : skip_token(scanner, at, &token);
    token.length = (size_t)(scanner->at - at);
    return token;
}

bool cs_token_is(cs_token token, const char *words) {
    if (token.kind != CISTERN_TOKEN_WORD)
        return false;
    for (; *words; words++) {
        size_t same = 0;
        while (same < token.length && lower(token.start[same]) == words[same])
            same++;
        if (same == token.length && words[same] == ' ')
            return true;
        for (words += same; *words != ' ';)
            words++;
    }
    return false;
}

bool cs_token_is_symbol(cs_token token, const char *symbols) {
    return token.kind == CISTERN_TOKEN_SYMBOL && strchr(symbols, *token.start);
}

bool cs_token_name(cs_token token, char name[CS_NAME_SIZE]) {
    bool quoted = token.kind == CISTERN_TOKEN_NAME;
    const char *at = token.start + quoted, *end = token.start + token.length - quoted;
    char whole[CS_NAME_SIZE + 1];
    size_t length = 0;
    for (; at < end && length < CS_NAME_SIZE; at += 1 + (*at == '"'))
        whole[length++] = (char)(quoted ? *at : lower(*at));
    whole[length] = '\0';
    cs_text_copy(name, CS_NAME_SIZE, whole);
    return !token.obscure;
}

cistern_token cistern_sql_token(const char *sql) {
    cs_token found = cs_peek((cs_scanner){.at = sql});
    cistern_token token = {.kind = found.kind, .start = found.start, .length = found.length};
    if (found.kind == CISTERN_TOKEN_WORD || found.kind == CISTERN_TOKEN_NAME)
        token.has_name = cs_token_name(found, token.name);
    return token;
}
