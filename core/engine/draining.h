/* How a budget's members learn that their process has been replaced, and only finishes what it had begun. */
#ifndef CS_ENGINE_DRAINING_H
#define CS_ENGINE_DRAINING_H

#include <stdint.h>

/* The host's flag for that, or NULL. It is set before any pool is made. */
extern const volatile uintptr_t *cs_draining_flag;

#endif
