-- The methods with which an operator sees and steers a pool. None of them waits.
local arguments = require "cistern.base.arguments"
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local loops = require "cistern.loops"
local policy = require "cistern.pool.policy"
local read_options = require "cistern.pool.options"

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
  policy.stats(self.handle, stats)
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

---The frequent and the slow statements, without their parameters, by the time that they took in all.
---@return table[]
function Pool:statements()
  local list = core.statements(self.handle)
  table.sort(list, function(a, b)
    return a.seconds > b.seconds
  end)
  return list
end

---Stops the connections that match every key given, on the server too. An `id` names a connection, whoever
---has it by now. A `holder` names only what `connections` listed, and matches nothing once that has ended.
---@param which { holder?: string, id?: integer, client?: string, idle_for?: number|string }
---@return integer? count
---@return string? message
---@return string? code
---@return table? details
function Pool:kill(which)
  arguments.expect(which, "table", "what to kill")
  local known, message, code, details =
    arguments.known(which, { "holder", "id", "client", "idle_for" }, "kill")
  local idle_for
  if known and which.idle_for ~= nil then
    idle_for, message, code, details = core.duration("idle_for", which.idle_for)
  end
  local holder, id, client = which.holder, which.id, which.client
  if message then
    return nil, message, code, details
  elseif not next(which) then
    return fail("invalid", "kill needs an id, a client or idle_for, or a holder")
  elseif holder ~= nil and not (type(holder) == "string" and holder:find "^%x+$") then
    return fail(
      "invalid",
      "holder must be the holder of one of pool:connections(), not '%s'",
      tostring(holder)
    )
  elseif id ~= nil and not (type(id) == "number" and id >= 1 and id < 2 ^ 53 and id % 1 == 0) then
    return fail("invalid", "id must be the id of one of pool:connections(), not %s", tostring(id))
  elseif client ~= nil and (type(client) ~= "string" or client:find("\0", 1, true)) then
    return fail("invalid", "client must be a name, as a string with no zero byte")
  end
  return loops.leave(core.kill(self.handle, id, client, idle_for and math.max(idle_for, 1e-9), holder))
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
  arguments.expect(given, "table", "the override")
  local ok, message, code, details =
    arguments.known(given, { "min", "max", "duration", "reason" }, "override")
  if ok and (given.duration == nil or given.min == nil and given.max == nil) then
    return fail("invalid", "an override needs min or max, and a duration")
  end
  local seconds, sizes
  if ok then
    seconds, message, code, details = core.duration("duration", given.duration)
  end
  if seconds then
    sizes, message, code, details = read_options { min = given.min, max = given.max }
  end
  if not sizes then
    return nil, message, code, details
  end
  return loops.leave(core.override(self.handle, sizes, seconds, tostring(given.reason or "override")))
end

---The policy's recent decisions, with their reasons.
---@return table[]
function Pool:decisions()
  return policy.decisions(self.handle)
end

---The policy's calendar windows that are under way or to come.
---@return table[]
function Pool:windows()
  return policy.windows(self.handle)
end

---Starts the policy afresh from its file.
---@return true? ok
---@return string? message
---@return string? code
function Pool:reload_policy()
  return loops.leave(policy.reload(self.handle))
end

return Pool
