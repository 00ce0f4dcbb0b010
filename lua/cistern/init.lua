-- cistern: a PostgreSQL connection pool and a worker thread pool, sized by Lua policies.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local loops = require "cistern.loops"
local params = require "cistern.values.params"
local pools = require "cistern.pool"
local tables = require "cistern.base.tables"
local workers = require "cistern.workers"

local agent = loops.in_nginx and require "cistern.monitor.agent"

local cistern = {
  version = core.version,
  ---SQL's NULL inside an array. It equals cjson.null and ngx.null.
  null = core.null,
  bytea = params.bytea,
  array = params.array,
  json = params.json,
  json_array = require("cistern.values.json").array,
  identifier = require "cistern.values.identifier",
  pool = pools.new,
  workers = workers,
  now = core.now,
}

---@param name? string by default, "default"
---@return cistern.Pool? pool
---@return string? message
---@return string? code
---@return table? details
function cistern.get(name)
  local pool = pools.open[name or "default"]
  if pool then
    return pool
  end
  return fail("invalid", "no pool named '%s' is open", tostring(name or "default"))
end

---The open pools, by name.
---@return cistern.Pool[]
function cistern.pools()
  return tables.values(pools.open)
end

local function start()
  exceptions.try(loops.enter())
  if agent and agent.dictionary() then
    agent.start()
  end
  for _, pool in pairs(pools.open) do
    exceptions.try(core.start(pool.handle))
  end
  for _, one in ipairs(workers.list()) do
    exceptions.try(one.handle:start())
  end
  return true
end

---Starts every pool and worker pool in this process, without waiting. Call it in init_worker_by_lua, or after a fork.
---@return true? ok
---@return string? message
---@return string? code
function cistern.start()
  return exceptions.protect(start)
end

---Waits in whichever loop is running, and delivers pending hooks.
---@param duration number|string
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function cistern.sleep(duration)
  local left, message, code, details = core.duration("the time to sleep", duration)
  if not left then
    return nil, message, code, details
  end
  local wake_at = core.now() + left
  repeat
    -- Never 0, so that even the shortest sleep lets others run.
    local piece = math.max(hooks.longest_wait(left), 1e-6)
    local _
    _, message, code, details = loops.wait_signal(nil, piece)
    if code ~= "pending" then
      return nil, message, code, details
    end
    hooks.deliver()
    left = wake_at - core.now()
  until left <= 0
  return true
end

return cistern
