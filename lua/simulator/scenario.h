/* Reads a scenario from the Lua table that lua/cistern/simulator.d.lua describes. */
#ifndef CSL_SIMULATOR_SCENARIO_H
#define CSL_SIMULATOR_SCENARIO_H

#include "common/compat.h"
#include "simulator/simulate.h"

/* The table is at index 1, and `scenario` starts zeroed. It fails for a bad option or policy, and raises for
 * a bad table. Free the scenario in every case. */
bool csl_read_scenario(lua_State *L, csl_scenario *scenario, cistern_error **error);
void csl_scenario_free(csl_scenario *scenario);

#endif
