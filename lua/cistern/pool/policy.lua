-- A pool's policy options. The runner itself is in C.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local literal = require "cistern.policy.literal"
local prefixed = require "cistern.base.prefixed"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local try = exceptions.try

local policy = {}

-- That of cistern_policy_status, less the directory that may be put before it.
local LONGEST_PATH = 2048

local function script_path(_, value)
  if type(value) ~= "string" or value == "" or value:find("%z") then
    return nil, "policy must be the path of a script, or false; the script runs in a Lua state of its own"
  elseif #prefixed(value) > LONGEST_PATH then
    return nil, "the policy's path is too long"
  end
  return prefixed(value)
end

local params = schema.of_type("table", "a table", function(value)
  return literal(value, "policy_params")
end)

local function interval(name, value)
  local seconds = schema.duration(name, value)
  if not schema.is_within(seconds, 0.001, 86400) then
    return nil, name .. ' must be "auto" or a duration from 1 ms to a day'
  end
  return seconds
end

local workers = schema.where("a worker pool from cistern.workers, or false", function(value)
  return type(value) == "table" and core.is_workers(value.handle or false)
end)

policy.OPTIONS = {
  policy = schema.unless(false, script_path),
  policy_interval = schema.unless("auto", interval, 0),
  policy_params = schema.unless(false, params),
  on_bad_policy = schema.one_of { "error", "fallback" },
  dry_run = schema.boolean,
  workers = schema.unless(false, workers),
}

-- What cistern.null stands for, where that is not `false`.
local DEFAULTS = { policy_interval = "auto", on_bad_policy = "error" }

-- What bears on whether the pool takes a decision, once these options are in force.
local function traits(handle, given, plan)
  local pool, has_workers = {}, false
  if handle then
    pool, has_workers = core.policy_sees(handle)
  end
  pool.workers = plan.workers == nil and has_workers or plan.workers and true
  for _, name in ipairs { "max", "limit", "budget", "clients" } do
    if given[name] ~= nil then
      pool[name] = given[name] ~= core.null and given[name] or nil
    end
  end
  local options = core.pool_options()
  pool.budget, pool.max = pool.budget and true, tonumber(pool.max or options.max.default)
  pool.limit = given.limit ~= nil and pool.limit
    or math.max(pool.limit or assert(tonumber(options.limit.default)), pool.max or 0)
  return literal(pool) or literal(tables.merge(pool, { clients = false })) -- rules too many to hand over
end

local function load(handle, given, plan)
  local script, problem, code = core.load_policy(plan.path)
  if script then
    local suits
    suits, problem, code = script:suits(traits(handle, given, plan))
    script = suits and script or script:close()
  end
  return script, problem, code
end

---Checks the policy options among `given` and loads the script, or throws. Nothing changes until `apply`.
---@param handle? userdata the pool's, if it exists yet
---@param given table
---@return table plan
function policy.prepare(handle, given)
  local own = {}
  for name in pairs(policy.OPTIONS) do
    own[name] = given[name]
    if own[name] == core.null then
      own[name] = DEFAULTS[name] or false
    end
  end
  local options = try(schema.read(policy.OPTIONS, own))
  local plan = {
    path = options.policy,
    interval = options.policy_interval,
    params = options.policy_params,
    fallback = options.on_bad_policy and options.on_bad_policy == "fallback",
    dry_run = options.dry_run,
    workers = options.workers and options.workers.handle,
  }
  if plan.path then
    local code
    plan.script, plan.problem, code = load(handle, given, plan)
    local fallback = plan.fallback
    if fallback == nil then
      fallback = (handle and core.policy_status(handle) or {}).fallback
    end
    if plan.problem and not fallback then
      try(nil, "policy: " .. plan.problem, code or "invalid")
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

return policy
