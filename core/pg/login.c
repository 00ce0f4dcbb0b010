#include "pg/login.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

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
        if (strspn(code, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ") != 5 || strncmp(code + 5, ": ", 2) != 0)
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
