-- Finds the cap at which one kind of work gets most done, by trying caps in turn against the best so far.
--
-- It goes on in one direction, in longer strides, while that wins. Otherwise it turns, and then shortens its stride.
local clamp = require("cistern.policy.sizing").clamp
local tables = require "cistern.base.tables"

local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min

local LONGEST_STRIDE, SHORTEST_STRIDE = 4, 1.3
local HEADROOM = 1.3 -- over the fewest connections that could do the work

-- These are logarithms: 0.1 is about 10%.
local LEAST_GAIN, CLEAR_GAIN = 0.03, 0.1 -- in throughput
local OVERSHOT = 0.4 -- in hold time: a cut that lost though this fell so far only went too deep
local LEAST_CUT, AMPLE_CUT = 0.15, 0.5 -- in the connections of all processes, for a trial to show anything

---@class cistern.SearchStart
---@field measured cistern.Meter what the kind does at its present size
---@field stride number the factor to the first trial: below 1 for a cut
---@field least_hold? number its hold time without contention, if that is known
---@field is_strong? boolean its throughput has been seen to fall as it took more connections
---@field is_check? boolean of a cap that was found earlier, so a narrow win is no reason to go on
---@field is_new_work? boolean so if a larger cap loses, a smaller one is worth a trial
---@field callers? number the most that there can be, if they are taken for a closed loop
---@field uncapped_peers? number what the other processes held before they were capped

---@class cistern.Search: cistern.SearchStart
---@field size integer the best so far
---@field most integer the size that is as good as no cap
---@field trial? integer the size to try; none once it has ended
---@field was_alone? boolean too few other processes joined its last trial for that to show anything
---@field has_won? boolean until a trial has, it ends at the first that loses
---@field package has_lost? boolean
---@field package turned? boolean whether the other direction has lost at this stride
local Search = {}
Search.__index = Search

-- Fewer connections than throughput × the hold time without contention cannot keep that throughput up.
function Search:neighbor()
  if self.stride > 1 then
    local size = ceil(self.size * self.stride - 0.25)
    return size * 1.2 > self.most and self.most or size
  end
  local needed = self.measured:throughput() * (self.least_hold or 0)
  local size = max(floor(self.size * self.stride + 0.5), floor(needed * HEADROOM + 0.5), 1)
  return size * 1.2 <= self.size and size or nil
end

---Processes that cut by themselves would only mislead each other, so they take one step at a time, together.
---@return boolean
function Search:is_shared()
  return (self.measured.peers or 0) > 0
end

function Search:turn()
  local stride = max(self.stride, 1 / self.stride)
  if self.turned then
    self.stride, self.turned = 1 / math.sqrt(stride), false
  else
    self.stride, self.turned = 1 / self.stride, true
  end
end

function Search:plan()
  while max(self.stride, 1 / self.stride) >= SHORTEST_STRIDE do
    self.trial = self:neighbor()
    if self.trial then
      return
    end
    self:turn()
  end
end

-- The smaller size against the larger.
function Search:compare(measured)
  if self.trial < self.size then
    return measured:against(self.measured)
  end
  return self.measured:against(measured)
end

---Whether the trial need not be finished: the smaller size is clearly worse, or was the better one by far.
---@param measured cistern.Meter
---@return boolean
function Search:is_clear(measured)
  local _, gain = self:compare(measured)
  local margin = CLEAR_GAIN + 2 * measured:noise(self.measured)
  return gain < -margin or self.trial > self.size and gain > margin
end

function Search:move_to(size, measured, is_narrow)
  if not (self.has_lost or self:is_shared()) then
    self.stride = clamp(self.stride ^ 2, 1 / LONGEST_STRIDE, LONGEST_STRIDE)
  end
  self.size, self.measured, self.has_won, self.turned = size, measured, true, true
  local is_enough = is_narrow and self.is_check or self.stride < 1 and self:is_shared()
  if size < self.most and measured.queued and not is_enough then
    self:plan()
  end
end

function Search:smaller_wins(measured, is_cut, gain)
  if self.was_alone then
    -- The trial has shown nothing, so the larger size has it, unless that would only take from peers who are capped.
    return not is_cut and (measured.peers or math.huge) < max(self.uncapped_peers or 0, self.most) / 2
  elseif self.callers then
    -- Where throughput is level, noise would end a descent before the deeper cuts that show more.
    local is_descending = is_cut and not (self.has_lost or self.is_check)
    return gain > -(is_descending and CLEAR_GAIN or LEAST_GAIN)
  end
  -- A cap moves callers from the database to a queue that may refuse them, so it has to gain.
  local doubt = not is_cut and 0 or self.is_strong and 1 / 3 or 1
  return gain > LEAST_GAIN + doubt * measured:noise(self.measured)
end

---Takes in the trial's measurement, and chooses the next.
---@param measured cistern.Meter
function Search:judge(measured)
  local size, is_cut = self.trial, self.trial < self.size
  local cut, gain = self:compare(measured)
  self.trial, self.was_alone =
    nil, cut < clamp(math.abs(math.log(size / self.size)) / 3, LEAST_CUT, AMPLE_CUT)
  if self:smaller_wins(measured, is_cut, gain) == is_cut then
    return self:move_to(size, measured, math.abs(gain) < cut / 2)
  end
  self.has_lost = true
  self.least_hold = is_cut and min(measured:hold(), self.least_hold or math.huge) or self.least_hold
  if self.has_won and not self:is_shared() then
    self:turn()
    self:plan()
  elseif self.is_new_work and not is_cut then
    self.stride, self.has_lost = 1 / self.stride, false
    self.trial = self:neighbor()
  elseif self.callers and is_cut and not self.was_alone and cut + gain > OVERSHOT then
    local next_size = self:neighbor()
    self.trial = next_size and next_size > size and next_size or nil
  end
end

---@param start cistern.SearchStart|cistern.Suspicion
---@param size integer the connections that the kind has
---@param most integer
---@return cistern.Search
return function(start, size, most)
  local self = setmetatable(tables.merge(start, { size = size, most = most }), Search)
  self.trial = self:neighbor()
  return self
end
