-- Chooses which pool sizes to measure, and what to recommend from them. It does no I/O.

local search = {}

---@class cistern.tune.Point
---@field connections integer
---@field throughput number requests a second

local RISE = 1.05 -- a doubling that gains less has not helped
local ENOUGH = 0.95 -- of the best throughput
local NARROWINGS = 4

local function best_of(curve)
  local best = curve[1]
  for _, point in ipairs(curve) do
    best = point.throughput > best.throughput and point or best
  end
  return best
end

local function first_reaching(curve, share)
  local goal = best_of(curve).throughput * share
  for i, point in ipairs(curve) do
    if point.throughput >= goal then
      return point, i
    end
  end
end

-- The middle of the gap below the first size that is enough or, once that is narrow, of the gap above
-- the best size: a sharp peak can hide between two doublings.
local function next_narrowing(curve)
  local _, enough = first_reaching(curve, ENOUGH)
  local _, best = first_reaching(curve, 1)
  local chosen, widest = nil, 1.13
  for _, i in ipairs { enough, best + 1 } do
    local low, high = curve[i - 1], curve[i]
    if low and high and high.connections - low.connections > 1 then
      local falls = i == enough or high.throughput < low.throughput * ENOUGH
      local width = high.connections / low.connections
      if falls and width > widest then
        chosen, widest = math.floor((low.connections + high.connections) / 2), width
      end
    end
  end
  return chosen
end

---The most sizes that a search up to `limit` can measure.
---@param limit integer
---@return integer
function search.steps(limit)
  return math.ceil(math.log(limit, 2)) + 1 + NARROWINGS
end

---Doubles the size until throughput has twice failed to rise, since once may be noise, then narrows down.
---@param measure fun(size: integer): cistern.tune.Point
---@param limit integer
---@return cistern.tune.Point[] curve in order of size
function search.run(measure, limit)
  local curve, flat, narrowed = {}, 0, 0
  local size = 1 ---@type integer?
  while size do
    local point = measure(size)
    local rose = #curve == 0 or point.throughput > best_of(curve).throughput * RISE
    flat = rose and 0 or flat + 1
    curve[#curve + 1] = point
    table.sort(curve, function(a, b)
      return a.connections < b.connections
    end)
    if narrowed == 0 and flat < 2 and size < limit then
      size = math.min(size * 2, limit)
    else
      narrowed = narrowed + 1
      size = narrowed <= NARROWINGS and next_narrowing(curve) or nil
    end
  end
  return curve
end

---@class cistern.tune.Advice
---@field min integer for each process: together they reach half of the best throughput
---@field max integer for each process: together they come within 5% of it
---@field total integer the smallest measured size that comes within 5%
---@field best cistern.tune.Point
---@field still_rising boolean only the largest size that was measured is that good

---@param curve cistern.tune.Point[]
---@param processes integer
---@return cistern.tune.Advice
function search.advise(curve, processes)
  local enough, index = first_reaching(curve, ENOUGH)
  return {
    min = math.max(math.floor(first_reaching(curve, 0.5).connections / processes), 1),
    max = math.ceil(enough.connections / processes),
    total = enough.connections,
    best = best_of(curve),
    still_rising = index == #curve,
  }
end

return search
