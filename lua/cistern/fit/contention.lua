-- Splits a kind's holds into its own work and its waits for its own other calls, as for a row's lock.

local stretches = require "cistern.fit.stretches"

local contention = {}

local max, min = math.max, math.min

local SURE = 3 -- standard errors
local FEWEST_CALLS = 8
local SLOWED = 1.25
local HOT = 0.05 -- of the arrivals, for keys to matter
local ROWS = { 1, 2, 3, 4, 5, 6, 8, 11, 16, 23, 32, 45, 64 } -- each takes a part in the simulator

---How a stretch is replayed.
---@class cistern.fit.Replay
---@field factor number on the kind's hold
---@field rows? integer that the hot calls are for
---@field hot number their share
---@field by_key? boolean the rows are its hot keys, and not a guess

local function is_held_back(stretch)
  return stretch.held_back > stretch.measured / 2
end

-- The hold of a call with no company, in any process. An unsure slope errs toward the shortest that was seen.
local function hold_alone(stretch, trend, processes)
  if trend.slope < SURE * trend.error then
    return trend.hold
  end
  local slope = trend.slope + (is_held_back(stretch) and 2 * trend.error or 0)
  return min(max(trend.hold - slope * trend.company * processes, stretch.least_hold), trend.hold)
end

---What a call of the kind takes when nothing hinders it: as in the stretch that most surely was its quickest.
---@param list cistern.fit.Stretch[]
---@param processes integer
---@return {hold: number, variation: number, outside: number, was_calm: boolean}? nil if no call ever ended
function contention.at_ease(list, processes)
  local best, bound = nil, math.huge
  for _, stretch in ipairs(list) do
    if stretch.hold_seconds > 0 then
      local trend = stretches.trend(stretch)
      local hold = hold_alone(stretch, trend, processes)
      local doubt = stretch.released < FEWEST_CALLS and 1e6 * FEWEST_CALLS / stretch.released or 1
      local at_most = hold * (1 + 2 * trend.deviation / trend.hold / stretch.released ^ 0.5) * doubt
      if at_most < bound then
        local spread = stretch.released < FEWEST_CALLS and math.huge
          or hold / max(stretch.least_hold, 1e-6) - 1
        bound, best =
          at_most, {
            hold = hold,
            variation = min(trend.deviation / hold, max(spread, 0), 10),
            outside = min((stretch.hold_seconds - stretch.service_seconds) / stretch.released / hold, 0.95),
            was_calm = not is_held_back(stretch) or trend.slope >= SURE * trend.error or trend.company < 1,
          }
      end
    end
  end
  return best
end

-- How many equal rows keep `running` calls at work and `waiting` behind them, by the Pollaczek-Khinchine formula.
-- A pool that holds callers back keeps `fed` of the rows busy whatever chance does.
local function rows_for(running, waiting, variation, fed)
  return running * (1 + (1 + variation ^ 2) / 2 * max(running - fed, 0) / waiting)
end

local function whole_rows(rows)
  local chosen = 1
  for _, candidate in ipairs(ROWS) do
    chosen = candidate <= rows * 1.06 and candidate or chosen
  end
  return chosen
end

-- Without keys, the rows show only in the holds. A pool that is full keeps the company nearly constant, and so
-- hides the trend: there, work that has slowed is taken to contend unless the trend rules that out.
local function replay_unkeyed(kind, stretch, usual, processes)
  local trend = stretches.trend(stretch)
  local own = max(hold_alone(stretch, trend, processes), min(usual, trend.hold))
  if is_held_back(stretch) and trend.hold > SLOWED * usual then
    local expected = (trend.hold - usual) / max(trend.company * processes, 1e-9)
    own = trend.slope + SURE * trend.error > expected / 2 and usual or own
  end
  local rate = stretch.released / stretch.measured
  local waiting = rate * (trend.hold - own)
  local rows = waiting > 0 and rows_for(rate * own, waiting, kind.variation, is_held_back(stretch) and 1 or 0)
  if not rows or rows > 2 * ROWS[#ROWS] or (rows < 1 and rate * trend.hold < 1) then
    return { factor = trend.hold / usual, hot = 0 }
  end
  local whole = whole_rows(rows)
  return { factor = own / usual * max(whole / rows, 1), rows = whole, hot = min(whole / rows, 1) }
end

local function has_hot_keys(stretch)
  return stretch.hot > HOT * stretch.arrivals and stretch.hot_keys >= 0.5
end

-- Fewer whole keys get a smaller share, so that two calls stay as likely to have the same.
local function hot_keys_of(stretch)
  local rows = whole_rows(stretch.hot_keys * 1.08)
  return rows, min(stretch.hot / stretch.arrivals * (rows / stretch.hot_keys) ^ 0.5, 1)
end

---How long a call for a hot key keeps the key's other calls waiting, or nil if it does not. A key names what the work
---contends for, so that is its whole hold until the recording shows otherwise.
---@param kind cistern.fit.Kind
---@param slowness fun(stretch: cistern.fit.Stretch): number the server's
---@return number? seconds
function contention.lock_time(kind, slowness)
  local slopes, precision, turns, turn_seconds = 0, 0, 0, 0
  for _, stretch in ipairs(kind.stretches) do
    if stretch.hold_seconds > 0 and has_hot_keys(stretch) then
      local trend, slow = stretches.trend(stretch), slowness(stretch)
      slopes, precision = slopes + trend.slope / slow / trend.error ^ 2, precision + 1 / trend.error ^ 2
      local rows, share = hot_keys_of(stretch)
      local others =
        min(stretch.arrivals * (1 - share) * stretch.measured / stretch.seconds, stretch.released / 2)
      local hot_seconds = stretch.hold_seconds - others * kind.hold * slow
      if is_held_back(stretch) and hot_seconds >= 1.7 * rows * stretch.measured then
        turns, turn_seconds = turns + stretch.released - others, turn_seconds + rows * stretch.measured / slow
      end
    end
  end
  local slope, error = slopes / max(precision, 1e-18), precision ^ -0.5
  if slope + SURE * error < 0.1 * kind.hold then
    return nil
  elseif turns > 0 then
    return turn_seconds / turns
  end
  -- A call that finds another waits, on average, for half of the locked part, if it comes within that part.
  return min((2 * (slope + error) / kind.hold / (1 + kind.variation ^ 2)) ^ 0.5, 1) * kind.hold
end

---@param kind cistern.fit.Kind
---@param stretch cistern.fit.Stretch
---@param slowness number the server's
---@param processes integer
---@return cistern.fit.Replay? replay nil if the stretch has too few calls to tell
function contention.replay(kind, stretch, slowness, processes)
  local usual = kind.hold * slowness
  if has_hot_keys(stretch) then
    local rows, share = hot_keys_of(stretch)
    local factor = not kind.lock_time
      and stretch.released >= FEWEST_CALLS
      and stretches.trend(stretch).hold / usual
    return { factor = factor or 1, rows = rows, hot = share, by_key = true }
  end
  return stretch.hold_seconds > 0 and replay_unkeyed(kind, stretch, usual, processes) or nil
end

return contention
