-- A pool's policy options, and what its policy has been doing. The runner itself is in C.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local literal = require "cistern.policy.literal"

local policy = {}

-- That of cistern_policy_status, less the directory that may be put before it.
local LONGEST_PATH = 2048

local DEFAULTS = {
  policy = false,
  policy_interval = "auto",
  policy_params = false,
  on_bad_policy = "error",
  dry_run = false,
  workers = false,
}

local function resolve(path)
  local ngx = rawget(_G, "ngx")
  if ngx and ngx.config and path:sub(1, 1) ~= "/" then
    return (ngx.config.prefix():gsub("/*$", "/", 1)) .. path
  end
  return path
end

-- Each reads one option into the plan, or returns what is wrong with it.
local READERS = {}

function READERS.policy(plan, value)
  if value ~= false and (type(value) ~= "string" or value == "" or value:find("%z")) then
    return "policy must be the path of a script, or false; the script runs in a Lua state of its own"
  end
  plan.path = value and resolve(value)
  if value and #plan.path > LONGEST_PATH then
    return "the policy's path is too long"
  end
end

function READERS.policy_interval(plan, value)
  local usable = value ~= "auto" and (type(value) == "string" or type(value) == "number")
  plan.interval = usable and core.duration("policy_interval", value) or 0
  if value ~= "auto" and not (plan.interval >= 0.001 and plan.interval <= 86400) then
    return ('policy_interval must be "auto" or a duration from 1 ms to a day, not %s'):format(tostring(value))
  end
end

function READERS.policy_params(plan, value)
  if type(value) ~= "table" then
    plan.params = false
    return value and "policy_params must be a table, not a " .. type(value) or nil
  end
  local problem
  plan.params, problem = literal(value, "policy_params")
  return problem
end

function READERS.on_bad_policy(plan, value)
  plan.fallback = value == "fallback"
  if value ~= "fallback" and value ~= "error" then
    return ('on_bad_policy must be "error" or "fallback", not %s'):format(tostring(value))
  end
end

function READERS.dry_run(plan, value)
  plan.dry_run = value
  if type(value) ~= "boolean" then
    return "dry_run must be true or false, not a " .. type(value)
  end
end

function READERS.workers(plan, value)
  plan.workers = type(value) == "table" and value.handle or false
  if value and not core.is_workers(plan.workers) then
    return "workers must be a worker pool from cistern.workers, or false"
  end
end

---Checks the policy options among `options` and loads the script. Nothing changes until `apply`.
---@param handle? userdata the pool's, if it exists yet
---@param options table
---@return table? plan
---@return string? message
---@return string? code
---@return table? details
function policy.prepare(handle, options)
  local plan = {}
  for name, read in pairs(READERS) do
    local value = options[name]
    if value == core.null then
      value = DEFAULTS[name]
    end
    local problem = value ~= nil and read(plan, value)
    if problem then
      return fail("invalid", "%s", problem)
    end
  end
  if plan.path then
    local code
    plan.script, plan.problem, code = core.load_policy(plan.path)
    local fallback = plan.fallback
    if fallback == nil then
      fallback = (handle and core.policy_status(handle) or {}).fallback
    end
    if plan.problem and not fallback then
      return fail(code or "invalid", "policy: %s", plan.problem)
    end
  end
  return plan
end

---Starts the thread that the plan needs, with nothing to run yet, so that `apply` cannot fail for lack of it.
---@param handle userdata
---@param plan table from `prepare`
---@return true? ok
---@return string? message
---@return string? code
function policy.reserve(handle, plan)
  local needed = plan.path or plan.params or plan.workers or plan.dry_run or plan.fallback
  if not (needed or (plan.interval or 0) > 0) or core.policy_status(handle) then
    return true
  end
  local ok, message, code = core.set_policy(handle, { fallback = true })
  return ok and core.set_policy(handle, { fallback = false }), message, code
end

---@param handle userdata
---@param plan table from `prepare`; it can be applied once
---@return true? ok
---@return string? message
---@return string? code
function policy.apply(handle, plan)
  if not next(plan) then
    return true
  end
  return core.set_policy(handle, plan)
end

---Adds the policy's figures to a pool's statistics.
---@param handle userdata
---@param stats table
function policy.stats(handle, stats)
  local status = core.policy_status(handle)
  if status and status.path then
    stats.policy, stats.policy_hash, stats.policy_error = status.path, status.hash, status.error
    stats.policy_loaded_at = status.hash and status.loaded_at
    stats.policy_interval, stats.policy_runs, stats.dry_run = status.interval, status.runs, status.dry_run
  end
end

---The latest 64 decisions that differed from the one before, oldest first.
---@type fun(handle: userdata): table[]
policy.decisions = core.policy_decisions

---Starts the script afresh from its file.
---@type fun(handle: userdata): true?, string?, string?
policy.reload = core.reload_policy

---The calendar windows that are under way or to come, soonest first.
---@param handle userdata
---@return table[]
function policy.windows(handle)
  local windows, known, now = {}, core.policy_windows(handle)
  for _, window in ipairs(known) do
    window.state = now < window.warm_from and "upcoming"
      or now < window.from and "warming"
      or now < window.to and "open"
      or now < window.cool_until and "cooling"
    windows[#windows + 1] = window.state and window or nil
  end
  return windows
end

return policy
