/* Worker pools in the module `cistern.core`. Lua's objects keep the handle in the field `handle`. */
#ifndef CSL_TASKS_HANDLE_H
#define CSL_TASKS_HANDLE_H

#include "binding/binding.h"

/* NULL if the value is no worker pool's handle. */
cistern_workers *csl_test_workers(lua_State *L, int index);

#endif
