/* What the parts of the module `cistern.core` share. One source serves Lua 5.4 and LuaJIT.
 *
 * Any Lua call may jump out. So: check the arguments, make the owning userdata, then take the resource.
 */
#ifndef CSL_BINDING_H
#define CSL_BINDING_H

#include "common/failure.h"
#include "common/fields.h"
#include "common/objects.h"

/* Pushes the registry's table `name`, which is made with that __mode if there is none. */
void csl_push_weak_table(lua_State *L, const char *name, const char *mode);
/* Pushes a module. */
void csl_require(lua_State *L, const char *name);

/* Sets a field to `{ count, sum, p50, p99, buckets }`. The list of buckets ends at the last that is not
 * empty. */
void csl_set_histogram(lua_State *L, const char *name, const cistern_histogram *histogram);

/* Pushes a new handle to the pool, with a reference of its own. */
void csl_push_pool(lua_State *L, cistern_pool *pool);

/* A signal is a userdata with the methods raise, lower and call. `loops.wait_signal` waits for one. */
cistern_signal *csl_check_signal(lua_State *L, int index);

/* Releases, as leaked, every lease that this state still holds. */
void csl_release_leases(lua_State *L);

/* Each part adds its functions to the module's table, which is on top of the stack. */
void csl_open_options(lua_State *L);
void csl_open_pool(lua_State *L);
void csl_open_inspect(lua_State *L);
void csl_open_calls(lua_State *L);
void csl_open_signals(lua_State *L);
void csl_open_listen(lua_State *L);
void csl_open_nginx(lua_State *L);
void csl_open_values(lua_State *L);
void csl_open_sql(lua_State *L);
void csl_open_workers(lua_State *L);
void csl_open_policy(lua_State *L);

#endif
