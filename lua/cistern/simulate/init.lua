-- A rehearsal: replays a trace against a policy and against pools without one, and judges the objectives.

local exceptions = require "cistern.base.exceptions"
local fixed_sizes = require "cistern.simulate.fixed_sizes"
local runs = require "cistern.simulate.runs"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local throw, try = exceptions.throw, exceptions.try

local simulate = {}

---@class cistern.simulate.Plan: cistern.simulate.Setting
---@field policy string a path
---@field zone cistern.Zone for showing times
---@field scale number by which the traffic was multiplied
---@field origin? string where the traffic came from
---@field caveats string[] what a reader must know before trusting the results
---@field compare boolean
---@field fixed? integer[] sizes to compare with, instead of the one for the mean load
---@field objectives table<string, number> the most that is allowed, by the name of a run's figure

---@class cistern.simulate.Run: cistern.simulate.Outcome, cistern.simulate.Pool
---@field refused_share number
---@field connection_hours number
---@field carries_peak? boolean set on the fixed size that was chosen for the peak

---@class cistern.simulate.Objective
---@field name string
---@field limit number
---@field value number
---@field met boolean

---@class cistern.simulate.Rehearsal
---@field plan cistern.simulate.Plan
---@field runs cistern.simulate.Run[] the policy's comes first
---@field peak_run? cistern.simulate.Run
---@field objectives cistern.simulate.Objective[]
---@field passed boolean the policy never failed, and met every objective

local MAX_REQUESTS = 2e9
local MAX_DAYS = 93
local MAX_CONNECTIONS = 65536
local OBJECTIVES = { "wait_p99", "refused", "refused_share", "connection_hours", "peak_connections" }

local function check_size(plan)
  local largest = runs.limit(plan.options)
  for _, size in ipairs(plan.fixed or {}) do
    largest = math.max(largest, size)
  end
  if plan.trace.requests > MAX_REQUESTS then
    local message = "the trace holds %.3g requests, and the limit is %.3g; use --scale or a shorter trace"
    throw(message, plan.trace.requests, MAX_REQUESTS)
  elseif plan.trace.duration > MAX_DAYS * 86400 then
    throw("the trace lasts %.0f days, and the limit is %d", plan.trace.duration / 86400, MAX_DAYS)
  elseif largest * plan.processes > MAX_CONNECTIONS then
    throw("the processes together may hold at most %d connections; lower --limit", MAX_CONNECTIONS)
  end
end

local function add_comparisons(plan, pools)
  local acquire_timeout = try(schema.duration("acquire_timeout", plan.options.acquire_timeout or 5))
  local peak, carries = fixed_sizes.for_peak(plan, acquire_timeout)
  local max = math.floor(tonumber(plan.options.max) or peak)
  local min = math.min(math.floor(tonumber(plan.options.min) or 2), max)
  pools[2] = { name = ("min %d, max %d"):format(min, max), kind = "plain", min = min, max = max }
  pools[3] = fixed_sizes.pool(peak)
  pools[3].carries_peak = carries
  local seen = { [peak] = true }
  for _, size in ipairs(plan.fixed or { fixed_sizes.for_mean(plan, peak) }) do
    pools[#pools + 1] = not seen[size] and fixed_sizes.pool(size) or nil
    seen[size] = true
  end
end

local function judge(limits, run)
  local objectives, passed = {}, run.policy_errors == 0
  for _, name in ipairs(OBJECTIVES) do
    if limits[name] then
      -- A refused request never got its connection, so more than 1% of them miss any p99.
      local met = run[name] <= limits[name] and not (name == "wait_p99" and run.refused_share > 0.01)
      objectives[#objectives + 1] = { name = name, limit = limits[name], value = run[name], met = met }
      passed = passed and met
    end
  end
  return objectives, passed
end

-- To its caller, a request that was cancelled is as lost as one that got no connection.
local function add_shares(tally)
  tally.refused = tally.requests - tally.served
  tally.refused_share = tally.refused / math.max(tally.requests, 1)
  tally.served_share = 1 - tally.refused_share
end

---Throws if the plan cannot be run.
---@param plan cistern.simulate.Plan
---@return cistern.simulate.Rehearsal
function simulate.rehearse(plan)
  check_size(plan)
  local pools = { { name = "policy", kind = "policy", policy = plan.policy } }
  try(runs.check(plan, plan.policy))
  if plan.compare then
    add_comparisons(plan, pools)
  end

  local list = try(runs.all(plan, pools)) --[[@as cistern.simulate.Run[] ]]
  for i, outcome in ipairs(list) do
    local run = tables.merge(outcome, pools[i])
    add_shares(run)
    for _, kind in pairs(run.kinds) do
      add_shares(kind)
    end
    run.connection_hours = run.connection_seconds / 3600
    list[i] = run
  end
  local objectives, passed = judge(plan.objectives, list[1])
  return { plan = plan, runs = list, peak_run = list[3], objectives = objectives, passed = passed }
end

return simulate
