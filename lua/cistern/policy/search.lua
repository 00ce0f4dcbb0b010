-- The experiment behind policy.adaptive: finds the smallest size that gives the best throughput.
--
-- Each round runs the best size so far and a challenger, for one slot each. The loser becomes a bound, so the
-- search strides out until it has lost on both sides, and then closes in.
--
-- Slots are fixed on the wall clock, and so is which of the two has the larger size. Processes that share a
-- database therefore grow and shrink at the same moments, and each measures what growth does to the total.
-- One that grew alone would gain at the others' expense, and mistake that for progress.
local meter = require "cistern.policy.meter"

local abs, floor, log, max, min, sqrt = math.abs, math.floor, math.log, math.max, math.min, math.sqrt

-- A larger size must earn its connections: about 3.5% more throughput for each doubling.
local PRICE = 0.05
-- What no sample shows: the drift of a shared machine between one slot and the next.
local LEAST_NOISE = 0.03
local MOST_ROUNDS = 16

---@class cistern.Search
---@field size integer the best so far
---@field best? cistern.Meter what that size did when it last ran
---@field reason string
---@field done boolean
---@field private direction 1|-1
---@field private stride number the factor from `size` to a challenger on a side that has no bound
---@field private bounds table<1|-1, { size: integer, slope: number }>
---@field private slot number
---@field private routine? boolean
---@field private rounds integer
---@field private round? integer
---@field private trial? table
---@field private variance { sum: number, count: integer } of the logarithm of hold time, over one second
local Search = {}
Search.__index = Search

-- The size to try on one side, and how much is unknown there.
function Search:candidate(side, lowest, highest)
  local size, bound = self.size, self.bounds[side]
  if not bound then
    local far = side > 0 and max(floor(size * self.stride + 0.5), size + 1)
      or min(floor(size / self.stride + 0.5), size - 1)
    far = min(max(far, lowest), highest)
    return (far - size) * side > 0 and far or nil, side == self.direction and 200 or 100
  end
  local gap, middle = abs(log(bound.size / size)), floor(sqrt(bound.size * size) + 0.5)
  -- Where throughput rose in proportion all the way, nothing in between is as good.
  local settled = side < 0 and bound.slope >= 0.9 or gap < log(abs(bound.slope) > 0.4 and 1.3 or 1.6)
  if not settled and middle ~= size and middle ~= bound.size and middle <= highest and middle >= lowest then
    return middle, gap + (side == self.direction and 0.1 or 0)
  end
end

function Search:next_trial(lowest, highest)
  local up, above = self:candidate(1, lowest, highest)
  local down, below = self:candidate(-1, lowest, highest)
  local challenger = up and (not down or above > below) and up or down
  if challenger then
    local low, high = min(self.size, challenger), max(self.size, challenger)
    return { low = low, high = high, rounds = 0, gain = 0, growth = 0, variance = 0 }
  end
end

-- A sample in which connections were opening or closing counts only if the slot has no other.
function Search:record(s)
  local run = self.trial.running
  local this = meter():add(s)
  if not run.last or s.connecting > 0 or s.opened > 0 then
    run.opening = run.opening or s.connecting > 0
    run.last = this
    return
  end
  if run.steady and this.done > 0 and run.last.done > 0 then
    local variance = self.variance
    variance.sum = variance.sum + log(this:hold() / run.last:hold()) ^ 2 / 2 * s.interval
    variance.count = variance.count + 1
  end
  run.steady, run.last = (run.steady or meter()):add(s), this
end

function Search:variance_of(measured)
  local variance = self.variance
  return variance.count > 0 and variance.sum / variance.count / measured.seconds or 0.25 / measured.done
end

function Search:conclude(trial, higher_wins)
  local winner = higher_wins and "high" or "low"
  local side = higher_wins and -1 or 1
  local slope = trial.gain / max(trial.growth, 0.05)
  local moved = trial[winner] ~= self.size
  self.size, self.best = trial[winner], trial.measured[winner]
  self.bounds[side] = { size = higher_wins and trial.low or trial.high, slope = slope }
  self.direction = -side
  self.stride = (higher_wins and slope >= 0.8 or not higher_wins and moved and slope <= -0.1) and 4 or 2
  self.reason = ("%d connections gave %+.0f%% throughput against %d"):format(
    trial.high,
    (math.exp(trial.gain / trial.rounds) - 1) * 100,
    trial.low
  )
  self.done = self.routine and not moved or false
  self.routine, self.trial = false, nil
end

-- If the best size no longer does what it did, the work has changed and the bounds mean nothing.
function Search:has_drifted(measured)
  local before = self.best
  self.best = measured
  local noise = before and sqrt(self:variance_of(measured) + self:variance_of(before))
  return before and abs(log(measured:hold() / before:hold())) > max(log(1.6), 4 * noise)
end

function Search:judge()
  local trial = self.trial
  local runs = trial.runs
  local low, high = runs.low.steady or runs.low.last, runs.high.steady or runs.high.last
  if not (low and high) or low.done == 0 or high.done == 0 then
    self.slot = min(self.slot * 2, 64)
    return
  end
  trial.measured = { low = low, high = high }
  if self:has_drifted(trial.low == self.size and low or high) then
    self.bounds, self.stride, self.rounds, self.trial, self.routine = {}, 2, 0, nil, false
    return
  end

  local growth = log(high:concurrency() / low:concurrency())
  if not low:pressed() then
    self.done, self.bounds, self.reason = true, {}, "nobody is waiting"
    return
  elseif runs.high.opening and growth < log(trial.high / trial.low) / 3 and self.slot < 8 then
    self.slot = self.slot * 2 -- connects are too slow for the larger size to have been tried
    return
  end
  trial.rounds = trial.rounds + 1
  trial.gain = trial.gain + log(high:throughput() / low:throughput())
  trial.growth = trial.growth + growth
  trial.variance = trial.variance + self:variance_of(low) + self:variance_of(high) + LEAST_NOISE ^ 2

  local margin, noise = trial.gain - PRICE * trial.growth, sqrt(trial.variance)
  if not high:pressed() and trial.gain > trial.growth * 0.5 - noise then
    -- The queue went away, and at no clear cost to the database.
    self:conclude(trial, true)
    self.done, self.bounds = true, {}
  elseif abs(margin) > noise * (self.routine and 2.5 or 1.5) then
    self:conclude(trial, margin > 0)
  elseif self.routine and (trial.rounds >= 2 or (margin > 0) == (trial.high == self.size)) then
    self:conclude(trial, trial.high == self.size)
  elseif trial.rounds >= 4 or trial.rounds >= 2 and noise / trial.rounds < 0.08 then
    self:conclude(trial, margin > 0)
  end
end

---Takes in a sample, and returns the size to run at until the next.
---@param s cistern.Sample
---@param lowest integer
---@param highest integer
---@return integer
function Search:step(s, lowest, highest)
  if self.trial then
    self:record(s)
  end
  local slot = floor((s.time + s.interval / 2) / self.slot)
  local round = floor(slot / 2)
  if self.round and round ~= self.round then
    local length = self.slot
    if self.trial then
      self:judge()
    end
    self.rounds = self.rounds + 1
    self.trial = self.trial or not self.done and self:next_trial(lowest, highest) or nil
    self.done = not self.trial or self.rounds > MOST_ROUNDS or self.done
    if self.slot ~= length then
      self.trial, self.round = nil, nil
      return self.size
    elseif self.trial then
      self.trial.runs = { low = {}, high = {} }
    end
  end
  self.round = round
  if self.done or not self.trial then
    return self.size
  end
  -- Low, high, high, low: a steady trend favours neither, and connections open half as often.
  local which = (slot % 4 == 1 or slot % 4 == 2) and "high" or "low"
  self.trial.running = self.trial.runs[which]
  return self.trial[which]
end

---Whether a larger size was tried and lost.
---@return boolean
function Search:found_ceiling()
  return self.bounds[1] ~= nil
end

---@class cistern.SearchStart
---@field size integer
---@field direction 1|-1 the side to try first
---@field hold number the mean hold time
---@field reason string
---@field routine? boolean only check that one small step is no better

---@param start cistern.SearchStart
---@param s cistern.Sample
---@return cistern.Search
return function(start, s)
  -- A power of two, so that processes whose figures differ a little still agree on it.
  local slot = 1
  while slot < max(s.interval * 0.9, start.hold * 10) and slot < 64 do
    slot = slot * 2
  end
  return setmetatable({
    size = start.size,
    direction = start.direction,
    reason = start.reason,
    routine = start.routine,
    stride = start.routine and 1.3 or 2,
    bounds = {},
    slot = slot,
    -- Made on the very edge of a round, it takes part in that round.
    round = floor((s.time - s.interval / 2) / slot / 2),
    rounds = 0,
    variance = { sum = 0, count = 0 },
    done = false,
  }, Search)
end
