/* Where to connect, and as whom. Counted, and constant but for its atomic fields, so any thread may use it.
 */
#ifndef CS_PG_TARGET_H
#define CS_PG_TARGET_H

#include <stdatomic.h>

#include "base/time.h"
#include "pg/environment.h"

typedef enum {
    CS_ROLE_ANY,
    CS_ROLE_READ_WRITE,
    CS_ROLE_READ_ONLY,
    CS_ROLE_PRIMARY,
    CS_ROLE_STANDBY
} cs_role;

typedef enum {
    CS_POOLING_UNKNOWN,
    CS_POOLING_SESSION,
    CS_POOLING_TRANSACTION
} cs_pooling;

enum {
    CS_MAX_HOSTS = 16
};

/* Any of these may be NULL. */
typedef struct {
    const char *url, *host, *port, *database, *user, *password, *application;
    bool tls_optional;
    const struct cs_target
        *primary; /* of a replica, which has all that its URL leaves out from there but the address */
} cs_target_parts;

typedef struct cs_target {
    atomic_int references;
    cs_keywords given;    /* by the parts and the URL */
    cs_keywords keywords; /* those, with the service's, the environment's and cistern's defaults */
    cs_keywords settings; /* the server's, that the URL names */
    cs_environment environment;
    char application[CISTERN_NAME_SIZE];
    cs_service_state service;
    cs_time connect_timeout; /* 0 if libpq's settings have none */
    size_t host_count;
    struct {
        char *host, *hostaddr, *port;
    } hosts[CS_MAX_HOSTS];
    cs_role role;
    bool prefer_standby, shuffle;
    bool default_encoding; /* nobody chose the client_encoding */
    bool tls_optional;     /* a server that says it has no TLS is asked again without */
    uint32_t serial;
    _Atomic cs_pooling pooling;   /* of the pooler in front of the server, if there is one */
    atomic_bool refuses_settings; /* a pooler took none in the start-up packet */
    atomic_size_t first_host;     /* only one server can be the writer, so the last that was is asked first */
    _Atomic cs_time standby_login; /* how long the last login to a standby took */
} cs_target;

/* It keeps the environment of `earlier`, or with NULL the process's. It reads files, so hold no lock. No
 * error shows a password. */
cs_target *cs_target_new(const cs_target_parts *parts, const cs_target *earlier, cistern_error **error);
/* What the same parts lead to now that the service file may have been edited. NULL if that is the same, or
 * with `error` if the edit cannot be used. */
cs_target *cs_target_reread(const cs_target *target, cistern_error **error);
cs_target *cs_target_ref(cs_target *target);
void cs_target_unref(cs_target *target);
/* The value of one of libpq's keywords, or "". */
const char *cs_target_get(const cs_target *target, const char *keyword);
bool cs_target_equal(const cs_target *a, const cs_target *b);

#endif
