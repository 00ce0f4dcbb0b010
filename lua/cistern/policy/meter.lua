-- Adds up samples into a measurement: how many connections were busy, and how much work they finished.
local Meter = {}
Meter.__index = Meter

---@class cistern.Meter
---@field seconds number
---@field busy_seconds number
---@field pressed_seconds number how long callers had to queue
---@field done number leases that ended without an error
---@field add fun(self: cistern.Meter, s: cistern.Sample): cistern.Meter
---@field throughput fun(self: cistern.Meter): number
---@field concurrency fun(self: cistern.Meter): number
---@field hold fun(self: cistern.Meter): number
---@field pressed fun(self: cistern.Meter): boolean

function Meter:add(s)
  local queued = s.waiting > 0 and s.wait_p50 >= s.hold_mean * 0.02 or s.wait_p50 > s.hold_mean * 0.25
  self.seconds = self.seconds + s.interval
  self.busy_seconds = self.busy_seconds + s.concurrency * s.interval
  self.done = self.done + math.max(0, s.throughput * s.interval - s.errors)
  if queued or s.timeouts + s.rejected > 0 then
    self.pressed_seconds = self.pressed_seconds + s.interval
  end
  return self
end

function Meter:throughput()
  return self.done / self.seconds
end

function Meter:concurrency()
  return self.busy_seconds / self.seconds
end

-- By Little's law. Unlike `hold_mean`, it rises as soon as leases stop ending.
function Meter:hold()
  return self.busy_seconds / math.max(self.done, 0.5)
end

function Meter:pressed()
  return self.pressed_seconds > self.seconds * 0.6
end

---@return cistern.Meter
return function()
  return setmetatable({ seconds = 0, busy_seconds = 0, pressed_seconds = 0, done = 0 }, Meter)
end
