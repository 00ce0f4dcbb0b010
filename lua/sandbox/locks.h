/* The server's lock waits, as a policy and the monitor see them. */
#ifndef CSL_SANDBOX_LOCKS_H
#define CSL_SANDBOX_LOCKS_H

#include "cistern.h"
#include "common/compat.h"

enum {
    CSL_BLOCKERS = 8
};

/* A session that others wait for, and that waits for no lock itself. What the server does not tell is empty,
 * or for a time negative. */
typedef struct {
    int pid;              /* 0 for a prepared transaction */
    int64_t blocked;      /* the sessions behind it, at any distance */
    int64_t blocked_ours; /* those of them that are ours */
    bool ours;            /* it has this pool's application_name and role */
    double age;           /* of its transaction */
    double idle_for;
    /* Of its locks, the one with the longest queue, in the words of pg_locks. */
    char lock[CISTERN_NAME_SIZE], mode[CISTERN_NAME_SIZE], relation[CISTERN_TEXT_SIZE];
    double blocking_for; /* the longest wait in that queue */
    char application[CISTERN_NAME_SIZE], user[CISTERN_NAME_SIZE], state[CISTERN_NAME_SIZE];
    char statement[CISTERN_TEXT_SIZE]; /* without its literals */
} csl_blocker;

typedef struct {
    double time; /* Unix time */
    int64_t waiting;
    double longest;
    int blocker_count;
    csl_blocker blockers[CSL_BLOCKERS]; /* the one that blocks most comes first */
} csl_locks;

void csl_push_locks(lua_State *L, const csl_locks *locks);

#endif
