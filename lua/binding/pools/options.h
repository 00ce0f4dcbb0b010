#ifndef CSL_OPTIONS_H
#define CSL_OPTIONS_H

#include "binding/binding.h"

cistern_options *csl_check_options(lua_State *L, int index);
/* Pushes an empty owner, and returns where its options go. */
cistern_options **csl_new_options(lua_State *L);

#endif
