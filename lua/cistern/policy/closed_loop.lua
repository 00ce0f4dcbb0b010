-- Tells a closed loop from a kind's latest samples: a fixed number of callers, who each wait for their last answer.
-- However badly their work contends, no queue grows and nobody is refused.
local log, max, min, sqrt = math.log, math.max, math.min, math.sqrt

local SAMPLES = 10
local FEW = 4 -- callers

---@class cistern.ClosedLoop
---@field callers integer
---@field is_fixed boolean their number stays put. Calls that came regardless would move it by the root of theirs
---@field is_queued boolean some always wait, and their number moves little. In a process that is short of CPU it is
---not fixed, as some are on their way to the pool. But calls that come regardless, at just its capacity, look the same
---@field gives_way boolean calls come less often whenever they take longer, so something is saturated

local closed_loop = {}

---Adds a sample to the latest.
---@param samples cistern.KindSample[]
---@param kind cistern.KindSample
function closed_loop.note(samples, kind)
  table.insert(samples, 1, kind)
  samples[SAMPLES + 1] = nil
end

-- The logarithms of a field, less their mean, and their standard deviation.
local function deviations(samples, field)
  local values, mean, variance = {}, 0, 0
  for i, kind in ipairs(samples) do
    values[i] = log(max(kind[field], 1e-9))
    mean = mean + values[i] / SAMPLES
  end
  for i, value in ipairs(values) do
    values[i], variance = value - mean, variance + (value - mean) ^ 2 / SAMPLES
  end
  return values, sqrt(variance)
end

-- A single stall would look the same in any load, so the sample that says most is left out.
local function gives_way(samples, calls)
  local holds, hold_spread = deviations(samples, "hold_mean")
  local rates, rate_spread = deviations(samples, "arrival_rate")
  local sum, lowest = 0, 0
  for i = 1, SAMPLES do
    sum, lowest = sum + holds[i] * rates[i], min(lowest, holds[i] * rates[i])
  end
  local by_chance = sqrt(SAMPLES / calls)
  return min(hold_spread, rate_spread) > 1.5 * by_chance
    and (sum - lowest) / SAMPLES < -0.35 * hold_spread * rate_spread
end

---@param samples cistern.KindSample[]
---@param interval number of each
---@return cistern.ClosedLoop? found nothing if the samples are too few, or cannot be of one
function closed_loop.describe(samples, interval)
  local fewest, most, queue, calls = math.huge, 0, math.huge, 0
  for _, kind in ipairs(samples) do
    if kind.timeouts + kind.rejected > 0 or kind.throughput == 0 then
      return nil
    end
    fewest, most = min(fewest, kind.busy + kind.waiting), max(most, kind.busy + kind.waiting)
    queue, calls = min(queue, kind.waiting), calls + kind.throughput * interval
  end
  if #samples < SAMPLES or most < FEW then
    return nil
  end
  local range, has_turned_over = most - fewest, calls >= most * 2
  local is_queued = range <= sqrt(calls) * 1.25 and queue >= max(range, FEW) and calls >= 200
  return {
    callers = most,
    is_fixed = has_turned_over and range <= sqrt(calls) / 3 and (is_queued or range <= most / 10),
    is_queued = is_queued,
    gives_way = has_turned_over and gives_way(samples, calls),
  }
end

return closed_loop
