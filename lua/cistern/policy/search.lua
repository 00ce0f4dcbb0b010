-- Finds the cap at which one kind of work gets most done, by trying caps in turn against the best so far.
--
-- It goes on in one direction while that wins. Otherwise it turns, and then shortens its stride.
local ceil, floor, max, min = math.ceil, math.floor, math.max, math.min

local LONGEST_STRIDE, SHORTEST_STRIDE = 4, 1.3
local LEAST_GAIN = 0.03
local LEAST_CUT = 0.15 -- in the connections of all processes, for a trial to show anything
local CLEAR = 0.1
local HEADROOM = 1.3

---@class cistern.SearchStart
---@field size integer the connections that the kind has
---@field measured cistern.Meter what it does with them
---@field most integer the size that is as good as no cap
---@field stride number the factor to the first trial: below 1 for a cut
---@field least_hold? number its hold time without contention, if that is known
---@field thrifty? boolean of two sizes that do as well, take the smaller

---@class cistern.Search: cistern.SearchStart
---@field trial? integer the size to try; none once it has ended
---@field package has_won? boolean until a trial has, it ends at the first that loses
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
  local size = max(floor(self.size * self.stride + 0.25), floor(needed * HEADROOM + 0.5), 1)
  return size * 1.2 <= self.size and size or nil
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
  self.trial = nil
  while not self.trial and (max(self.stride, 1 / self.stride) >= SHORTEST_STRIDE or not self.has_won) do
    self.trial = self:neighbor()
    if not self.trial and not self.has_won then
      return
    elseif not self.trial then
      self:turn()
    end
  end
end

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
  local _, gain, noise = self:compare(measured)
  return gain < -(2 * noise + CLEAR) or self.trial > self.size and gain > 2 * noise + CLEAR
end

function Search:wins(measured)
  local is_cut = self.trial < self.size
  local cut, gain, noise = self:compare(measured)
  local needed = self.thrifty and -LEAST_GAIN or is_cut and LEAST_GAIN + noise / 2 or 0
  local smaller_wins = cut >= LEAST_CUT and gain > needed
  return smaller_wins == is_cut
end

---Takes in the trial's measurement, and chooses the next.
---@param measured cistern.Meter
function Search:judge(measured)
  local wins = self:wins(measured)
  if self.trial < self.size then
    self.least_hold = wins and self.least_hold or min(measured:hold(), self.least_hold or math.huge)
  end
  if wins then
    if not self.has_won then
      self.stride = self.stride > 1 and LONGEST_STRIDE or 1 / LONGEST_STRIDE
    end
    self.size, self.measured, self.has_won, self.turned = self.trial, measured, true, true
  elseif not self.has_won then
    self.trial = nil
    return
  else
    self:turn()
  end
  if self.size < self.most and (measured.queued or not wins) then
    return self:plan()
  end
  self.trial = nil
end

---@param start cistern.SearchStart
---@return cistern.Search
return function(start)
  local self = setmetatable(start, Search) --[[@as cistern.Search]]
  self:plan()
  return self
end
