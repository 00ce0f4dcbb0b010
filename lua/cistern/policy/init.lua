-- Ready-made policies. Each is a function from a sample to a decision, like one written by hand.
local caps = require "cistern.policy.caps"
local combine = require "cistern.policy.combine"
local demand = require "cistern.policy.demand"
local host = require "cistern.policy.host"

---@class cistern.KindSample
---@field arrival_rate number
---@field throughput number
---@field concurrency number
---@field busy integer
---@field waiting integer
---@field hold_mean number
---@field wait_p99 number
---@field timeouts integer
---@field rejected integer
---@field mixed boolean it is a client that has lately called with several statements or places

---@class cistern.KeySample
---@field key string
---@field busy integer
---@field waiting integer
---@field throughput number
---@field hold_mean number
---@field refused integer

---@class cistern.Blocker a session that others wait for, and that waits for no lock itself
---@field pid? integer none for a prepared transaction
---@field blocked integer the sessions behind it, at any distance
---@field blocked_ours integer those of them that are ours
---@field ours boolean it has this pool's application_name and role
---@field lock string as pg_locks has it: "relation" for a table, "transactionid" or "tuple" for a row
---@field mode string
---@field blocking_for number the longest wait for that lock
---@field relation? string
---@field application? string
---@field user? string
---@field state? string
---@field age? number of its transaction
---@field idle_for? number
---@field statement? string without its literals

---@class cistern.Locks
---@field time number when the server was asked
---@field waiting integer the sessions that wait for a lock
---@field longest number
---@field blockers cistern.Blocker[] the one that blocks most comes first

---@class cistern.Sample
---@field time number Unix time
---@field interval number seconds since the previous run
---@field min integer
---@field max integer
---@field limit integer
---@field total integer
---@field idle integer
---@field busy integer
---@field connecting integer
---@field waiting integer
---@field max_waiting integer
---@field down boolean
---@field paused boolean
---@field overridden boolean
---@field failed boolean the previous run did, or its decision was refused
---@field arrival_rate number
---@field throughput number
---@field utilization number
---@field concurrency number the mean number of busy connections
---@field hold_mean number
---@field hold_p50 number
---@field wait_p50 number
---@field wait_p99 number
---@field oldest_wait number
---@field delayed integer callers that got a connection after a wait of a millisecond or more
---@field connect_time number the mean of all the pool's connects
---@field timeouts integer
---@field rejected integer
---@field errors integer
---@field opened integer
---@field connect_errors integer
---@field params table
---@field configured table the settings without a policy
---@field clients table<string, table>
---@field kinds table<string, cistern.KindSample>
---@field keys cistern.KeySample[] the hottest first
---@field replicas table[] each has a `name`, `state`, `lag` and `resent`, and its own of the pool's figures
---@field locks? cistern.Locks the server's lock waits, if they are known
---@field workers? table
---@field server? integer how many more connections the server has room for
---@field peers? integer the busy connections of other processes' pools of this name, if just counted
---@field fleet? { members: integer, total: integer, share: integer }

---@class cistern.Decision
---@field min? number
---@field max? number
---@field max_waiting? integer
---@field acquire_timeout? number|string
---@field query_timeout? number|string|false
---@field idle_timeout? number|string|false
---@field max_per_key? integer|false
---@field pipeline? integer
---@field max_replica_lag? number|string|false
---@field replicas? table<string|integer, { min?: number, max?: number }> by name, by place, or "*"
---@field clients? table<string, table>
---@field budget? integer|{ total: integer }
---@field workers? { min?: number, max?: number }
---@field reason? string

---@alias cistern.Policy fun(s: cistern.Sample): cistern.Decision?

return {
  adaptive = require "cistern.policy.adaptive",
  calendar = require "cistern.policy.calendar",
  littles_law = demand.littles_law,
  utilization = demand.utilization,

  first = combine.first,
  largest = combine.largest,
  bounds = combine.bounds,
  cooldown = combine.cooldown,
  step_limit = combine.step_limit,

  capped_rule = caps.rule,
  log = host.log,
  wake_in = host.wake_in,
  count_peers = host.count_peers,
}
