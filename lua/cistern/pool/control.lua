-- The methods with which an operator sees and steers a pool. None of them waits.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local loops = require "cistern.loops"
local params = require "cistern.pool.params"
local read_options = require("cistern.pool.options").read
local schema = require "cistern.base.schema"

---@class cistern.Pool
local Pool = {}

---@return table
function Pool:stats()
  loops.leave()
  local stats, hooks = core.stats(self.handle), self.pool.hooks
  stats.name, stats.clients = self.name, {}
  for _, client in ipairs(core.clients(self.handle)) do
    stats.clients[client.name] = client
  end
  stats.hook_errors, stats.hook_error = hooks and hooks.errors or 0, hooks and hooks.last_error
  local policy = core.policy_status(self.handle)
  if policy and policy.path then
    stats.policy, stats.policy_hash, stats.policy_error = policy.path, policy.hash, policy.error
    stats.policy_error_is_private = policy.error_is_private or nil
    stats.policy_edit_failed, stats.policy_window = policy.edit_failed, policy.window
    stats.policy_window_is_private = policy.window and policy.window_is_private or nil
    stats.policy_loaded_at = policy.hash and policy.loaded_at
    stats.policy_interval, stats.policy_runs, stats.dry_run = policy.interval, policy.runs, policy.dry_run
  end
  return stats
end

---Every connection, oldest first.
---@return table[]
function Pool:connections()
  local list = core.connections(self.handle)
  table.sort(list, function(a, b)
    return a.id < b.id
  end)
  return list
end

---The kinds of work, the one that was called last first.
---@return table[]
function Pool:kinds()
  return core.list_kinds(self.handle)
end

---The keys that callers have crowded lately, the hottest first.
---@return table[]
function Pool:keys()
  return core.keys(self.handle)
end

---The frequent and the slow statements, without their parameters, by the time that they took in all.
---@return table[]
function Pool:statements()
  local list = core.statements(self.handle)
  table.sort(list, function(a, b)
    return a.seconds > b.seconds
  end)
  return list
end

local KILL = {
  holder = schema.where("the holder of one of pool:connections()", function(value)
    return type(value) == "string" and value:find "^%x+$"
  end),
  id = schema.whole(1, 2 ^ 53 - 1, "the id of one of pool:connections()"),
  client = schema.text,
  idle_for = schema.duration,
}

---Stops the connections that match every key given, on the server too. An `id` names a connection, whoever
---has it by now. A `holder` names only what `connections` listed, and matches nothing once that has ended.
---With neither, it reaches the replicas too.
---@param given { holder?: string, id?: integer, client?: string, idle_for?: number|string }
---@return integer? count
---@return string? message
---@return string? code
---@return table? details
function Pool:kill(given)
  expect(given, "table", "what to kill")
  local which, message, code, details = schema.read(KILL, given, "kill")
  if not which then
    return nil, message, code, details
  elseif not next(which) then
    return fail("invalid", "kill needs an id, a client or idle_for, or a holder")
  end
  local idle_for = which.idle_for and math.max(which.idle_for, 1e-9)
  local count = core.kill(self.handle, which.id, which.client, idle_for, which.holder)
  for _, server in ipairs((which.id or which.holder) and {} or core.replicas(self.handle)) do
    local replica = core.replica(self.handle, server.name)
    count = count + (replica and core.kill(replica, nil, which.client, idle_for) or 0)
  end
  return loops.leave(count)
end

---Holds new callers in the queue until `resume`. Leases that are out go on.
---@return true
function Pool:pause()
  core.pause(self.handle, true)
  return loops.leave(true)
end

---@return true
function Pool:resume()
  core.pause(self.handle, false)
  return loops.leave(true)
end

-- The sizes are checked as the pool's own are.
local OVERRIDE = { min = schema.any, max = schema.any, duration = schema.duration, reason = schema.any }

local function set_override(handle, given)
  local duration = exceptions.try(schema.read(OVERRIDE, given, "override")).duration
  if not duration or given.min == nil and given.max == nil then
    exceptions.throw "an override needs min or max, and a duration"
  end
  local sizes = read_options { min = given.min, max = given.max }
  return loops.leave(core.override(handle, sizes, duration, tostring(given.reason or "override")))
end

---Sets sizes that outrank the policy for `duration`. With no argument, ends the override.
---@param given? { min?: integer, max?: integer, duration: number|string, reason?: string }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:override(given)
  if not given then
    return loops.leave(core.override(self.handle))
  end
  expect(given, "table", "the override")
  return exceptions.protect(set_override, self.handle, given)
end

---The policy's latest 64 decisions that differed from the one before, oldest first, with their reasons.
---@return table[]
function Pool:decisions()
  return core.policy_decisions(self.handle)
end

---The policy's calendar windows that are under way or to come, soonest first.
---@return table[]
function Pool:windows()
  local windows, known, now = {}, core.policy_windows(self.handle)
  for _, window in ipairs(known) do
    window.state = now < window.warm_from and "upcoming"
      or now < window.from and "warming"
      or now < window.to and "open"
      or now < window.cool_until and "cooling"
    windows[#windows + 1] = window.state and window or nil
  end
  return windows
end

---The parameters that the policy sees: the configured ones, and over them those that operators have set.
---@return table
function Pool:params()
  return params.merge(params.layers(self))
end

---Starts the policy afresh from its file.
---@return true? ok
---@return string? message
---@return string? code
function Pool:reload_policy()
  return loops.leave(core.reload_policy(self.handle))
end

return Pool
