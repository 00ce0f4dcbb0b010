/* Who has a connection, as it is listed and as a kill picks it. */
#ifndef CS_ENGINE_HOLDER_H
#define CS_ENGINE_HOLDER_H

#include "engine/connection.h"

typedef struct {
    const char *client, *where, *statement; /* each may be NULL */
    bool running;
    cs_time idle_for;
    char name[CISTERN_HOLDER_SIZE]; /* see cistern_connection_info */
} cs_holder;

cs_holder cs_holder_locked(const cs_connection *connection, cs_time now);

#endif
