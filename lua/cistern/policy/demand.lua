-- Policies that follow demand. They suit a database with capacity to spare: neither asks whether growth helps.
local options = require "cistern.policy.options"
local sizing = require "cistern.policy.sizing"

local ceil, clamp = math.ceil, sizing.clamp

local demand = {}

local UTILIZATION = {
  min = options.count,
  max = options.size,
  high = options.fraction,
  low = options.fraction,
  factor = options.factor,
  grow_after = options.duration,
  shrink_after = options.duration,
}

local SHRINK_TO = 0.8

-- A pool can be full with idle connections, which a reserve or fair sharing keeps from those who wait.
local function is_full(s)
  return (s.waiting or 0) > 0 and (s.total or 0) >= s.max
end

---Grows by `factor` each time that use has stayed above `high` for `grow_after`, and shrinks by a fifth each
---time that it has stayed below `low` for `shrink_after`. A full pool with a queue counts as wholly in use.
---@param given? table
---@return cistern.Policy
function demand.utilization(given)
  local o = options.check("policy.utilization", given or {}, UTILIZATION, {
    high = 0.8,
    factor = 1.5,
    grow_after = 0.5,
    shrink_after = 10,
  })
  o.low = o.low or o.high / 2
  if o.low >= o.high then
    options.refuse("policy.utilization", "low (%g) must be below high (%g)", o.low, o.high)
  end
  local above, below, reason = 0, 0, "starting size"

  local function policy(s)
    local min, floor, ceiling = sizing.range(o, s)
    local size, interval = s.max, s.interval or 1
    local use = is_full(s) and 1 or s.utilization
    above = use > o.high and above + interval or 0
    below = use < o.low and below + interval or 0
    -- Intervals come out a little short as often as long.
    if above > 0 and above >= o.grow_after * 0.9 then
      size, above = math.max(ceil(size * o.factor), size + 1), 0
    elseif below > 0 and below >= o.shrink_after * 0.9 then
      -- Never so far that the same load would make it grow again.
      size, below = math.max(math.floor(size * SHRINK_TO), ceil(size * s.utilization / o.high)), 0
    end
    size = clamp(size, floor, ceiling)
    if s.max ~= clamp(s.max, floor, ceiling) and size == clamp(s.max, floor, ceiling) then
      reason = sizing.by_bounds(min, ceiling)
    elseif size ~= s.max then
      local queue = use > o.high and s.utilization <= o.high and ", but callers wait" or ""
      reason = ("utilization %.0f%%%s"):format(s.utilization * 100, queue)
    end
    return { min = min, max = size, reason = reason }
  end
  sizing.bounds[policy] = o
  return policy
end

-- Returns a function that is given each size that is wanted, and answers with the largest of about the last `span`
-- seconds.
local function recent_peak(span)
  local earlier, current, age = 0, 0, 0
  return function(wanted, interval)
    current, age = math.max(current, wanted), age + interval
    if age >= span / 2 then
      local peak = math.max(earlier, current)
      earlier, current, age = current, 0, 0
      return span > 0 and peak or wanted
    end
    return math.max(earlier, current)
  end
end

local LITTLES_LAW =
  { min = options.count, max = options.size, headroom = options.factor, shrink_after = options.duration }

-- The mean hold time is taken over about this many leases, or this many seconds if that is more.
local HOLD_COUNT, HOLD_SECONDS = 50, 2
local RATE_SECONDS = 1

---Sizes the pool at arrival rate × mean hold time × `headroom`, plus what it takes to clear the queue, plus
---the idle connections that the queue may not have.
---@param given? table
---@return cistern.Policy
function demand.littles_law(given)
  local o =
    options.check("policy.littles_law", given or {}, LITTLES_LAW, { headroom = 1.5, shrink_after = 10 })
  local peak, withheld = recent_peak(o.shrink_after), 0
  local rate, hold, size, reason

  local function policy(s)
    local min, floor, ceiling = sizing.range(o, s)
    local interval = s.interval or 1
    local served = (s.throughput or s.arrival_rate) * interval
    rate = rate and rate + (s.arrival_rate - rate) * math.min(1, interval / RATE_SECONDS) or s.arrival_rate
    if served > 0 then
      local weight = math.min(1, served / HOLD_COUNT, interval / HOLD_SECONDS)
      hold = hold and hold + (s.hold_mean - hold) * weight or s.hold_mean
    end

    -- Until a lease has ended, there is no telling what a queue needs.
    local waiting = s.waiting or 0
    withheld = math.min(s.idle or 0, is_full(s) and math.huge or withheld)
    local wanted = hold and (rate * o.headroom + waiting / math.max(1, hold)) * hold + withheld
      or waiting > 0 and s.max
      or 0
    local needed = ceil(peak(wanted, interval) - 1e-9)
    local target = clamp(needed, floor, ceiling)
    if not size or target > size or target <= size * 0.9 or target == floor then
      local load = ("%.0f a second, held %.3g ms each"):format(rate, (hold or 0) * 1000)
      size = target
      reason = needed > ceil(wanted) and ("at most %.0f were needed lately"):format(needed)
        or waiting > 0 and ("%s, and %.0f waiting"):format(load, waiting)
        or load
    end
    if s.max > ceiling and size >= ceiling then
      reason = sizing.by_bounds(min, ceiling)
    end
    return { min = min, max = clamp(size, floor, ceiling), reason = reason }
  end
  sizing.bounds[policy] = o
  return policy
end

return demand
