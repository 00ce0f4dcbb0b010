/* Asking a server how far it has got in the write-ahead log. None of this waits. */
#ifndef CS_REPLICAS_QUESTIONS_H
#define CS_REPLICAS_QUESTIONS_H

#include "replicas/verdict.h"

/* A server that takes longer has not answered. */
#define CS_ANSWER_PATIENCE CS_SECOND

/* The latest question to one server. It starts as zero. */
typedef struct {
    cistern_call *call; /* until its answer is taken */
    cs_time asked_at;
} cs_question;

static inline bool cs_is_answered(const cs_question *question) {
    return question->call && cistern_call_done(question->call);
}

/* It waits `interval` for a connection. After a long silence, a pool that has none free opens one more. */
void cs_ask_primary(cs_question *question, cistern_pool *pool, const cs_trail *trail, cs_time interval);
void cs_ask_replica(cs_question *question, cistern_pool *probe);
/* These take an answer. The first gives the origin of the primary's results, or 0; the second the failure's
 * code. */
uint32_t cs_hear_primary(cs_question *question, cs_trail *trail);
cistern_code cs_hear_replica(cs_question *question, cs_standing *standing);

#endif
