/* What libpq would take from the environment and the service file. cistern reads both itself, because nginx
 * clears the environment in its workers, and because it must know the hosts to try them one by one. */
#ifndef CS_PG_ENVIRONMENT_H
#define CS_PG_ENVIRONMENT_H

#include <sys/types.h>

#include "cistern.h"
#include "pg/keywords.h"

/* A service as it was last read. */
typedef struct {
    char *name, *path; /* NULL if there is none */
    cs_keywords keywords;
} cs_service;

/* The variables as they were when a pool was made. One that was not set then is looked up afresh. */
typedef struct {
    cs_keywords variables;
    uid_t user; /* whose HOME that was */
    cs_service service;
} cs_environment;

typedef enum {
    CS_SERVICE_READ, /* or none is named */
    CS_SERVICE_IN_LDAP,
    CS_SERVICE_MISSING
} cs_service_state;

/* False without memory. */
bool cs_environment_capture(cs_environment *environment);
bool cs_environment_copy(cs_environment *environment, const cs_environment *from);
void cs_environment_clear(cs_environment *environment);
/* Fills in what `keywords` lacks from its service, and then from the variables, unless `state` says that the
 * service was not read. One that was read before is looked for in the same file alone. If that fails it keeps
 * its values, and `stale` (or NULL) says why. */
bool cs_environment_fill(cs_environment *environment, cs_keywords *keywords, cs_service_state *state,
                         cistern_error **stale, cistern_error **error);
/* Whether libpq still sees every one of its variables in this process. */
bool cs_environment_is_whole(const cs_environment *environment);
/* Whether libpq will send a variable, such as PGTZ, that outranks one of these in `options`. */
bool cs_environment_outranks(const cs_keywords *settings);
/* Adds the server's settings, such as PGTZ, that libpq would send if this process still had them. */
bool cs_environment_lost_settings(const cs_environment *environment, cs_keywords *settings);
/* Likewise for the files that libpq would find through HOME. */
bool cs_environment_lost_files(const cs_environment *environment, cs_keywords *keywords);

#endif
