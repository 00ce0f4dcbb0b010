/* The end of a statement: it is counted, gives up its connection, and has its outcome. */
#ifndef CS_ENGINE_COMPLETION_H
#define CS_ENGINE_COMPLETION_H

#include "engine/connection.h"

/* For a list of jobs that ended on `connection`, which may be another thread's afterwards. */
void cs_complete(cs_connection *connection, cs_link *jobs);

#endif
