/* How much of a long job is done before the event loop gets a turn. A job counts its work, in bytes or their
 * worth, and asks whether to pause wherever it could go on later. A short one never reads the clock.
 */
#ifndef CSL_COMMON_PACE_H
#define CSL_COMMON_PACE_H

#include <stdbool.h>
#include <stddef.h>

#include "base/time.h"

enum {
    CSL_STRIDE = 32 * 1024,  /* the work between two looks at the clock, and the longest run of one loop */
    CSL_MOST_WORK = 2 << 20, /* in one slice, whatever the clock says */
    CSL_VALUE_WORK = 32,     /* of making one value, beside its bytes */
    CSL_FUNCTION_WORK = 256  /* of calling a Lua function */
};

typedef enum {
    CSL_DONE,
    CSL_PAUSED, /* call again with the same arguments, and with Lua's stack as it was left */
    CSL_FAILED
} csl_progress;

typedef struct {
    int64_t credit, work;
    cs_time length, until;
} csl_pace;

static inline csl_pace csl_slice_of(cs_time length) {
    return (csl_pace){.credit = CSL_STRIDE, .length = length};
}

static inline csl_pace csl_without_pauses(void) {
    return (csl_pace){.credit = INT64_MAX};
}

static inline void csl_spend(csl_pace *pace, size_t work) {
    pace->credit -= (int64_t)work;
}

/* Never true at the start of a slice, so each makes progress. */
static inline bool csl_must_pause(csl_pace *pace) {
    if (__builtin_expect(pace->credit >= 0, 1))
        return false;
    cs_time now = cs_now();
    pace->work += CSL_STRIDE - pace->credit;
    pace->credit = CSL_STRIDE;
    pace->until = pace->until ? pace->until : now + pace->length;
    return pace->work >= CSL_MOST_WORK || now >= pace->until;
}

/* Where a loop over the bytes from `at` must stop to ask. */
static inline const char *csl_stride_end(const char *at, const char *end) {
    return end - at > CSL_STRIDE ? at + CSL_STRIDE : end;
}

#endif
