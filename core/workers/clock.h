/* The clock for tasks' wait and run times. Reading the real one costs as much as queueing and running an
 * empty task, so a reading serves again until the processor's counter shows that it is about to be a
 * microsecond old. That is the finest time that the histograms tell apart, and their sums lose nothing. */
#ifndef CS_WORKERS_CLOCK_H
#define CS_WORKERS_CLOCK_H

#include "base/time.h"

/* All zero is ready for use. Its owner supplies the lock. */
typedef struct cs_task_clock {
    uint64_t ticks;
    cs_time time;
} cs_task_clock;

static inline cs_time cs_task_clock_read(cs_task_clock *clock) {
#ifdef __x86_64__
    const uint64_t fresh_for = 1000; /* the counter runs at 1 GHz or more */
    uint64_t ticks = __builtin_ia32_rdtsc();
    if (ticks - clock->ticks < fresh_for)
        return clock->time;
    clock->ticks = ticks;
#endif
    clock->time = cs_now();
    return clock->time;
}

#endif
