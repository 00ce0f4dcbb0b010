-- Figures over time, in a bounded number of steps. A step keeps its worst second, so a short incident stays visible.

local timeline = {}

local FIELDS = { "calls", "refused", "failed", "wait", "busy", "open", "max" }

---@class cistern.review.Point
---@field time integer
---@field calls number
---@field refused number
---@field failed number
---@field wait number the longest
---@field busy number
---@field open number
---@field max number

---@class cistern.review.Timeline
---@field first? integer
---@field last? integer
---@field step integer seconds
---@field private most integer
---@field private steps table<integer, cistern.review.Point> from 0; those with no second are missing
local Timeline = {}
Timeline.__index = Timeline

---@param most integer steps
---@return cistern.review.Timeline
function timeline.new(most)
  return setmetatable({ most = most, step = 1, steps = {} }, Timeline)
end

---@param second cistern.recording.Second
---@return cistern.review.Point
function timeline.point(second)
  local calls, refused, failed, wait, busy = 0, 0, 0, 0, 0
  for _, kind in pairs(second.kinds) do
    calls, refused, failed =
      calls + kind.arrivals, refused + kind.timeouts + kind.rejected, failed + kind.errors
    wait, busy = math.max(wait, kind.longest_wait), busy + kind.busy_seconds
  end
  -- stylua: ignore
  return {
    time = second.time, calls = calls, refused = refused, failed = failed, wait = wait, busy = busy,
    open = second.open, max = second.max,
  }
end

local function merge(steps, index, point)
  local into = steps[index] or {}
  for _, field in ipairs(FIELDS) do
    into[field] = math.max(into[field] or 0, point[field])
  end
  steps[index] = into
end

---@param point cistern.review.Point no earlier than the last
function Timeline:add(point)
  self.first, self.last = self.first or point.time, point.time
  while point.time - self.first >= self.most * self.step do
    local wider = {}
    for index, step in pairs(self.steps) do
      merge(wider, math.floor(index / 2), step)
    end
    self.steps, self.step = wider, self.step * 2
  end
  merge(self.steps, math.floor((point.time - self.first) / self.step), point)
end

---@return number seconds
function Timeline:duration()
  return self.last + 1 - self.first
end

---@param field string
---@return number[][] points for a plot, with a break where nothing was recorded
function Timeline:points(field)
  local points, steps, width = {}, self.steps, self.step / self:duration()
  for index = 0, self.most - 1 do
    local value = steps[index] and steps[index][field]
    local is_first, is_last = not steps[index - 1], not steps[index + 1]
    if value and is_first then
      points[#points + 1] = { index * width, value, after_gap = true }
    end
    if value and is_last then
      points[#points + 1] = { math.min((index + 1) * width, 1), value }
    elseif
      value
      and not is_first
      and (value ~= steps[index - 1][field] or value ~= steps[index + 1][field])
    then
      points[#points + 1] = { (index + 0.5) * width, value }
    end
  end
  return points
end

return timeline
