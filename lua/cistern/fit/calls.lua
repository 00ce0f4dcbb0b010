-- What the calls that ended in some seconds had in common, and how a call's hold went with its company: the calls of
-- its key, or else of its kind, that were out when it began. Slow work has company too, but only work that contends is
-- the slower for it.

local tables = require "cistern.base.tables"

local calls = { FEWEST = 8 }

local max = math.max

local PRECISION = 0.02 -- of a recorded time
local FEWEST_IN_A_SECOND, FEWEST_SECONDS = 5, 4
local STANDS_OUT = 4 -- standard errors. Holds have a long tail, and to cut it would make them look short
local SUMS = {
  "released",
  "hold_seconds",
  "hold_squares",
  "service_seconds",
  "company",
  "company_squares",
  "company_holds",
}

---@class cistern.fit.Calls
---@field count number
---@field met_rate number the other calls that ended in the same second as a mean call. Lulls do not lower it
---@field hold number the mean
---@field company number the mean
---@field least number the shortest hold
---@field quick number the lower quartile of each second's shortest
---@field usual_hold number the mean without the seconds that were far slower than the rest. What follows is so too
---@field usual_company number
---@field bunching number the variance of the company over its mean: 1 for calls that do not affect each other
---@field outside number the part of that hold in which no statement ran
---@field deviation number of the holds
---@field slope number the seconds that one more in company adds
---@field error number the slope's standard error; infinite if the company never varied

local function add_up(seconds)
  local sums = {}
  for _, name in ipairs(SUMS) do
    local sum = 0
    for _, second in ipairs(seconds) do
      sum = sum + second[name]
    end
    sums[name] = sum
  end
  return sums
end

local function mean_hold(second)
  return second.hold_seconds / second.released
end

local function variation(second)
  return max(second.hold_squares * second.released / second.hold_seconds ^ 2 - 1, 0) ^ 0.5
end

-- A cold start or a pause of the machine brings both company and long holds, and would pass for contention.
local function usual_seconds(seconds)
  local full, usual = {}, {}
  for _, second in ipairs(seconds) do
    full[#full + 1] = second.released >= FEWEST_IN_A_SECOND and second or nil
  end
  if #full < FEWEST_SECONDS then
    return seconds
  end
  local middle = tables.quantile(tables.map(full, mean_hold), 0.5)
  local spread = tables.quantile(tables.map(full, variation), 0.5)
  for _, second in ipairs(seconds) do
    local stands_out = mean_hold(second) > middle * (1.1 + STANDS_OUT * spread / second.released ^ 0.5)
    usual[#usual + 1] = not (stands_out and second.released >= FEWEST_IN_A_SECOND) and second or nil
  end
  return usual
end

local function add_trend(result, sums)
  local count = sums.released
  local hold, company = sums.hold_seconds / count, sums.company / count
  local hold_variance = max(sums.hold_squares / count - hold ^ 2, 0)
  local variance = sums.company_squares / count - company ^ 2
  result.usual_hold, result.usual_company, result.deviation = hold, company, hold_variance ^ 0.5
  result.bunching = max(variance / max(company, 1e-9), 1)
  result.outside, result.slope, result.error = hold - sums.service_seconds / count, 0, math.huge
  if count >= calls.FEWEST and variance * count >= 0.5 then
    result.slope = (sums.company_holds / count - hold * company) / variance
    local unexplained = max(hold_variance - result.slope ^ 2 * variance, (PRECISION * hold) ^ 2)
    result.error = (unexplained / variance / (count - 2)) ^ 0.5
  end
  return result
end

---@param seconds cistern.recording.Kind[] in each of which some call ended
---@param is_held_back boolean if so, slow seconds are nothing unusual
---@return cistern.fit.Calls
function calls.of(seconds, is_held_back)
  local sums = add_up(seconds)
  local leasts, pairs_met = {}, 0
  for i, second in ipairs(seconds) do
    leasts[i], pairs_met = second.least_hold, pairs_met + second.released * (second.released - 1)
  end
  return add_trend({
    count = sums.released,
    met_rate = pairs_met / sums.released,
    hold = sums.hold_seconds / sums.released,
    company = sums.company / sums.released,
    least = tables.quantile(leasts, 1e-9),
    quick = tables.quantile(leasts, 0.25),
  }, is_held_back and sums or add_up(usual_seconds(seconds)))
end

return calls
