/* What every call has in common. Each type has a struct that starts with cistern_call, and a cs_call_type.
 *
 * A call belongs to the thread that started it, and runs in that thread's loop. Others can only wake it.
 */
#ifndef CS_ENGINE_CALL_H
#define CS_ENGINE_CALL_H

#include "loop/loop.h"

typedef enum {
    CS_EXTENDS_CALL,
    CS_EXTENDS_CALLER,
    CS_EXTENDS_STATEMENT
} cs_call_base;

typedef struct {
    cs_call_base base;                                /* which struct its own starts with */
    void (*run)(cistern_call *call, unsigned causes); /* it was woken, or its time is up */
    void (*abandon)(cistern_call *call);              /* ends it early, and leaves it done */
    void (*dispose)(cistern_call *call);              /* or NULL: frees what else it owns once it is done */
} cs_call_type;

struct cistern_call {
    const cs_call_type *type;
    cistern_pool *pool; /* pinned until the call is freed, or NULL */
    cistern_pool *home; /* likewise the pool that it was made on, if it went to a replica's; or NULL */
    cs_source source;
    cs_link link; /* among the calls of whatever wakes it, under that one's lock */
    unsigned epoch;
    bool done;
    void (*notify)(void *context);
    void *notify_context;
    cistern_error *error;
    cistern_result *result;
};

static inline cistern_call *cs_call_at(cs_link *link) {
    return CS_CONTAINER(link, cistern_call, link);
}

/* A call in this thread's loop: `size` zeroed bytes for its type's struct, and then `extra` more. */
void *cs_call_new(const cs_call_type *type, cistern_pool *pool, size_t size, size_t extra,
                  cistern_error **error);
/* Refuses this thread any call on `pool`, whose credentials it is fetching. NULL ends that. */
void cs_forbid_pool(const cistern_pool *pool);
/* Once no other thread can reach the call. It takes over `error`, which may be NULL. */
void cs_call_finish(cistern_call *call, cistern_error *error);
/* Waits for a call, which may be NULL, and frees it. If it succeeded, `result` gets any result. */
bool cs_await(cistern_call *call, cistern_result **result, cistern_error **error);

#endif
