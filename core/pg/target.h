/* Where to connect, and as whom. Counted, and constant but for its atomic fields, so any thread may use it.
 */
#ifndef CS_PG_TARGET_H
#define CS_PG_TARGET_H

#include <stdatomic.h>

#include "cistern.h"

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
    CS_MAX_HOSTS = 16,
    CS_MAX_KEYWORDS = 96
};

/* Any of these may be NULL. */
typedef struct {
    const char *url, *host, *port, *database, *user, *password, *application;
    bool tls_optional;
} cs_target_parts;

typedef struct cs_target {
    atomic_int references;
    size_t count;
    char *keywords[CS_MAX_KEYWORDS], *values[CS_MAX_KEYWORDS];
    size_t host_count;
    struct {
        char *host, *hostaddr, *port;
    } hosts[CS_MAX_HOSTS];
    cs_role role;
    bool prefer_standby, shuffle;
    bool default_encoding; /* nobody chose the client_encoding */
    bool tls_optional;     /* a server that says it has no TLS is asked again without */
    uint32_t serial;
    _Atomic cs_pooling pooling; /* of the pooler in front of the server, if there is one */
    atomic_size_t first_host;   /* only one server can be the writer, so the last that was is asked first */
} cs_target;

/* libpq's environment is read now, because nginx clears it in its workers. No error shows a password. */
cs_target *cs_target_new(const cs_target_parts *parts, cistern_error **error);
cs_target *cs_target_ref(cs_target *target);
void cs_target_unref(cs_target *target);
/* The value of one of libpq's keywords, or "". */
const char *cs_target_get(const cs_target *target, const char *keyword);
bool cs_target_equal(const cs_target *a, const cs_target *b);

#endif
