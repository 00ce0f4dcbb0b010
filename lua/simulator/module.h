/* Each part adds its functions to the module's table, which is on top of the stack. */
#ifndef CSL_SIMULATOR_MODULE_H
#define CSL_SIMULATOR_MODULE_H

#include "common/compat.h"

void csl_open_simulate(lua_State *L);
void csl_open_load(lua_State *L);
void csl_open_folders(lua_State *L);

#endif
