-- Whether the database as a whole slowed under its load, and how many calls it then ran at full speed.

local tables = require "cistern.base.tables"

local server = {}

local max, min, quantile = math.max, math.min, tables.quantile

local SLOWED = 1.3 -- times the usual hold, for every kind
local FEWEST_SECONDS, FEWEST_CALLS = 3, 20

---Work is in seconds a second, of calls at their usual speed.
---@class cistern.fit.Server
---@field capacity? number nil if the load never slowed it
---@field most_work number that it was seen to do
---@field slowness table<integer, number> for each second in which its load slowed it

-- For calls that come at random, by Sakasegawa's formula for a queue with several servers.
local function slowness_at(work, capacity)
  local load = work / capacity
  return load >= 1 and math.huge or 1 + load ^ ((2 * capacity + 2) ^ 0.5 - 1) / (capacity * (1 - load))
end

local function capacity_for(work, slowness)
  local low, high = work, 4 * work + 4
  for _ = 1, 20 do
    local middle = (low + high) / 2
    if slowness_at(work, middle) > slowness then
      low = middle
    else
      high = middle
    end
  end
  return high
end

local function each_second(kinds)
  local work, slowness, witnesses, queued = {}, {}, {}, {}
  for _, kind in ipairs(kinds) do
    for _, stretch in ipairs(kind.stretches) do
      local calls, service = stretch.calls, kind.hold * (1 - kind.outside)
      for at = stretch.from, calls and stretch.from + stretch.seconds - 1 or -1 do
        work[at] = (work[at] or 0) + calls.count / stretch.measured * service
        queued[at] = queued[at] or stretch.is_held_back
        if calls.count >= FEWEST_CALLS then
          witnesses[at] = (witnesses[at] or 0) + 1
          slowness[at] = min(slowness[at] or math.huge, (calls.usual_hold - calls.outside) / service)
        end
      end
    end
  end
  return work, slowness, witnesses, queued
end

---One kind that is slow says nothing of the server, so it takes two or more, all slowed.
---@param kinds cistern.fit.Kind[]
---@return cistern.fit.Server
function server.of(kinds)
  local work, slowness, witnesses, queued = each_second(kinds)
  local fitted, capacities, estimates, easy = { most_work = 0, slowness = {} }, {}, {}, {}
  for at, done in pairs(work) do
    fitted.most_work = max(fitted.most_work, done)
    if witnesses[at] and slowness[at] < SLOWED then
      easy[#easy + 1] = done
    elseif (witnesses[at] or 0) > 1 then
      capacities[at] = queued[at] and done or capacity_for(done, slowness[at])
      estimates[#estimates + 1] = capacities[at]
    end
  end
  local capacity = #estimates >= FEWEST_SECONDS and quantile(estimates, 0.5)
  -- If it did as much with ease at other times, something other than this load slowed it.
  if not capacity or (easy[1] and slowness_at(quantile(easy, 0.9), capacity) > 1.25 * SLOWED) then
    return fitted
  end
  fitted.capacity = max(capacity, 1)
  for at, seen in pairs(slowness) do
    local is_by_load = (capacities[at] or capacity) >= 0.7 * capacity
    fitted.slowness[at] = is_by_load
        and max(capacities[at] and seen or min(seen, slowness_at(work[at], capacity)), 1)
      or nil
  end
  return fitted
end

---@param fitted cistern.fit.Server
---@param stretch cistern.fit.Stretch
---@return number slowness the mean over the stretch
function server.slowness(fitted, stretch)
  local sum = 0
  for at = stretch.from, stretch.from + stretch.seconds - 1 do
    sum = sum + (fitted.slowness[at] or 1)
  end
  return sum / stretch.seconds
end

return server
