/* nginx's master keeps this module loaded through a reload, but reads the Lua modules afresh. */
#ifndef CSL_NGINX_UPGRADES_H
#define CSL_NGINX_UPGRADES_H

#include "binding/binding.h"

/* Fails if the file that this module was loaded from now holds another build. */
bool csl_check_build(cistern_error **error);

#endif
