-- The experiment behind policy.adaptive: finds the smallest size that gives the best throughput.
--
-- It alternates between the best size so far and the most hopeful other one, a slot at a time, and tells
-- curves.lua what each change did. It ends when no other size holds enough hope.
--
-- A process that shares a database can gain at the others' expense while the total falls. So what is judged
-- is the total: the busy connections of all processes, over the hold time, which they have in common. Every
-- process runs its larger size in the odd slots of the wall clock, so that they move together.
local host = require "cistern.policy.host"
local meter = require "cistern.policy.meter"
local clamp = require("cistern.policy.sizing").clamp

local abs, ceil, floor, log, max, min = math.abs, math.ceil, math.floor, math.log, math.max, math.min

-- A larger size must earn its connections: about 3.5% more throughput for each doubling. Beside other processes
-- it must earn 10%, since the evidence is poorer, and they all err together.
local TOLL, SHARED_TOLL = 0.05, 0.14

local WORTH_MOVING = 0.01 -- the least expected gain for which the best size changes
local WORTH_TRYING = 0.012 -- and the least hope for which another is tried, at first
local THRIFT = 2 -- hope in a smaller size counts this much more, or a plateau would keep any size on it
local TIRING = 6 -- slots, after which it takes twice that hope
local LONGEST_STRIDE = 4
local MOST_SLOTS = 32

---@class cistern.Search
---@field size integer the best so far
---@field reason string
---@field done boolean
---@field capped boolean whether the callers could fill a larger size
---@field last cistern.Meter the latest slot
---@field running integer the size in this slot
---@field private curves cistern.Curves
---@field private baseline cistern.Baseline
---@field private scale number all processes' busy connections, for each of this one's
---@field private counted boolean whether the others have been counted
---@field private stride number the largest factor from `size` to another that is tried
---@field private routine? 1|-1
---@field private captive? boolean
---@field private filled number the most connections that the callers can use, if that has been seen
---@field private slots integer since the work last changed
---@field private rests integer slots in a row with nothing to try
---@field private length number of a slot, in seconds
---@field private least_length number
---@field private hold number
---@field private ends number when this slot does
---@field private steady? cistern.Meter its samples in which no connection was opening
---@field private latest? cistern.Meter its latest sample
local Search = {}
Search.__index = Search

-- The sizes within a stride of the best, about a fifth apart, and what is expected of each.
function Search:candidates(lowest, highest)
  local list, from, previous = {}, log(self.size * self.scale), nil
  local toll = self.scale > 1.5 and SHARED_TOLL or TOLL
  for step = -8, 8 do
    local size = floor(self.size * min(max(2 ^ (step / 4), 1 / self.stride), self.stride) + 0.5)
    if size == self.size and step ~= 0 then
      size = size + (step > 0 and 1 or -1)
    end
    size = max(min(size, highest, self.filled), lowest)
    if size ~= previous and size ~= self.size then
      local gain, worth, hope = self.curves:expect(from, log(size * self.scale), toll)
      hope = size < self.size and hope * THRIFT or hope
      list[#list + 1] = { size = size, gain = gain, worth = worth, hope = hope }
    end
    previous = size
  end
  return list
end

local function highest_in(candidates, key, least)
  local found
  for _, candidate in ipairs(candidates) do
    found = candidate[key] > (found and found[key] or least) and candidate or found
  end
  return found
end

function Search:move_to_best(lowest, highest)
  local least = self.routine == 1 and 2 * WORTH_MOVING or WORTH_MOVING
  local best = highest_in(self:candidates(lowest, highest), "worth", least)
  if best then
    self.reason = ("%d connections give about %+.0f%% throughput against %d"):format(
      best.size,
      (math.exp(best.gain) - 1) * 100,
      self.size
    )
    if abs(log(best.size / self.size)) > log(self.stride) * 0.7 then
      self.stride, self.routine = min(self.stride * 2, LONGEST_STRIDE), nil
    end
    self.size = best.size
  end
end

-- The size to compare with the best, if any is worth it.
function Search:challenger(lowest, highest)
  if self.routine then
    local size = self.routine > 0 and ceil(self.size * self.stride) or floor(self.size / self.stride)
    size = max(min(size, highest, self.filled), lowest)
    return self.slots < 2 and size ~= self.size and size or nil
  end
  local least = WORTH_TRYING * (1 + (self.slots / TIRING) ^ 2)
  local hopeful = highest_in(self:candidates(lowest, highest), "hope", least)
  return hopeful and hopeful.size
end

function Search:record(s)
  local this = meter():add(s)
  if self.length > 1 and this.done >= 20 and this:hold() * 3 * LONGEST_STRIDE < self.hold then
    -- Slow work has long slots, which are not worth finishing once the work has become quick.
    self.steady, self.least_length, self.ends = nil, 1, -math.huge
  end
  if not this.opening then
    if self.steady then
      self.baseline:note_jitter(self.latest, this)
    end
    self.steady = (self.steady or meter()):add(s)
  end
  self.latest = this
end

function Search:finish_slot(measured, lowest, highest)
  local before, busy = self.last, measured:concurrency()
  self.last, self.hold, self.slots = measured, measured:hold(), self.slots + 1
  if not self.counted and measured:fleet_concurrency() then
    self.scale, self.counted = measured:fleet_concurrency() / busy, true
  end
  if not measured:pressed() then
    self.filled = max(ceil(busy), lowest)
    self.size = min(self.size, self.filled)
  elseif self.running >= self.filled then
    self.filled = busy > self.filled * 1.1 and math.huge or self.filled
  end
  if measured.opening and measured:pressed() and busy < self.running * 0.6 and self.length < 8 then
    self.least_length = self.length * 2 -- connects are too slow for the larger size to have been tried
  end
  local from, to, gain = measured:since(before)
  if from then
    local noise = self.baseline:noise(measured) * ((measured.opening or before.opening) and 1.5 or 1)
    if self.curves:learn(from, to, gain, noise) > 0.5 then
      self.slots, self.routine, self.stride = 0, nil, LONGEST_STRIDE -- the work has changed
    end
  end
  if self.rests > 0 and measured:fleet_concurrency() then
    -- The others may not have followed.
    self.scale = math.sqrt(self.scale * measured:fleet_concurrency() / busy)
  end
  if from and self.slots > 0 then
    local size = self.size
    self:move_to_best(lowest, highest)
    self.rests = size == self.size and self.rests or 0
  end
  self.capped = self.size < min(highest, self.filled)
  if not (measured:pressed() or self.captive) and self.size >= self.filled * 0.8 then
    self.size, self.reason, self.done, self.capped = self.running, "nobody is waiting", true, false
  end
end

-- A slot is a power of two seconds, so that processes whose figures differ a little still agree on it.
function Search:start_slot(s, lowest, highest)
  self.length = 1
  while self.length < max(s.interval * 0.9, self.hold, self.least_length) and self.length < 64 do
    self.length = self.length * 2
  end
  local now = s.time + s.interval / 2
  local slot = floor(now / self.length)
  self.ends, self.steady, self.latest = (slot + 1) * self.length, nil, nil
  local other = self:challenger(lowest, highest)
  local at_best = self.running == self.size and self.slots > 0
  self.done = not other and at_best and self.rests >= (self.scale > 1 and 2 or 0) or self.slots >= MOST_SLOTS
  self.rests = other and 0 or self.rests + 1
  local low, high = min(self.size, other or self.size), max(self.size, other or self.size)
  local goes_up = slot % 2 == 1
  if self.length > 1 and abs(log(self.size / self.running)) > log(1.9) then
    low, high = self.size, self.size -- long slots are better spent on making a large move at once
  end
  self.running = goes_up and high or low
end

---Brings its sizes into a range, which an operator can change at any time.
---@param lowest integer
---@param highest integer
function Search:confine(lowest, highest)
  self.size, self.running = clamp(self.size, lowest, highest), clamp(self.running, lowest, highest)
  self.filled = max(self.filled, lowest)
end

---Takes in a sample, and returns the size to run at until the next.
---@param s cistern.Sample
---@param lowest integer
---@param highest integer
---@return integer
function Search:step(s, lowest, highest)
  self:record(s)
  local now = s.time + s.interval / 2
  if now >= self.ends or now < self.ends - 2 * self.length then
    local measured = assert(self.steady or self.latest)
    if measured.done > 0 then
      self:finish_slot(measured, lowest, highest)
    else
      self.least_length = self.length * 2
    end
    if not self.done then
      self:start_slot(s, lowest, highest)
    end
  end
  if self.done then
    return self.size
  end
  host.count_peers()
  return self.running
end

---@class cistern.SearchStart
---@field size integer
---@field reason string
---@field curves cistern.Curves
---@field baseline cistern.Baseline
---@field measured cistern.Meter what the pool has just done
---@field stride number how far to try at first, as a factor
---@field captive? boolean the callers have no queue only because they are all inside the database
---@field first? integer a size to drop to at once, when work is too slow to wait for a comparison
---@field routine? 1|-1 only check one step up, or down

---@param start cistern.SearchStart
---@param s cistern.Sample the sample at which it starts
---@return cistern.Search
return function(start, s)
  local measured = start.measured
  local busy, fleet = measured:concurrency(), measured:fleet_concurrency()
  local filled = start.captive and ceil(busy) or math.huge
  return setmetatable({
    size = start.first or min(start.size, filled),
    running = start.first or start.size,
    reason = start.reason,
    curves = start.curves,
    baseline = start.baseline,
    stride = start.stride,
    captive = start.captive,
    routine = start.routine,
    last = measured,
    hold = measured:hold(),
    scale = fleet and fleet / busy or 1,
    counted = fleet ~= nil,
    filled = filled,
    slots = start.first and 0 or -1,
    rests = 0,
    length = 1,
    least_length = 1,
    ends = floor(s.time + s.interval / 2 + (start.first and measured:hold() + 0.5 or 0)) + 1,
    done = false,
    capped = false,
  }, Search)
end
