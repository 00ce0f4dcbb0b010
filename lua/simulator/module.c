/* The module `cistern.simulator`, which only the `cistern` command loads.
 *
 * It has its own copy of the pool's logic and of the sandbox, which keep no state for the process. For real
 * pools and for threads it calls the public API in `cistern.core`, so that there is one engine.
 */
#include "simulator/module.h"

#include <unistd.h>

#include "cistern.h"

static int stderr_is_terminal(lua_State *L) {
    lua_pushboolean(L, isatty(STDERR_FILENO));
    return 1;
}

CISTERN_API int luaopen_cistern_simulator(lua_State *L) {
    lua_newtable(L);
    lua_pushcfunction(L, stderr_is_terminal);
    lua_setfield(L, -2, "stderr_is_terminal");
    csl_open_simulate(L);
    csl_open_load(L);
    csl_open_folders(L);
    return 1;
}
