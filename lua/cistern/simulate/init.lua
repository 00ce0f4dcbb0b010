-- A rehearsal: replays a trace against a policy and against pools without one, and judges the objectives.

local core = require "cistern.core"
local fixed_sizes = require "cistern.simulate.fixed_sizes"
local runs = require "cistern.simulate.runs"

local simulate = {}

---@class cistern.simulate.Plan: cistern.simulate.Setting
---@field policy string a path
---@field zone cistern.Zone for showing times
---@field compare boolean
---@field fixed? integer[] sizes to compare with, instead of the one for the mean load
---@field objectives table<string, number> the most that is allowed, by the name of a run's figure

---@class cistern.simulate.Run: cistern.simulate.Outcome, cistern.simulate.Pool
---@field refused integer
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
    return message:format(plan.trace.requests, MAX_REQUESTS)
  elseif plan.trace.duration > MAX_DAYS * 86400 then
    return ("the trace lasts %.0f days, and the limit is %d"):format(plan.trace.duration / 86400, MAX_DAYS)
  elseif largest * plan.processes > MAX_CONNECTIONS then
    return ("the processes together may hold at most %d connections; lower --limit"):format(MAX_CONNECTIONS)
  end
end

local function add_comparisons(plan, pools)
  local acquire_timeout = assert(core.duration("acquire_timeout", plan.options.acquire_timeout or 5))
  local peak, carries = fixed_sizes.for_peak(plan, acquire_timeout)
  if not peak then
    return nil, carries
  end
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
  return pools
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

---@param plan cistern.simulate.Plan
---@return cistern.simulate.Rehearsal? rehearsal
---@return string? message
function simulate.rehearse(plan)
  local pools, outcomes = { { name = "policy", kind = "policy", policy = plan.policy } }, nil
  local message = check_size(plan) ---@type string|boolean|nil
  if not message then -- an empty moment shows a bad policy or option before any long run
    outcomes, message = runs.all(plan, pools, { { offset = 0, duration = 0.001, rate = 0 } })
  end
  if not message and plan.compare then
    message = select(2, add_comparisons(plan, pools))
  end
  if not message then
    outcomes, message = runs.all(plan, pools)
  end
  if message or not outcomes then
    return nil, tostring(message)
  end

  local list = outcomes --[[@as cistern.simulate.Run[] ]]
  for i, run in ipairs(list) do
    for key, value in pairs(pools[i]) do
      run[key] = value
    end
    run.refused = run.timeouts + run.rejected
    run.refused_share = run.refused / math.max(run.requests, 1)
    run.connection_hours = run.connection_seconds / 3600
  end
  local objectives, passed = judge(plan.objectives, list[1])
  return { plan = plan, runs = list, peak_run = list[3], objectives = objectives, passed = passed }
end

return simulate
