-- Adds up one kind's samples into a measurement: how many connections it held, and for how long each time.

---@class cistern.Meter
---@field seconds number
---@field calls number that ended
---@field refused number
---@field queued boolean whether callers were waiting at every sample
---@field others_queued boolean the same, of other kinds' callers
---@field others_busy number the most connections that other kinds held in any sample
---@field peers? number the connections that other processes had busy with this kind, at the last count
---@field private arrivals number
---@field private busy_seconds number
---@field private hold_seconds number
local Meter = {}
Meter.__index = Meter

---@param kind cistern.KindSample
---@param s cistern.Sample
function Meter:add(kind, s)
  local calls = kind.throughput * s.interval
  self.seconds, self.calls = self.seconds + s.interval, self.calls + calls
  self.arrivals = self.arrivals + kind.arrival_rate * s.interval
  self.busy_seconds = self.busy_seconds + kind.concurrency * s.interval
  self.hold_seconds = self.hold_seconds + kind.hold_mean * calls
  self.refused = self.refused + kind.timeouts + kind.rejected
  self.queued = self.queued and kind.waiting > 0
  self.others_queued = self.others_queued and s.waiting > kind.waiting
  self.others_busy = math.max(self.others_busy, s.concurrency - kind.concurrency, s.busy - kind.busy)
  if s.peers and s.concurrency > 0 then
    self.peers = s.peers * kind.concurrency / s.concurrency -- taking their mix to be like this one's
  end
end

---@return number
function Meter:arrival_rate()
  return self.arrivals / self.seconds
end

---@return number
function Meter:concurrency()
  return self.busy_seconds / self.seconds
end

---@return number
function Meter:hold()
  return self.hold_seconds / self.calls
end

---By Little's law. A count of calls would lag a change of concurrency by a hold time, and flatter every cut.
---@return number
function Meter:throughput()
  return self:concurrency() / self:hold()
end

---The usual error in the logarithm of its hold time, or in how that differs from another's.
---@param other? cistern.Meter
---@return number
function Meter:noise(other)
  return math.sqrt(1 / self.calls + (other and 1 / other.calls or 0))
end

---Whether it has this many calls, and a time for them. A lease that ends just as a sample is taken can leave its
---time in that one and its count in the next.
---@param calls number
---@return boolean
function Meter:has(calls)
  return self.calls >= calls and self.hold_seconds > 0 and self.busy_seconds > 0
end

---Whether its calls took much longer than its connections were busy, so that some began well before it.
---@return boolean
function Meter:has_older_calls()
  return self.hold_seconds > self.busy_seconds * 1.25
end

---How this differs from a measurement with more connections, in logarithms: 0.1 is about 10%. Other processes
---count if they were counted both times, since one process can gain at their expense while the total falls.
---@param larger cistern.Meter
---@return number cut in busy connections
---@return number gain in throughput
function Meter:against(larger)
  local counted = self.peers and larger.peers
  local before = larger:concurrency() + (counted and larger.peers or 0)
  local cut = math.log(before / (self:concurrency() + (counted and self.peers or 0)))
  return cut, math.log(larger:hold() / self:hold()) - cut
end

---@return cistern.Meter
return function()
  return setmetatable({
    seconds = 0,
    calls = 0,
    arrivals = 0,
    refused = 0,
    busy_seconds = 0,
    hold_seconds = 0,
    queued = true,
    others_queued = true,
    others_busy = 0,
  }, Meter)
end
