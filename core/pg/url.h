/* Reading a connection string: libpq's two forms, and URLs as other drivers and hosting firms write them. */
#ifndef CS_PG_URL_H
#define CS_PG_URL_H

#include "cistern.h"
#include "pg/keywords.h"

/* Fills two empty lists: libpq's keywords, and settings of the server such as a search_path. Whatever libpq
 * accepts has libpq's meaning. No error shows a password. */
bool cs_url_read(const char *url, cs_keywords *keywords, cs_keywords *settings, cistern_error **error);

#endif
