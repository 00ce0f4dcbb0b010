/* Shows a budget's members the flag behind ngx.worker.exiting(). They have threads of their own, and no Lua.
 */
#include "engine/draining.h"

#include <dlfcn.h>

__attribute__((constructor)) static void find_draining_flag(void) {
    cs_draining_flag = dlsym(RTLD_DEFAULT, "ngx_exiting");
}
