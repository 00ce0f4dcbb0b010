/* What helper threads do for a connection, so that no caller waits for it. Each chore has a deadline. */
#ifndef CS_ENGINE_CHORES_H
#define CS_ENGINE_CHORES_H

#include "engine/state.h"

void cs_run_connection_chore(cs_chore *chore);

#endif
