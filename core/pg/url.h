/* Reading a connection string: libpq's two forms, and URLs as other drivers and hosting firms write them. */
#ifndef CS_PG_URL_H
#define CS_PG_URL_H

#include "cistern.h"
#include "pg/keywords.h"

/* Fills two empty lists: libpq's keywords, and settings of the server such as a search_path. Whatever libpq
 * accepts has libpq's meaning. No error shows a password. */
bool cs_url_read(const char *url, cs_keywords *keywords, cs_keywords *settings, cistern_error **error);
/* Whether a keyword's value must never be shown. */
bool cs_keyword_is_secret(const char *name);
/* Refuses a value that holds a password by mistake, since errors, the monitor and the server would show it.
 */
bool cs_check_for_passwords(const cs_keywords *list, const char *source, cistern_error **error);

/* A keyword that libpq lacks. It asks for TLS, but lowers no sslmode, whoever gives that. */
#define CS_WANTS_TLS "ssl"
/* An sslrootcert that cannot exist. Given any that does, libpq checks the server under every sslmode. */
#define CS_NO_ROOT "/dev/null/no-verify"

#endif
