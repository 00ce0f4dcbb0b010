#ifndef CS_ENGINE_SIGNAL_H
#define CS_ENGINE_SIGNAL_H

#include "cistern.h"

/* cistern_signal_raise for use under a pool's lock: it leaves cs_loop_run_ready to the caller. */
void cs_signal_raise(cistern_signal *signal);

#endif
