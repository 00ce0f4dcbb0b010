/* Time inside the core: nanoseconds on the monotonic clock. */
#ifndef CS_BASE_TIME_H
#define CS_BASE_TIME_H

#include <stdint.h>
#include <time.h>

typedef int64_t cs_time;

#define CS_MICROSECOND ((cs_time)1000)
#define CS_MILLISECOND ((cs_time)1000000)
#define CS_SECOND ((cs_time)1000000000)
/* A time or a duration that never ends. Two of them can be added without overflow. */
#define CS_NEVER (INT64_MAX / 4)

static inline cs_time cs_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * CS_SECOND + now.tv_nsec;
}

/* Seconds on the wall clock. */
static inline double cs_unix_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Negative values and NaN give 0. */
static inline cs_time cs_from_seconds(double seconds) {
    if (!(seconds > 0))
        return 0;
    return seconds >= (double)CS_NEVER / 1e9 ? CS_NEVER : (cs_time)(seconds * 1e9 + 0.5);
}

static inline double cs_to_seconds(cs_time time) {
    return (double)time / 1e9;
}

static inline cs_time cs_earlier(cs_time a, cs_time b) {
    return a < b ? a : b;
}

static inline cs_time cs_after(cs_time now, cs_time duration) {
    return cs_earlier(now + duration, CS_NEVER);
}

static inline struct timespec cs_to_timespec(cs_time time) {
    return (struct timespec){.tv_sec = time / CS_SECOND, .tv_nsec = time % CS_SECOND};
}

#endif
