-- A rehearsal: replays a trace against a policy and against pools without one, and judges the objectives.

local exceptions = require "cistern.base.exceptions"
local fixed_sizes = require "cistern.simulate.fixed_sizes"
local objectives = require "cistern.simulate.objectives"
local runs = require "cistern.simulate.runs"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local verdict = require "cistern.simulate.verdict"
local windows = require "cistern.simulate.windows"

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
---@field objectives cistern.simulate.Limit[]

---Here `refused` counts every request that was not served.
---@class cistern.simulate.Shares: cistern.simulate.Tally
---@field refused_share number
---@field served_share number

---@class cistern.simulate.RunKind: cistern.simulate.KindOutcome, cistern.simulate.Shares

---@class cistern.simulate.Run: cistern.simulate.Outcome, cistern.simulate.Pool, cistern.simulate.Shares
---@field kinds table<string, cistern.simulate.RunKind>
---@field connection_hours number
---@field carries_peak? boolean set on the fixed size that was chosen for the peak

---@class cistern.simulate.Rehearsal
---@field plan cistern.simulate.Plan
---@field policy cistern.simulate.Run
---@field no_policy? cistern.simulate.Run the same pools without the script; it may be the first comparison too
---@field comparisons cistern.simulate.Run[] a pool that grows on demand, the fixed size for the peak, and other sizes
---@field verdict? cistern.simulate.Verdict
---@field objectives cistern.simulate.Objective[]
---@field passed boolean the policy never failed, and met every objective

local DEFAULT_MIN = 2
local MAX_REQUESTS = 2e9
local MAX_DAYS = 93
local MAX_CONNECTIONS = 65536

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

local function plain_pool(plan, max)
  local min = math.min(math.floor(tonumber(plan.options.min) or DEFAULT_MIN), max)
  return { name = ("min %d, max %d"):format(min, max), kind = "plain", min = min, max = max }
end

-- Returns the place of the pool that differs from the policy's only in having no script.
local function add_comparisons(plan, pools, configured_max)
  local acquire_timeout = try(schema.duration("acquire_timeout", plan.options.acquire_timeout or 5))
  local peak, carries = fixed_sizes.for_peak(plan, acquire_timeout)
  pools[2] = plain_pool(plan, plan.options.max and configured_max or peak)
  pools[3] = fixed_sizes.pool(peak)
  pools[3].carries_peak = carries
  local seen = { [peak] = true }
  for _, size in ipairs(plan.fixed or { fixed_sizes.for_mean(plan, peak) }) do
    pools[#pools + 1] = not seen[size] and fixed_sizes.pool(size) or nil
    seen[size] = true
  end
  if pools[2].max == configured_max then
    return 2
  end
  pools[#pools + 1] = plain_pool(plan, configured_max)
  return #pools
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
  objectives.check(plan)
  local pools = { { name = "policy", kind = "policy", policy = plan.policy } }
  local configured_max = try(runs.check(plan, plan.policy))
  plan.caveats[#plan.caveats + 1] = windows.caveat(plan)
  local plain = plan.compare and add_comparisons(plan, pools, configured_max)

  local rehearsal = { plan = plan, comparisons = {} }
  for i, outcome in ipairs(try(runs.all(plan, pools))) do
    local run = tables.merge(outcome, pools[i])
    add_shares(run)
    for _, kind in pairs(run.kinds) do
      add_shares(kind)
    end
    run.connection_hours = run.connection_seconds / 3600
    rehearsal.policy, rehearsal.no_policy = rehearsal.policy or run, i == plain and run or rehearsal.no_policy
    rehearsal.comparisons[#rehearsal.comparisons + 1] = (i == 2 or run.kind == "fixed") and run or nil
  end
  rehearsal.verdict = rehearsal.no_policy and verdict.of(rehearsal.policy, rehearsal.no_policy)
  rehearsal.objectives = objectives.judge(plan.objectives, rehearsal.policy)
  rehearsal.passed = rehearsal.policy.policy_errors == 0
  for _, objective in ipairs(rehearsal.objectives) do
    rehearsal.passed = rehearsal.passed and objective.met
  end
  return rehearsal
end

return simulate
