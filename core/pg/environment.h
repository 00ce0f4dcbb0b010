/* What libpq would take from the environment and the service file. cistern reads both itself, because nginx
 * clears the environment in its workers, and because it must know the hosts to try them one by one. */
#ifndef CS_PG_ENVIRONMENT_H
#define CS_PG_ENVIRONMENT_H

#include <sys/types.h>

#include "cistern.h"
#include "pg/keywords.h"

/* The variables as they were when a pool was made. One that was not set then is looked up afresh. */
typedef struct {
    cs_keywords variables;
    uid_t user; /* whose HOME that was */
} cs_environment;

/* False without memory. */
bool cs_environment_capture(cs_environment *environment);
const char *cs_environment_get(const cs_environment *environment, const char *name);
/* Fills in what `keywords` lacks from its service, and then from the variables. A service that it cannot
 * find, or that is in LDAP, is left to libpq with the variables, and sets `deferred`. */
bool cs_environment_fill(const cs_environment *environment, cs_keywords *keywords, bool *deferred,
                         cistern_error **error);
/* Adds the server's settings, such as PGTZ, that libpq would send if this process still had them. */
bool cs_environment_lost_settings(const cs_environment *environment, cs_keywords *settings);
/* Likewise for the files that libpq would find through HOME. */
bool cs_environment_lost_files(const cs_environment *environment, cs_keywords *keywords);

#endif
