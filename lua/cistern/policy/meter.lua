-- Adds up samples into a measurement: how many connections were busy, and how much work they finished.

---@class cistern.Meter
---@field seconds number
---@field busy_seconds number
---@field pressed_seconds number how long callers had to queue
---@field done number leases that ended without an error
---@field peers number the sum of the counts
---@field opening boolean whether connections were opening, which disturbs the figures
---@field private skew_seconds number
---@field private peer_counts integer
local Meter = {}
Meter.__index = Meter

-- A lease that ends as a sample is taken can leave all its time in that one and its count in the next. A
-- measurement with work and no busy time would have no logarithm.
local SHORTEST_HOLD = 1e-8

---@param s cistern.Sample
function Meter:add(s)
  local queued = s.waiting > 0 and s.wait_p50 >= s.hold_mean * 0.02 or s.wait_p50 > s.hold_mean * 0.25
  self.seconds = self.seconds + s.interval
  self.busy_seconds = self.busy_seconds + math.max(s.concurrency, s.throughput * SHORTEST_HOLD) * s.interval
  self.done = self.done + math.max(0, s.throughput * s.interval - s.errors)
  self.opening = self.opening or s.connecting > 0 or s.opened > 0
  if s.hold_p50 > 0 and s.hold_mean > 0 then
    self.skew_seconds = self.skew_seconds + math.log(s.hold_mean / s.hold_p50) * s.interval
  end
  if s.peers then
    self.peers, self.peer_counts = self.peers + s.peers, self.peer_counts + 1
  end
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

-- With the busy connections of the other processes, if those were counted.
function Meter:fleet_concurrency()
  return self.peer_counts > 0 and self:concurrency() + self.peers / self.peer_counts or nil
end

-- By Little's law. Unlike `hold_mean`, it rises as soon as leases stop ending.
function Meter:hold()
  return self.busy_seconds / math.max(self.done, 0.5)
end

-- Work that waits for locks has a long tail, which tells it from other work with the same mean hold time.
function Meter:skew()
  return self.skew_seconds / self.seconds
end

-- The busy connections of all processes in an earlier measurement and in this one, and the gain in their
-- throughput, as logarithms. Nothing, if the other processes were counted in only one of the two.
function Meter:since(earlier)
  local from, to = earlier:fleet_concurrency(), self:fleet_concurrency()
  if not (from and to) then
    if earlier.peers + self.peers > 0 then
      return
    end
    from, to = earlier:concurrency(), self:concurrency()
  end
  return math.log(from), math.log(to), math.log(to / self:hold() / (from / earlier:hold()))
end

function Meter:pressed()
  return self.pressed_seconds > self.seconds * 0.6
end

---@return cistern.Meter
return function()
  return setmetatable({
    seconds = 0,
    busy_seconds = 0,
    pressed_seconds = 0,
    skew_seconds = 0,
    done = 0,
    peers = 0,
    peer_counts = 0,
    opening = false,
  }, Meter)
end
