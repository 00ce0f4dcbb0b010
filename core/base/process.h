/* The whole process: what happens at a fork, whether it may start threads, and whether it has news. */
#ifndef CS_BASE_PROCESS_H
#define CS_BASE_PROCESS_H

#include <pthread.h>
#include <stdbool.h>

/* The lock order. A fork takes the parts' locks from first to last, so a thread that holds one may take
 * only later ones. The parent and the child go through them backwards. */
typedef enum {
    CS_FORK_MEMBERS,   /* the list of a budget's members */
    CS_FORK_POOLS,     /* the list of pools, then each one's `control`, then its `lock` */
    CS_FORK_UPKEEP,    /* what the pools share: the manager and the helpers */
    CS_FORK_FUTURES,   /* who waits for which task */
    CS_FORK_SIGNALS,   /* who waits for which signal */
    CS_FORK_LOOPS,     /* a thread's own loop, which the child forgets */
    CS_FORK_INNERMOST, /* those of cistern_hold_over_forks */
    CS_FORK_RANKS
} cs_fork_rank;

/* Any field may be NULL. */
typedef struct cs_fork_handler {
    void (*before)(void), (*in_parent)(void), (*in_child)(void);
    pthread_mutex_t *lock;        /* held over the fork, for a part that needs nothing else */
    struct cs_fork_handler *next; /* the registry's */
} cs_fork_handler;

/* `handler` must last as long as the process. */
void cs_on_fork(cs_fork_rank rank, cs_fork_handler *handler);

/* Changes in the child of each fork, and is never 0. What was made under another value has no threads here,
 * and shares its descriptors with the parent. */
unsigned cs_fork_epoch(void);
/* See cistern_defer_threads. */
bool cs_threads_deferred(void);

/* Brackets a short call into a library whose locks a child must not inherit while they are held (name
 * lookup, TLS, Kerberos). Once it has every lock, a fork waits briefly for these to end. */
void cs_fork_block(void);
void cs_fork_allow(void);
/* A thread's end counts as such a call, since that is when those libraries free what they keep for it. */
void cs_fork_block_to_end(void);
/* Has exit wait in the same way, and keep other threads out of those libraries while they are torn down. */
void cs_hold_blockers_at_exit(void);

/* Counts the times that any pool's subscriber went from having no event to having one. Whoever has many, and
 * found them all empty, need not look again until this moves. */
void cs_count_news(void);
unsigned cs_news(void);

#endif
