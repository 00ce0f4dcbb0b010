/* Opening a connection, on a helper thread. */
#ifndef CS_ENGINE_OPENING_H
#define CS_ENGINE_OPENING_H

#include "engine/connection.h"

/* While new settings fail, the pool goes on with the last that worked, and says so. */
void cs_open_connection(cs_connection *connection);

#endif
