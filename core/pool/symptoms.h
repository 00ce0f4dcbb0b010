/* What a waiter's work shows of being stuck, for fairness.c to act on. */
#ifndef CS_POOL_SYMPTOMS_H
#define CS_POOL_SYMPTOMS_H

#include "pool/state.h"

/* Connections that come back this often keep nobody waiting for long. */
#define CS_PROMPT_TURNOVER (10 * CS_MILLISECOND)
enum {
    CS_FAR = 3,           /* times as quick, or as slow */
    CS_MOST_WEIGHED = 64, /* of the work that came last */
    CS_ROOMY = 8          /* a pool of this size can spare one for a jam that has not begun */
};

typedef struct {
    cs_time pace;
    bool is_sound;   /* it takes about as long as it ever did, however long that is */
    bool is_jammed;  /* it gives connections back too seldom for others to wait for them */
    bool is_stalled; /* its calls are taking far longer than they did, so more of them would only wait too */
    /* A lock can fill a pool sooner than any call is seen to be slow, so the rest need no proof of that. */
    bool is_piling_up; /* it takes the last connections, and has stopped giving any back */
    bool is_dominant;  /* it takes the last connections, and holds most of the others */
    bool is_suspect;   /* other work has stalled, and it has not run since: `pace` is theirs */
} cs_symptoms;

/* In a pool with `open` connections for it, of which `free` are not lent. */
cs_symptoms cs_symptoms_of(const cs_pool *pool, const cs_work *work, int64_t open, int64_t free);
/* Lists the works that came last, but for `own`, and returns how many. */
size_t cs_list_recent(const cs_pool *pool, const cs_work *own, const cs_work *recent[CS_MOST_WEIGHED]);

static inline int64_t cs_quarter_of(int64_t open) {
    return cs_most(open / 4, 1);
}

static inline bool cs_is_jammed(const cs_work *work, cs_time pace) {
    return pace >= CS_SLOW && pace >= CS_PROMPT_TURNOVER * work->busy;
}

static inline bool cs_is_overdue(const cs_work *work, cs_time pace) {
    return pace >= CS_SLOW + CS_FAR * work->hold;
}

/* Weaker evidence, for when there is no time to wait for better. */
static inline bool cs_is_late(const cs_work *work, cs_time pace) {
    return pace >= CS_PROMPT_TURNOVER / 2 + work->hold + work->hold / 2;
}

#endif
