-- Splits a kind's holds into its own work and its waits for its own other calls, as for a row's lock.

local FEWEST_CALLS = require("cistern.fit.calls").FEWEST

local contention = {}

local max, min = math.max, math.min

local SURE = 3 -- standard errors
local SLOWED = 1.25
local HOT = 0.05 -- of the arrivals, for keys to matter
local LEAST_HOT = 0.5 -- of the arrivals, where no keys tell
local ROWS = { 1, 2, 3, 4, 5, 6, 8, 11, 16, 23, 32, 45, 64 } -- each takes a part in the simulator

---How a stretch is replayed.
---@class cistern.fit.Replay
---@field factor number on the kind's hold
---@field rows? integer that the hot calls are for
---@field hot number their share
---@field by_key? boolean the rows are its hot keys, and not a guess

---A kind's calls when nothing hinders them.
---@class cistern.fit.Ease
---@field hold number the mean
---@field error number its standard error
---@field variation number
---@field outside number the share of `hold` in which no statement runs
---@field was_calm boolean false if `hold` may have waits in it
---@field calm_rate number the calls a second that were seen not to wait for each other

local function has_trend(calls)
  return calls.slope >= SURE * calls.error
end

-- The other processes have company of their own. The more it bunches, the more it rises and falls with this one's, and
-- is then in the slope already. A pool that holds callers back hides the bunching.
local function others_factor(stretch, processes)
  local bunching = stretch.calls.bunching
  return stretch.is_held_back and processes ^ 0.5 or processes * bunching / (1 + processes * (bunching - 1))
end

-- A jam keeps the company nearly constant, and so hides its trend. Its quickest calls can stand for the work alone, if
-- they are slow enough to keep a row busy and the trend leans that way.
local function looks_jammed(stretch, processes)
  local calls = stretch.calls
  local expected = (calls.hold - calls.quick) / max(calls.company * processes, 1e-9)
  return stretch.is_held_back
    and calls.hold > 2.5 * calls.quick
    and calls.count / stretch.measured * calls.quick >= 0.4
    and calls.slope + calls.error / 2 > expected / 2
end

-- The hold of a call with no company, and its standard error.
local function hold_alone(stretch, processes)
  local calls, is_jammed = stretch.calls, looks_jammed(stretch, processes)
  if not has_trend(calls) and not is_jammed then
    return calls.usual_hold, calls.deviation / calls.count ^ 0.5
  end
  local hold = calls.usual_hold - calls.slope * others_factor(stretch, processes) * calls.usual_company
  local error = calls.error * calls.usual_company * others_factor(stretch, processes)
  if is_jammed then
    local doubt = 1.3 * calls.quick - calls.least
    local weight = 1 / (1 + (error / doubt) ^ 2)
    hold, error = weight * hold + (1 - weight) * calls.quick, doubt * (1 - weight) ^ 0.5
  end
  hold = min(max(hold, calls.least, 1e-6), calls.usual_hold)
  -- What is inferred gives way to what was seen at a calmer time.
  return hold, error + 0.25 * (calls.usual_hold - hold)
end

-- The quickest of many stretches owes some of that to chance, so those that it cannot be told from count with it.
-- One with more company may hide waits.
local function alike(quickest, measures)
  local found = {}
  for _, measure in ipairs(measures) do
    local own, other = quickest.stretch.calls, measure.stretch.calls
    local by_chance = SURE * max(own.deviation, other.deviation) * (1 / own.count + 1 / other.count) ^ 0.5
    local is_alike = quickest.is_seen
      and measure.is_seen
      and other.company <= SLOWED * own.company
      and math.abs(measure.hold - quickest.hold) <= by_chance
    found[#found + 1] = (is_alike or measure == quickest) and measure or nil
  end
  return found
end

local function ease_of(measures)
  local count, hold, squared_error, variation, outside = 0, 0, 0, 0, 0
  local was_calm, calm_calls, calm_seconds = false, 0, 0
  for _, measure in ipairs(measures) do
    local stretch, calls = measure.stretch, measure.stretch.calls
    -- Waits widen the holds, and say nothing of the work.
    local most = measure.is_seen and 10 or min(measure.hold / max(calls.least, 1e-6) - 1, 10)
    count, hold = count + calls.count, hold + calls.count * measure.hold
    squared_error = squared_error + (calls.count * measure.error) ^ 2
    variation = variation + calls.count * max(min(calls.deviation / calls.usual_hold, most), 0)
    outside = outside + calls.count * calls.outside
    was_calm = was_calm or not stretch.is_held_back or has_trend(calls) or calls.company < 1
    if measure.is_seen and not stretch.is_held_back then
      calm_calls, calm_seconds = calm_calls + calls.count, calm_seconds + stretch.measured
    end
  end
  return {
    hold = hold / count,
    error = squared_error ^ 0.5 / count,
    variation = variation / count,
    outside = max(min(outside / hold, 0.95), 0),
    was_calm = was_calm,
    calm_rate = calm_calls / max(calm_seconds, 1),
  }
end

---What a call of the kind takes when nothing hinders it: as in the stretch that most surely was its quickest.
---@param stretches cistern.fit.Stretch[]
---@param processes integer
---@return cistern.fit.Ease? nil if no call ever ended
function contention.at_ease(stretches, processes)
  local measures, quickest, bound = {}, nil, math.huge
  for _, stretch in ipairs(stretches) do
    local calls = stretch.calls
    if calls then
      local hold, error = hold_alone(stretch, processes)
      local at_most = (hold + SURE * error) * (calls.count < FEWEST_CALLS and 1e6 / calls.count or 1)
      measures[#measures + 1] =
        { stretch = stretch, hold = hold, error = error, is_seen = hold >= calls.usual_hold }
      if at_most < bound then
        quickest, bound = measures[#measures], at_most
      end
    end
  end
  return quickest and ease_of(alike(quickest, measures))
end

-- How many equal rows keep `running` calls at work and `waiting` behind them, by the Pollaczek-Khinchine formula.
-- A pool that holds callers back keeps `fed` of the rows busy whatever chance does.
local function rows_for(running, waiting, variation, fed)
  return running * (1 + (1 + variation ^ 2) / 2 * max(running - fed, 0) / waiting)
end

-- The same formula the other way: the share of the running calls that so many rows must have, to keep as many waiting.
local function share_for(rows, running, waiting, variation)
  local queue = waiting / rows / ((1 + variation ^ 2) / 2)
  return ((queue ^ 2 + 4 * queue) ^ 0.5 - queue) / 2 * rows / running
end

local function whole_rows(rows)
  local chosen = 1
  for _, candidate in ipairs(ROWS) do
    chosen = candidate <= rows * 1.06 and candidate or chosen
  end
  return chosen
end

-- The mean wait for the kind's own calls. Where callers are held back, work that has slowed is taken to contend unless
-- the trend rules that out. Elsewhere the trend must show it.
local function mean_wait(kind, stretch, usual, processes)
  local calls = stretch.calls
  local excess = max(calls.hold - usual, 0)
  local by_chance = SURE * usual * ((kind.error / kind.hold) ^ 2 + kind.variation ^ 2 / calls.count) ^ 0.5
  if stretch.is_held_back and calls.hold > SLOWED * usual and (excess > by_chance or not kind.was_calm) then
    local expected = excess / max(calls.company * processes, 1e-9)
    if calls.slope + SURE * calls.error > expected / 2 then
      return excess
    end
  end
  local shown = has_trend(calls) and calls.slope * others_factor(stretch, processes) * calls.company or 0
  return shown > excess / 2 and excess or shown
end

-- A few rows with some of the calls cause the same waits as more rows with all of them, but jam sooner. The traffic of
-- calm times is taken to go on beside a sale, and the hot calls to be those that came on top.
local function likeliest_rows(kind, stretch, work, wait)
  local rate = max(stretch.calls.count / stretch.measured, stretch.calls.met_rate)
  local expected = max(1 - kind.calm_rate * stretch.seconds / stretch.arrivals, LEAST_HOT)
  local best, best_share = 1, share_for(1, rate * work, rate * wait, kind.variation)
  for _, rows in ipairs(ROWS) do
    local share = share_for(rows, rate * work, rate * wait, kind.variation)
    if share <= 1.06 and math.abs(share - expected) < math.abs(best_share - expected) then
      best, best_share = rows, share
    end
  end
  return best, best_share
end

local function replay_unkeyed(kind, stretch, usual, processes)
  local hold, rate = stretch.calls.hold, stretch.calls.count / stretch.measured
  local wait = mean_wait(kind, stretch, usual, processes)
  local rows = wait > 0
    and rows_for(rate * (hold - wait), rate * wait, kind.variation, stretch.is_held_back and 1 or 0)
  if not rows or rows > 2 * ROWS[#ROWS] or (rows < 1 and rate * hold < 1) then
    return { factor = hold / usual, hot = 0 }
  end
  local whole = whole_rows(rows)
  if not stretch.is_held_back and rows >= 1 then
    local count, share = likeliest_rows(kind, stretch, hold - wait, wait)
    return { factor = (hold - wait) / usual * max(share, 1), rows = count, hot = min(share, 1) }
  end
  return { factor = (hold - wait) / usual * max(whole / rows, 1), rows = whole, hot = min(whole / rows, 1) }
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
    local calls = stretch.calls
    if calls and has_hot_keys(stretch) then
      local slow, rows, share = slowness(stretch), hot_keys_of(stretch)
      slopes, precision = slopes + calls.slope / slow / calls.error ^ 2, precision + 1 / calls.error ^ 2
      local others = min(stretch.arrivals * (1 - share) * stretch.measured / stretch.seconds, calls.count / 2)
      local hot_seconds = calls.count * calls.hold - others * kind.hold * slow
      if stretch.is_held_back and hot_seconds >= 1.7 * rows * stretch.measured then
        turns, turn_seconds = turns + calls.count - others, turn_seconds + rows * stretch.measured / slow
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
  return min((2 * max(slope + error, 0) / kind.hold / (1 + kind.variation ^ 2)) ^ 0.5, 1) * kind.hold
end

---@param kind cistern.fit.Kind
---@param stretch cistern.fit.Stretch
---@param slowness number the server's
---@param processes integer
---@return cistern.fit.Replay? replay nil if no call ended in the stretch
function contention.replay(kind, stretch, slowness, processes)
  local usual = kind.hold * slowness
  if has_hot_keys(stretch) then
    local rows, share = hot_keys_of(stretch)
    local factor = not kind.lock_time and stretch.calls and stretch.calls.hold / usual or 1
    return { factor = factor, rows = rows, hot = share, by_key = true }
  end
  return stretch.calls and replay_unkeyed(kind, stretch, usual, processes)
end

return contention
