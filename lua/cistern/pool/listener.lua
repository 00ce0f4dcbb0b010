-- LISTEN, on a session of its own that a background thread keeps subscribed.
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local loops = require "cistern.loops"

-- A long wait is cut into pieces, so that an nginx worker can leave.
local EXIT_INTERVAL = 0.5

local ngx = rawget(_G, "ngx")

---A notification, or with `gap` the news that some may have been missed.
---@class cistern.Notification
---@field channel? string
---@field payload? string
---@field pid? integer of the backend that sent it
---@field gap? true
---@field reason? string of a gap

---@class cistern.Listener
---@field private handle cistern.core.Listener
---@field private timeout number for subscribing; 0 is the pool's acquire_timeout
local Listener = {}
Listener.__index = Listener

local listener = { EXIT_INTERVAL = EXIT_INTERVAL }

---Subscribes to all of the channels or none, and returns once the server has them.
---@param ... string
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Listener:listen(...)
  for i = 1, select("#", ...) do
    expect((select(i, ...)), "string", "a channel")
  end
  return loops.run(nil, self.handle.call_listen, self.handle, self.timeout, ...)
end

---Leaves the channels, or with none given all of them, and drops what they have queued. It never waits.
---@param ... string
---@return true
function Listener:unlisten(...)
  if select("#", ...) == 0 then
    self.handle:unlisten()
  end
  for i = 1, select("#", ...) do
    local channel = select(i, ...)
    expect(channel, "string", "a channel")
    self.handle:unlisten(channel)
  end
  return true
end

---The next notification or gap. With a timeout of 0 it never waits, so it works in any phase.
---@param timeout? number|string none means for ever
---@return cistern.Notification? notification
---@return string? message
---@return string? code "pending" at the timeout
---@return table? details
function Listener:wait(timeout)
  local left, message, code, details = core.duration("timeout", timeout or 0)
  if not left then
    return nil, message, code, details
  end
  local handle, deadline = self.handle, timeout and core.now() + left or math.huge
  while true do
    local found
    found, message, code, details = handle:take()
    left = deadline - core.now()
    if code ~= "pending" or left <= 0 then
      return loops.leave(found, message, code, details)
    elseif not loops.in_nginx then
      left = hooks.longest_wait(left)
    elseif left == math.huge then
      if ngx.worker.exiting() then
        return fail("closed", "stopped waiting for a notification, because the nginx worker is exiting")
      end
      left = EXIT_INTERVAL
    end
    found, message, code, details = loops.run(nil, handle.call_wait, handle, left)
    if not found and code ~= "pending" then
      return nil, message, code, details
    end
  end
end

---Ends the session, and any wait. It never waits, and a second call does nothing.
---@return true
function Listener:close()
  self.handle:close()
  return true
end

Listener.__close = Listener.close

---@param pool cistern.Pool
---@param ... string channels
---@return cistern.Listener? listener
---@return string? message
---@return string? code
---@return table? details
function listener.open(pool, ...)
  for i = 1, select("#", ...) do
    expect((select(i, ...)), "string", "a channel")
  end
  local loop, message, code, details = loops.check(pool)
  local handle, ok
  if loop then
    handle, message, code, details = core.listener(pool.handle)
  end
  if not handle then
    return nil, message, code, details
  end
  local timeout = pool.view and pool.view.acquire_timeout or 0.0
  if pool.deadline then
    timeout = math.min(timeout > 0 and timeout or math.huge, pool.deadline)
  end
  local self = setmetatable({ handle = handle, timeout = timeout }, Listener)
  ok, message, code, details = self:listen(...)
  if not ok then
    self:close()
    return nil, message, code, details
  end
  return self
end

return listener
