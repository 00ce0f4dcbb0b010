-- Cuts a kind's seconds into stretches in which it behaved alike, so that each has enough calls to be measured.

local stretches = {}

local log, max, min = math.log, math.max, math.min

local EVIDENCE = 12 -- the chi-squared of a difference that is worth a cut
local RATE_NOISE, HOLD_NOISE, HOT_NOISE = 0.2, 0.5, 0.15 -- a second's, beyond what chance gives
local EVEN = 1.5 -- arrivals whose variance is below this many times their mean are taken as steady
local MEASURES =
  { "hold_seconds", "hold_squares", "service_seconds", "company", "company_squares", "company_holds" }

---One second of one kind. It is `stalled` if its holds say nothing of the kind.
---@class cistern.fit.Second: cistern.recording.Kind
---@field stalled? boolean

---The sums are as in cistern.recording.Kind, over the seconds that were not stalled.
---@class cistern.fit.Stretch
---@field from integer seconds into the recording
---@field seconds integer
---@field measured integer those that were not stalled
---@field held_back integer those of them in which callers were kept waiting or refused
---@field arrivals number
---@field rates? number[] each second's arrivals, if they were less even than chance
---@field keyed number
---@field hot number
---@field hot_keys number
---@field released number
---@field least_hold number
---@field hold_seconds number
---@field hold_squares number
---@field service_seconds number
---@field company number
---@field company_squares number
---@field company_holds number

local function running_sums(seconds, count)
  local arrivals, hot, logs, weights = { [0] = 0 }, { [0] = 0 }, { [0] = 0 }, { [0] = 0 }
  for i = 1, count do
    local second, weight, level = seconds[i], 0, 0
    if second and not second.stalled and second.hold_seconds > 0 then
      weight, level = 1 / (HOLD_NOISE ^ 2 + 1 / second.released), log(second.hold_seconds / second.released)
    end
    arrivals[i] = arrivals[i - 1] + (second and second.arrivals or 0)
    hot[i] = hot[i - 1] + (second and second.hot or 0)
    logs[i], weights[i] = logs[i - 1] + weight * level, weights[i - 1] + weight
  end
  return { arrivals = arrivals, hot = hot, logs = logs, weights = weights }
end

-- How surely the seconds in (from, cut] differ from those in (cut, to].
local function difference(sums, from, cut, to)
  local before, after = cut - from, to - cut
  local first, second = sums.arrivals[cut] - sums.arrivals[from], sums.arrivals[to] - sums.arrivals[cut]
  local rate, lengths = (first + second) / (to - from), 1 / before + 1 / after
  local evidence = (first / before - second / after) ^ 2 / ((rate + (RATE_NOISE * rate) ^ 2 + 1e-9) * lengths)
  if first > 0 and second > 0 then
    local change = (sums.hot[cut] - sums.hot[from]) / first - (sums.hot[to] - sums.hot[cut]) / second
    evidence = evidence + change ^ 2 / (HOT_NOISE ^ 2 * lengths + 0.25 / first + 0.25 / second)
  end
  local early, late = sums.weights[cut] - sums.weights[from], sums.weights[to] - sums.weights[cut]
  if early > 1e-6 and late > 1e-6 then
    local change = (sums.logs[cut] - sums.logs[from]) / early - (sums.logs[to] - sums.logs[cut]) / late
    evidence = evidence + change ^ 2 / (1 / early + 1 / late)
  end
  return evidence
end

local function best_cut(sums, from, to)
  local best, most = nil, 0
  for cut = from + 1, to - 1 do
    local evidence = difference(sums, from, cut, to)
    if evidence > most then
      best, most = cut, evidence
    end
  end
  return best, most
end

-- A short sale in the middle hardly shows from either end, so a weak cut is kept if it leads to a strong one.
local function find_ends(sums, from, to, ends)
  local cut, evidence = best_cut(sums, from, to)
  if cut and evidence < EVIDENCE then
    evidence = max(select(2, best_cut(sums, from, cut)), select(2, best_cut(sums, cut, to)))
  end
  if evidence < EVIDENCE then
    ends[#ends + 1] = to
    return ends
  end
  return find_ends(sums, cut, to, find_ends(sums, from, cut, ends))
end

local function measure(stretch, second)
  local is_queued = second.timeouts + second.rejected > 0 or second.wait_seconds > max(second.hold_seconds, 1)
  stretch.held_back = stretch.held_back + (is_queued and 1 or 0)
  if second.released > 0 then
    stretch.released, stretch.least_hold =
      stretch.released + second.released, min(stretch.least_hold, second.least_hold)
    for _, name in ipairs(MEASURES) do
      stretch[name] = stretch[name] + second[name]
    end
  end
end

local function add_up(seconds, from, to, offset)
  -- stylua: ignore
  local stretch = {
    from = offset + from, seconds = to - from, measured = to - from, held_back = 0, arrivals = 0, keyed = 0, hot = 0,
    hot_keys = 0, released = 0, least_hold = math.huge, hold_seconds = 0, hold_squares = 0, service_seconds = 0,
    company = 0, company_squares = 0, company_holds = 0,
  }
  local rates, squares = {}, 0
  for i = from + 1, to do
    local second = seconds[i]
    rates[i - from] = second and second.arrivals or 0
    if second then
      stretch.arrivals, squares = stretch.arrivals + second.arrivals, squares + second.arrivals ^ 2
      stretch.keyed, stretch.hot = stretch.keyed + second.keyed, stretch.hot + second.hot
      stretch.hot_keys = stretch.hot_keys + second.hot_keys * second.hot
      if second.stalled then
        stretch.measured = stretch.measured - 1
      else
        measure(stretch, second)
      end
    end
  end
  stretch.hot_keys = stretch.hot_keys / max(stretch.hot, 1e-9)
  -- Chance is the simulator's to add. Multiplied with the traffic, it would pass for bursts.
  stretch.rates = squares - stretch.arrivals ^ 2 / stretch.seconds > EVEN * stretch.arrivals and rates or nil
  return stretch
end

---Appends the stretches of `count` seconds to `list`.
---@param seconds table<integer, cistern.fit.Second> from 1, with a hole where the kind had no call
---@param count integer
---@param offset integer the seconds of the recording that came before
---@param list cistern.fit.Stretch[]
function stretches.cut(seconds, count, offset, list)
  local from = 0
  for _, to in ipairs(find_ends(running_sums(seconds, count), 0, count, {})) do
    list[#list + 1], from = add_up(seconds, from, to, offset), to
  end
end

---How a call's hold went with its company: the calls of its key, or else of its kind, that were out when it began.
---Slow work has company too, but only work that contends is the slower for it.
---@class cistern.fit.Trend
---@field hold number the mean
---@field deviation number of the holds
---@field company number the mean
---@field slope number the seconds that one more adds
---@field error number the slope's standard error; infinite if the company never varied

---@param stretch cistern.fit.Stretch one with releases
---@return cistern.fit.Trend
function stretches.trend(stretch)
  local count = stretch.released
  local hold, company = stretch.hold_seconds / count, stretch.company / count
  local hold_variance = max(stretch.hold_squares / count - hold ^ 2, (0.02 * hold) ^ 2) -- the format's precision
  local variance = stretch.company_squares / count - company ^ 2
  local trend =
    { hold = hold, deviation = hold_variance ^ 0.5, company = company, slope = 0, error = math.huge }
  if count >= 8 and variance * count >= 0.5 then
    trend.slope = (stretch.company_holds / count - hold * company) / variance
    local unexplained = max(hold_variance - trend.slope ^ 2 * variance, (0.02 * hold) ^ 2)
    trend.error = (unexplained / variance / (count - 2)) ^ 0.5
  end
  return trend
end

return stretches
