/* A binary heap of tasks, by deadline. */
#ifndef CS_LOOP_TIMERS_H
#define CS_LOOP_TIMERS_H

#include "loop/loop.h"

typedef struct {
    cs_task **heap; /* from index 1 */
    size_t count, capacity;
} cs_timers;

bool cs_timers_reserve(cs_timers *timers, size_t count);
/* CS_NEVER takes the task out. */
void cs_timers_set(cs_timers *timers, cs_task *task, cs_time deadline);

static inline cs_time cs_timers_next(const cs_timers *timers) {
    return timers->count ? timers->heap[1]->deadline : CS_NEVER;
}

#endif
