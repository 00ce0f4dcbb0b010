/* A user and a password that were fetched, and outrank a target's. Counted, so any thread may use it. */
#ifndef CS_PG_LOGIN_H
#define CS_PG_LOGIN_H

#include <stdatomic.h>

#include "cistern.h"
#include "pg/keywords.h"

typedef struct {
    atomic_int references;
    cs_keywords keywords; /* constant: "user" and "password", if they were given */
    atomic_bool has_worked;
    bool refused; /* under its pool's lock */
} cs_login;

/* Either may be NULL. NULL without memory. */
cs_login *cs_login_new(const char *user, const char *password);
cs_login *cs_login_ref(cs_login *login);
void cs_login_unref(cs_login *login);
/* NULL if it has no such keyword, or is NULL itself. */
const char *cs_login_get(const cs_login *login, const char *keyword);

/* Copies `text` as one line, with *** for each of `secrets` (which may be NULL), and for each word that looks
 * like one that a machine made: eight bytes or more, with both letters and digits. */
void cs_login_hide_secrets(char *out, size_t size, const char *text, const char *const *secrets,
                           size_t count);

/* Takes libpq's verbose account of a failed connect, and leaves the usual one in its place. True if other
 * credentials might have been let in. */
bool cs_login_read_failure(char *message);
/* Of an error from a connect, which may be NULL. Only one that had a login is ever marked. */
cistern_error *cs_login_mark_refusal(cistern_error *error);
bool cs_login_was_refused(const cistern_error *error);

#endif
