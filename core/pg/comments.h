/* Trace comments: those with the word `traceparent`, which a tracing library writes anew for each call. */
#ifndef CS_PG_COMMENTS_H
#define CS_PG_COMMENTS_H

#include "cistern.h"

bool cs_sql_has_trace(const char *sql);
/* What cs_text_hash would give for a job's key, were its SQL without trace comments. */
uint64_t cs_sql_hash_untraced(const char *key, size_t key_length);

#endif
