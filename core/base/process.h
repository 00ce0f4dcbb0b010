/* Facts about the whole process: whether it is a fork's child, and whether it may start threads. */
#ifndef CS_BASE_PROCESS_H
#define CS_BASE_PROCESS_H

#include <stdbool.h>

/* Changes in the child of each fork, and is never 0. What was made under another value has no threads here,
 * and shares its descriptors with the parent. */
unsigned cs_fork_epoch(void);
/* See cistern_defer_threads. */
bool cs_threads_deferred(void);

/* Brackets a short call into a library whose locks a child must not inherit while they are held (name
 * lookup, TLS, Kerberos). A fork waits briefly for these to end. */
void cs_fork_block(void);
void cs_fork_allow(void);
/* Has exit wait in the same way, and keep other threads out of those libraries while they are torn down. */
void cs_hold_blockers_at_exit(void);

#endif
