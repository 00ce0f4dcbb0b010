/* What a pool has learnt of a statement from its earlier runs. */
#ifndef CS_ENGINE_HISTORY_H
#define CS_ENGINE_HISTORY_H

#include "engine/caller.h"

/* Copies what it needs of the pool, and of that. It comes before sharing and before sending, and may be
 * repeated. */
void cs_statement_prepare_locked(cs_statement *statement, cs_time now);
/* Whether one of the pool's sessions has lately found its like to be plain reads. */
bool cs_is_known_plain_locked(const cs_statement *statement, cs_time now);
/* Of one that was sent, and still holds its connection. */
const cs_statement_record *cs_remember_locked(const cs_statement *statement, cs_time now);
/* Its group stalled or was lost, so for a while its like travel alone. */
void cs_keep_apart_locked(const cs_statement *statement, cs_time now);
/* Of one with CISTERN_ONLY_PLAIN that has run: whether its caller must send it again, on a lease. */
bool cs_needs_lease(const cs_statement *statement);

#endif
