---@meta cistern.simulator
-- The C module that serves `simulate` and `tune`.
-- luacheck: no unused, ignore 241

local simulator = {}

---One kind of modelled work, or a part of one, such as the orders for a sale's item beside all other orders. The pool
---tells its own kinds by `client` and `work`. Times are seconds.
---@class cistern.simulator.Work
---@field name string under which the outcome has it. Parts with one name are added up
---@field client? string
---@field numbers_clients? boolean each caller has a name of its own: `client`, a space and a number
---@field work? string its statement without literals, or its place
---@field acquire_timeout? number as a view's
---@field query_timeout? number as a view's, for the whole of a request's hold; `math.huge` for none
---@field retries? integer how many more attempts a caller makes when one fails
---@field backoff? number the mean pause before the first of them. Each is from half to one and a half of its mean
---@field backoff_factor? number by which the mean grows with each; 1 by default
---@field hold? number a mean request's, alone on the database; by default `holds[1]`
---@field variation? number of the hold: standard deviation over mean
---@field network? number the part of `hold` that takes none of the server's capacity
---@field locked_network? number the part of `network` for which its row stays locked
---@field keys? integer each request is for one of the first so many rows of `table`, at random
---@field table? string by default its `name`. Kinds with one table share its rows
---@field passes_key? boolean the pool is given the key: `table`, a space and the row's number
---@field locks_row? boolean requests for one row take turns, and hold their connections meanwhile. PostgreSQL's order is less fair, so its tail is longer
---@field contention? number each waiter for a row makes its holder slower by this share

---@class cistern.simulator.Kind: cistern.simulator.Work
---@field ends number[] of the spans of its traffic, in seconds into the trace
---@field counts integer[] the requests in each span

---A table lock. Requests of its kinds that reach the server meanwhile wait for its end, with their connections.
---@class cistern.simulator.Lock
---@field at number seconds into the trace
---@field duration number
---@field kinds? string[] by name. Without them the whole database stalls
---@field table? string its `relation` in a policy's `s.locks`. A stall with no table leaves `s.locks` nil

---While it lasts, requests make progress `factor` times as slowly. Those that overlap multiply.
---@class cistern.simulator.Slowdown
---@field at number seconds into the trace
---@field duration number
---@field factor number
---@field kinds? string[] by name; all by default

---@class cistern.simulator.Scenario
---@field kinds cistern.simulator.Kind[] at most 1,024
---@field locks? cistern.simulator.Lock[]
---@field slowdowns? cistern.simulator.Slowdown[]
---@field start number the Unix time at which the trace starts
---@field seed integer
---@field holds number[] the time of a request while n run, for each n up to the sum of the pools' limits. Every kind slows in that proportion
---@field connect_time number also that of a cancel
---@field max_connections? integer the server's room
---@field processes integer
---@field process_weights? number[] one for each, in proportion to which they get the requests
---@field options table<string, string> each pool's
---@field clients? table<string, table<string, string>> and its rules
---@field policy? string a path
---@field params? string a table constructor
---@field policy_interval? number
---@field workers? integer the `max` of an idle worker pool for the script to see
---@field periods integer how many the outcome has

---Sizes are means over the period, and add up all the processes.
---@class cistern.simulate.Period
---@field arrivals number
---@field refused number the requests that failed, for any cause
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

---Each request is served, is refused or passes its query_timeout, as its last attempt did.
---@class cistern.simulate.Tally
---@field requests integer
---@field attempts integer
---@field served integer
---@field refused integer `timeouts` and `rejected` together
---@field timeouts integer
---@field rejected integer turned away, or revoked
---@field query_timeouts integer
---@field wait_mean number for a connection, of the requests that got one. Refused attempts and their pauses are part of it
---@field wait_p50 number
---@field wait_p99 number
---@field wait_max number
---@field latency_p50 number wait and hold together, of the requests that were served
---@field latency_p99 number

---@class cistern.simulate.KindOutcome: cistern.simulate.Tally
---@field failure_p50 number how long the others took to fail
---@field failure_p99 number
---@field lock_seconds number connection-seconds spent waiting for locks
---@field busy_seconds number and spent in all
---@field by_period table<"arrivals"|"refused"|"wait_p99", number[]>

---@class cistern.simulate.Outcome: cistern.simulate.Tally
---@field kinds table<string, cistern.simulate.KindOutcome>
---@field opened integer
---@field connect_errors integer
---@field resizes integer
---@field policy_errors integer
---@field configured_max integer each pool's, without a policy or a budget
---@field peak_connections integer
---@field connection_seconds number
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

---Starts a run on a thread of its own. It raises for a malformed scenario, and fails for a bad option or policy.
---@param scenario cistern.simulator.Scenario
---@return cistern.simulator.Simulation? simulation
---@return string? message
function simulator.simulate(scenario) end

---@return boolean
function simulator.stderr_is_terminal() end

---@param path string
---@return string[]? paths of what it holds, sorted. Those of folders end in a slash
---@return string? message
function simulator.list_folder(path) end

---@class cistern.tune.Slice
---@field elapsed number
---@field completed number
---@field errors number
---@field cause string of the first error
---@field seconds number the sum of the completed requests' times
---@field squares number and of their squares
---@field running number requests that are still out
---@field connect_time number the pool's median

---One request. It draws a value from each range, and a statement's `ranges` say which of those its $1, $2... are.
---@class cistern.simulator.Workload
---@field mode "query"|"script"|"lease"|"atomic" a lease sends each statement in a round trip of its own
---@field statements {sql: string, ranges: integer[]}[] one, for a query or a script
---@field ranges {low: integer, high: integer}[]

---@class cistern.simulator.Load
local Load = {}

---Blocks while `clients` send the workload in a loop. Requests that are out at the end go on into the next
---call. With no clients, it returns as soon as none is out.
---@param workload cistern.simulator.Workload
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
