/* Tasks by deadline. Callers with the same timeout come in the order in which they expire, so most tasks join
 * the end of a sorted list in constant time. One that fits no list goes in a heap. */
#ifndef CS_LOOP_TIMERS_H
#define CS_LOOP_TIMERS_H

#include "loop/loop.h"

enum {
    CS_TIMER_LISTS = 3
};

typedef struct {
    cs_link lists[CS_TIMER_LISTS];
    cs_heap heap;
} cs_timers;

void cs_timers_init(cs_timers *timers);
/* CS_NEVER takes the task out. */
void cs_timers_set(cs_timers *timers, cs_task *task, cs_time deadline);
/* The task that expires first, or NULL. */
cs_task *cs_timers_first(const cs_timers *timers);

static inline cs_time cs_timers_next(const cs_timers *timers) {
    const cs_task *first = cs_timers_first(timers);
    return first ? first->deadline : CS_NEVER;
}

#endif
