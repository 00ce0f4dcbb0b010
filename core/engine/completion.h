/* A statement's end: it is counted, gives up its connection, and has its outcome. Or it is to run again. */
#ifndef CS_ENGINE_COMPLETION_H
#define CS_ENGINE_COMPLETION_H

#include "engine/caller.h"

/* For a list of jobs that ended on `connection`, which may be another thread's afterwards. */
void cs_complete_jobs(cs_connection *connection, cs_link *jobs);
/* Ends it, whether or not it was sent. */
void cs_statement_stop(cs_statement *statement, cistern_error *error);
/* The same, for one whose deadline passed before it was sent. */
void cs_statement_stop_late(cs_statement *statement);
/* One that meant to share a connection gives it up, and waits for one of its own. False, and nothing changes,
 * if it may have had an effect, or the connection is being taken back. */
bool cs_statement_ask_again(cs_statement *statement);

#endif
