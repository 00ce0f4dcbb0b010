/* Connection strings from seeded random pieces, against libpq's own reading of them. Nothing connects. */
#include <libpq-fe.h>
#include <stdio.h>
#include <string.h>

#include "api_kit.h"
#include "base/list.h"
#include "pg/url.h"

enum {
    ROUNDS = 60000
};

static const char *const starts[] = {"postgresql://", "postgres://h/d?", "postgresql://u:p@", "",
                                     "host=",         "user='"};
static const char *const pieces[] = {"h",
                                     "x",
                                     "1",
                                     "5432",
                                     ":",
                                     ",",
                                     "/",
                                     "@",
                                     "?",
                                     "&",
                                     "=",
                                     "+",
                                     "%20",
                                     "%4",
                                     "%41",
                                     "%00",
                                     "[::1]",
                                     " ",
                                     "\t",
                                     "'",
                                     "\\",
                                     "host=",
                                     "user=",
                                     " dbname=",
                                     "&port=",
                                     "options=",
                                     "sslmode=",
                                     "ssl=true",
                                     "requiressl=1",
                                     "password="};

/* What cistern refuses although libpq would take it, to keep a password out of errors. */
static bool is_precaution(const cistern_error *error) {
    const char *message = cistern_error_message(error);
    return strstr(message, "write @ as %40") || strstr(message, "runs on into a password");
}

static bool agrees(const char *url, const PQconninfoOption *options) {
    cs_keywords keywords = {0}, settings = {0};
    cistern_error *error = NULL;
    bool read = cs_url_read(url, &keywords, &settings, &error);
    bool same = !options || read || is_precaution(error);
    for (const PQconninfoOption *option = options; read && option && option->keyword; option++) {
        const char *value = cs_keywords_get(&keywords, option->keyword);
        same &= value && option->val ? strcmp(value, option->val) == 0 : value == option->val;
    }
    cistern_error_free(error);
    cs_keywords_clear(&keywords);
    cs_keywords_clear(&settings);
    return same;
}

static void whatever_libpq_accepts_has_its_meaning(void **state) {
    (void)state;
    const char *given = getenv("SEED");
    unsigned seed = given ? (unsigned)strtoul(given, NULL, 10) : 1, accepted = 0;
    for (int round = 0; round < ROUNDS; round++) {
        char url[512], *end = stpcpy(url, starts[(size_t)rand_r(&seed) % CS_COUNT(starts)]);
        for (int left = rand_r(&seed) % 8; left > 0; left--)
            end = stpcpy(end, pieces[(size_t)rand_r(&seed) % CS_COUNT(pieces)]);
        PQconninfoOption *options = PQconninfoParse(url, NULL);
        accepted += options != NULL;
        bool same = agrees(url, options);
        PQconninfoFree(options);
        if (!same)
            fail_msg("libpq reads this otherwise: <%s>", url);
    }
    assert_in_range(accepted, ROUNDS / 10, ROUNDS - ROUNDS / 10);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(whatever_libpq_accepts_has_its_meaning)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
