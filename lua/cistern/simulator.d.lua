---@meta cistern.simulator
-- The C module that serves `simulate` and `tune`.
-- luacheck: no unused, ignore 241

local simulator = {}

---Sizes are means over the period, and add up all the processes.
---@class cistern.simulate.Period
---@field arrivals number
---@field refused number
---@field open number
---@field busy number
---@field max number
---@field wait_p50 number
---@field wait_p99 number

---@class cistern.simulate.Note
---@field kind "decision"|"log"|"error"
---@field at number seconds into the trace
---@field min integer
---@field max integer
---@field text string

---@class cistern.simulate.Outcome
---@field requests integer
---@field served integer
---@field timeouts integer
---@field rejected integer
---@field opened integer
---@field connect_errors integer
---@field resizes integer
---@field policy_errors integer
---@field peak_connections integer
---@field connection_seconds number
---@field wait_mean number
---@field wait_p50 number
---@field wait_p99 number
---@field wait_max number
---@field periods cistern.simulate.Period[]
---@field notes cistern.simulate.Note[]

---@class cistern.simulator.Simulation
local Simulation = {}

---Blocks. Gives false at the timeout.
---@param timeout number
---@return cistern.simulate.Outcome|false|nil outcome
---@return string? message
function Simulation:wait(timeout) end

---@return number seconds of the trace that have been replayed
function Simulation:reached() end

---Stops the run, without waiting for it.
function Simulation:close() end

---Starts a run on a thread of its own.
---@param scenario table as cistern.simulate.runs builds it
---@return cistern.simulator.Simulation? simulation
---@return string? message
function simulator.simulate(scenario) end

---@return boolean
function simulator.stderr_is_terminal() end

---@class cistern.tune.Slice
---@field elapsed number
---@field completed number
---@field errors number
---@field cause string of the first error
---@field seconds number the sum of the completed requests' times
---@field squares number and of their squares
---@field running number requests that are still out
---@field connect_time number the pool's median

---@class cistern.simulator.Load
local Load = {}

---Blocks while `clients` send the workload in a loop. Requests that are out at the end go on into the next
---call. With no clients, it returns as soon as none is out.
---@param workload {sql: string, script: boolean, ranges: {low: integer, high: integer}[]}
---@param clients integer
---@param seconds number
---@return cistern.tune.Slice? slice
---@return string? message
function Load:run(workload, clients, seconds) end

function Load:close() end

---@param handle userdata a pool's
---@return cistern.simulator.Load
function simulator.load(handle) end

return simulator
