/* How a kill names what was listed. */
#ifndef CS_ENGINE_KILL_H
#define CS_ENGINE_KILL_H

#include "engine/engine.h"

void cs_name_holder_locked(const cs_connection *connection, char name[CISTERN_HOLDER_SIZE]);

#endif
