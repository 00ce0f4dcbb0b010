-- Cuts a kind's seconds into stretches in which it behaved alike, so that each has enough calls to be measured.

local calls = require "cistern.fit.calls"
local tables = require "cistern.base.tables"

local stretches = {}

local log, max = math.log, math.max

local EVIDENCE = 12 -- the chi-squared of a difference that is worth a cut
local RATE_NOISE, HOLD_NOISE, HOT_NOISE = 0.2, 0.5, 0.15 -- a second's, beyond what chance gives
local BY_CHANCE = 3 -- standard deviations of a second's arrivals

---One second of one kind. It is `stalled` if its holds say nothing of the kind.
---@class cistern.fit.Second: cistern.recording.Kind
---@field stalled? boolean

---@class cistern.fit.Stretch
---@field from integer seconds into the recording
---@field seconds integer
---@field arrivals number
---@field rates? number[] each second's arrivals, if some stood out from chance
---@field keyed number
---@field hot number
---@field hot_keys number
---@field measured integer the seconds that were not stalled. The rest is of those
---@field is_held_back boolean callers were kept waiting or refused in most
---@field calls? cistern.fit.Calls those that ended, if any did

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

-- Chance is the simulator's to add. Multiplied with the traffic, it would pass for bursts.
local function without_chance(rates)
  local middle, usual, sum = tables.quantile(rates, 0.5), {}, 0
  for i, rate in ipairs(rates) do
    if math.abs(rate - middle) <= BY_CHANCE * (middle + 1) ^ 0.5 then
      usual[#usual + 1], sum = i, sum + rate
    end
  end
  for _, i in ipairs(usual) do
    rates[i] = sum / #usual
  end
  return #usual < #rates and rates or nil
end

local function was_queued(second)
  return second.timeouts + second.rejected > 0 or second.wait_seconds > max(second.hold_seconds, 1)
end

local function add_up(seconds, from, to, offset)
  local stretch = { from = offset + from, seconds = to - from, arrivals = 0, keyed = 0, hot = 0 }
  local rates, with_calls, hot_keys, stalled, queued = {}, {}, 0, 0, 0
  for i = from + 1, to do
    local second = seconds[i]
    rates[i - from] = second and second.arrivals or 0
    if second then
      stretch.arrivals, stretch.keyed = stretch.arrivals + second.arrivals, stretch.keyed + second.keyed
      stretch.hot, hot_keys = stretch.hot + second.hot, hot_keys + second.hot_keys * second.hot
      if second.stalled then
        stalled = stalled + 1
      else
        queued = queued + (was_queued(second) and 1 or 0)
        with_calls[#with_calls + 1] = second.hold_seconds > 0 and second or nil
      end
    end
  end
  stretch.rates, stretch.hot_keys = without_chance(rates), hot_keys / max(stretch.hot, 1e-9)
  stretch.measured = stretch.seconds - stalled
  stretch.is_held_back = queued > stretch.measured / 2
  stretch.calls = with_calls[1] and calls.of(with_calls, stretch.is_held_back)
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

return stretches
