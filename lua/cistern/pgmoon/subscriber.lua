-- An object's LISTENs, which a listener of its own carries, so that they outlast any lease.
--
-- pgmoon gives a notification to whichever of `query` and `wait_for_notification` reads it, so a program that only
-- waits loses some. Here a program that waits gets every one from its waits, and `query` shows them until it does.
local core = require "cistern.core"
local fail = require "cistern.base.fail"

local ngx = rawget(_G, "ngx")

-- What `query` has shown is kept for a first wait, up to the size of a listener's own queue.
local MOST_KEPT, OVERHEAD = 16 * 1024 * 1024, 256
local EXIT_INTERVAL = require("cistern.pool.listener").EXIT_INTERVAL
local DROPPED = { gap = true, reason = "too many came before the first wait_for_notification" }

---@class cistern.pgmoon.Notification
---@field operation "notification"
---@field channel string
---@field payload string
---@field pid integer

---@class cistern.pgmoon.Subscriber
---@field private listener cistern.Listener
---@field private kept cistern.Notification[]
---@field private size integer of those
---@field private given integer how many of them a wait has had
---@field private waits? boolean
---@field private gap? cistern.Notification that nobody has been told of
---@field private turn integer
local Subscriber = {}
Subscriber.__index = Subscriber

local function as_pgmoons(found)
  return { operation = "notification", channel = found.channel, payload = found.payload, pid = found.pid }
end

local function missed(gap)
  return fail("connection_lost", "notifications may have been missed: %s", gap.reason)
end

---@param change { verb: "listen"|"unlisten", channel?: string }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Subscriber:change(change)
  if change.verb == "listen" then
    return self.listener:listen(change.channel)
  elseif change.channel then
    return self.listener:unlisten(change.channel)
  end
  return self.listener:unlisten()
end

-- The server sends a session its notifications before it answers, so a round trip fetches all that are due.
function Subscriber:catch_up()
  self.turn = self.turn + 1
  local channel = "cistern catches up " .. self.turn
  if select(3, self.listener:listen(channel)) == nil then
    self.listener:unlisten(channel)
  end
end

---What `query` returns as its notifications.
---@return cistern.pgmoon.Notification[]?
function Subscriber:poll()
  if self.waits then
    return nil
  end
  self:catch_up()
  local shown
  -- Another coroutine may have begun to wait meanwhile.
  local found = not self.waits and self.listener:wait(0)
  while found do
    self.size = self.size + OVERHEAD + #(found.payload or "")
    if self.size > MOST_KEPT then
      self.kept, self.size = { DROPPED }, 0
    end
    if found.gap then
      self.gap = found
    else
      shown = shown or {}
      shown[#shown + 1], self.kept[#self.kept + 1] = as_pgmoons(found), found
    end
    found = self.listener:wait(0)
  end
  return shown
end

---Fails once for a gap that `poll` has met.
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Subscriber:check()
  local gap = self.gap
  if not gap then
    return true
  end
  self.gap = nil
  return missed(gap)
end

---@param timeout? number seconds
---@return cistern.pgmoon.Notification? notification
---@return string? message
---@return string? code
---@return table? details
function Subscriber:wait(timeout)
  self.waits = true
  ---@type cistern.Notification?, string?, string?, table?
  local found, message, code, details = self.kept[self.given + 1], nil, nil, nil
  if found then
    self.given = self.given + 1
  elseif self.gap then
    found, self.gap = self.gap, nil
  else
    self.kept, self.given = {}, 0
    found, message, code, details = self.listener:wait(timeout)
  end
  if not found then
    return nil, message, code, details
  elseif found.gap then
    return missed(found)
  end
  return as_pgmoons(found)
end

---In nginx, a wait whose length the program did not choose. It holds up no reload. Unlike a listener's endless wait,
---it waits a little even in a worker that is exiting, so a loop that ignores the error does not spin.
---@param timeout number seconds
---@return cistern.pgmoon.Notification? notification
---@return string? message
---@return string? code
---@return table? details
function Subscriber:wait_unless_exiting(timeout)
  local deadline = core.now() + timeout
  repeat
    local found, message, code, details =
      self:wait(math.max(math.min(deadline - core.now(), EXIT_INTERVAL), 0))
    if code ~= "pending" or core.now() >= deadline then
      return found, message, code, details
    end
  until ngx.worker.exiting()
  return self:wait()
end

---It never waits.
function Subscriber:close()
  self.listener:close()
end

---@param source cistern.Pool
---@param channel string
---@return cistern.pgmoon.Subscriber? subscriber
---@return string? message
---@return string? code
---@return table? details
return function(source, channel)
  local listener, message, code, details = source:listen(channel)
  if not listener then
    return nil, message, code, details
  end
  return (setmetatable({ listener = listener, kept = {}, size = 0, given = 0, turn = 0 }, Subscriber))
end
