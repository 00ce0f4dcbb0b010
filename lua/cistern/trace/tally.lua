-- Counts requests by their time, in any order and in bounded memory: with too many seconds, it counts coarser.
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local spans = require "cistern.trace.spans"

local floor, throw = math.floor, exceptions.throw

local MAX_BUCKETS = 100000 -- a day fits by the second
local FACTORS = { 10, 6, 10, 6 } -- from a second to an hour
local STEADY = 100 -- requests in a bucket, whose chance variation is then a tenth

---@class cistern.trace.Tally
---@field private counts table<integer, integer> by time over step
---@field private buckets integer
---@field private step integer
---@field private level integer how often it was made coarser
---@field private chosen boolean whether the user gave the step
---@field private first number
---@field private last number
local Tally = {}
Tally.__index = Tally

function Tally:coarsen()
  local factor = not self.chosen and FACTORS[self.level + 1]
  if not factor then
    local message =
      "the log runs from %s to %s, which is more than %d steps of %d s; cut it, or pass a longer --step"
    throw(message, dates.iso(self.first), dates.iso(self.last), MAX_BUCKETS, self.step)
  end
  local counts, buckets = {}, 0
  for bucket, count in pairs(self.counts) do
    bucket = floor(bucket / factor)
    buckets, counts[bucket] = buckets + (counts[bucket] and 0 or 1), (counts[bucket] or 0) + count
  end
  self.counts, self.buckets, self.step, self.level = counts, buckets, self.step * factor, self.level + 1
end

---@param time number whole seconds
---@param count integer
function Tally:add(time, count)
  local bucket = floor(time / self.step)
  local before = self.counts[bucket]
  self.counts[bucket] = (before or 0) + count
  self.first, self.last = time < self.first and time or self.first, time > self.last and time or self.last
  self.buckets = self.buckets + (before and 0 or 1)
  if self.buckets > MAX_BUCKETS then
    self:coarsen()
  end
end

function Tally:is_thin()
  for _, count in pairs(self.counts) do
    if count >= STEADY then
      return false
    end
  end
  return not self.chosen
    and self.step < 60
    and self.last - self.first >= 3 * self.step * FACTORS[self.level + 1]
end

---Thin traffic gets a longer step, or scaling it would turn its chance variation into rushes.
---@param note cistern.trace.Note
---@return cistern.Trace trace from the first request's second to the last one's
function Tally:trace(note)
  while (self.last - self.first) / self.step > MAX_BUCKETS or self:is_thin() do
    self:coarsen()
  end
  local step, from, finish = self.step, self.first, self.last + 1
  local trace, count, busy_until = spans.new(from, step, true), 0, from
  for bucket = floor(from / step), floor(self.last / step) do
    local to, own = math.min((bucket + 1) * step, finish), self.counts[bucket]
    if own and bucket * step - busy_until > math.max((finish - self.first) / 2, 3600) then
      note("the log has no request from %s to %s", dates.iso(busy_until), dates.iso(bucket * step))
    end
    count, busy_until = count + (own or 0), own and to or busy_until
    -- A sliver at either end joins its neighbour.
    if to == finish or to - from >= step / 2 and finish - to >= step / 2 then
      spans.add(trace, to - from, count / (to - from))
      from, count = to, 0
    end
  end
  return trace
end

local tally = {}

---@param step? integer seconds
---@return cistern.trace.Tally
function tally.new(step)
  local self = { counts = {}, buckets = 0, step = step or 1, level = 0, chosen = step ~= nil }
  self.first, self.last = math.huge, -math.huge
  return setmetatable(self, Tally)
end

return tally
