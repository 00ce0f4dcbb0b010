#include "pg/login.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

#define DIGITS "0123456789"
#define BETWEEN_WORDS " \t\r\n\"'"

enum {
    SHORTEST_TOKEN = 8
};

cs_login *cs_login_new(const char *user, const char *password) {
    cs_login *login = calloc(1, sizeof *login);
    if (!login)
        return NULL;
    login->references = 1;
    if (cs_keywords_offer(&login->keywords, "user", user) &&
        cs_keywords_offer(&login->keywords, "password", password))
        return login;
    cs_login_unref(login);
    return NULL;
}

cs_login *cs_login_ref(cs_login *login) {
    if (login)
        atomic_fetch_add(&login->references, 1);
    return login;
}

void cs_login_unref(cs_login *login) {
    if (!login || atomic_fetch_sub(&login->references, 1) > 1)
        return;
    cs_keywords_clear(&login->keywords);
    free(login);
}

const char *cs_login_get(const cs_login *login, const char *keyword) {
    return login ? cs_keywords_get(&login->keywords, keyword) : NULL;
}

/* As in "app.lua:12:". */
static bool is_place(const char *word, size_t length) {
    const char *line = memrchr(word, ':', length - 1);
    return line && word[length - 1] == ':' && line + 1 + strspn(line + 1, DIGITS) == word + length - 1;
}

static size_t token_at(const char *word) {
    size_t length = strcspn(word, BETWEEN_WORDS);
    bool has_letter = false, has_digit = false;
    for (size_t i = 0; i < length; i++) {
        has_letter |= (word[i] | ' ') >= 'a' && (word[i] | ' ') <= 'z';
        has_digit |= word[i] >= '0' && word[i] <= '9';
    }
    return length >= SHORTEST_TOKEN && has_letter && has_digit && !is_place(word, length) ? length : 0;
}

static size_t secret_at(const char *text, const char *secret) {
    size_t length = 0;
    while (secret && secret[length] && secret[length] == text[length])
        length++;
    return secret && !secret[length] ? length : 0;
}

void cs_login_hide_secrets(char *out, size_t size, const char *text, const char *const *secrets,
                           size_t count) {
    char line[CISTERN_TEXT_SIZE + sizeof "***"] = "";
    for (size_t at = 0, used = 0, hidden_to = 0; text[at] && used < CISTERN_TEXT_SIZE; at++) {
        size_t length = at == 0 || strchr(BETWEEN_WORDS, text[at - 1]) ? token_at(text + at) : 0;
        for (size_t i = 0; i < count; i++) {
            size_t known = secret_at(text + at, secrets[i]);
            length = known > length ? known : length;
        }
        if (at >= hidden_to && length > 0)
            used = (size_t)(stpcpy(line + used, "***") - line);
        else if (at >= hidden_to)
            line[used++] = (char)((unsigned char)text[at] < ' ' ? ' ' : text[at]);
        hidden_to = at + length > hidden_to ? at + length : hidden_to;
    }
    cs_text_copy(out, size, line);
}

static void cut(char *from, const char *to) {
    memmove(from, to, strlen(to) + 1);
}

/* A failed connect has no result to ask for its SQLSTATE, and the server's words may be in any language. But
 * the verbose message has it, as in "FATAL:  28P01: password authentication failed". A role that may no
 * longer connect to the database gives 42501. PgBouncer gives 08P01 for everything, and always speaks
 * English. */
bool cs_login_read_failure(char *message) {
    bool refused = strstr(message, "authentication failed") || strstr(message, "no such user");
    for (char *code = message; (code = strstr(code, ":  "));) {
        code += strlen(":  ");
        if (strspn(code, DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ") != 5 || strncmp(code + 5, ": ", 2) != 0)
            continue;
        refused |= strncmp(code, "28", 2) == 0 || strncmp(code, "42501", 5) == 0;
        cut(code, code + strlen("28P01: "));
    }
    for (char *line; (line = strstr(message, "\nLOCATION:  "));)
        cut(line, strchrnul(line + 1, '\n'));
    return refused;
}

cistern_error *cs_login_mark_refusal(cistern_error *error) {
    return cs_error_set(error, "login", "refused");
}

bool cs_login_was_refused(const cistern_error *error) {
    return error && cistern_error_detail(error, "login");
}
