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
/* A field of the table at `index`; 0 or false if it is absent. */
double csl_get_number(lua_State *L, int index, const char *name);
bool csl_get_boolean(lua_State *L, int index, const char *name);

/* The one lock for what a process's Lua states share. No other is taken under it, and a fork holds it. */
void csl_lock(void);
void csl_unlock(void);

/* Each part adds its functions to the module's table, which is on top of the stack. */
void csl_open_options(lua_State *L);
void csl_open_handle(lua_State *L);
void csl_open_control(lua_State *L);
void csl_open_credentials(lua_State *L);
void csl_open_inspect(lua_State *L);
void csl_open_events(lua_State *L);
void csl_open_params(lua_State *L);
void csl_open_json(lua_State *L);
void csl_open_decode(lua_State *L);
void csl_open_results(lua_State *L);
void csl_open_rows(lua_State *L);
void csl_open_sql(lua_State *L);
void csl_open_call(lua_State *L);
void csl_open_lease(lua_State *L);
void csl_open_deadlocks(lua_State *L);
void csl_open_start(lua_State *L);
void csl_open_outcomes(lua_State *L);
void csl_open_signals(lua_State *L);
void csl_open_listen(lua_State *L);
void csl_open_waiting(lua_State *L);
void csl_open_nginx(lua_State *L);
void csl_open_workers(lua_State *L);
void csl_open_futures(lua_State *L);
void csl_open_policy(lua_State *L);

#endif
