-- The experiment behind policy.adaptive: finds the smallest size that gives the best throughput.
--
-- Each round runs the best size so far and a challenger, for one slot each. The loser becomes a bound, so the
-- search strides out until it has lost on both sides, and then closes in.
--
-- A process that shares a database can gain at the others' expense while the total falls. So what is judged
-- is the total: the busy connections of all processes, over the hold time, which they have in common. Slots
-- are fixed on the wall clock, so processes that search at once move together, and the effect is plain to see.
local host = require "cistern.policy.host"
local meter = require "cistern.policy.meter"

local abs, floor, log, max, min, sqrt = math.abs, math.floor, math.log, math.max, math.min, math.sqrt

-- A larger size must earn its connections: about 3.5% more throughput for each doubling.
local PRICE = 0.05
-- What no sample shows: the drift of a shared machine between one slot and the next.
local LEAST_NOISE = 0.03
-- A change in concurrency, as a logarithm, below which an unclear result means nothing.
local FAINT = 0.12
-- These two decide when a gap is narrow enough. Both are in logarithms, as slopes and gains are throughout.
local STEEPEST_FALL, WORTH_FINDING = 0.7, 0.12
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
---@field upheld? boolean a routine check changed nothing
---@field private rounds integer
---@field private least_slot number
---@field private hold number
---@field private round_ends number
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
  -- The highest peak that could hide in the gap: throughput rises at most in proportion to size.
  local hidden = gap * (side > 0 and bound.slope + STEEPEST_FALL or STEEPEST_FALL * (1 - bound.slope))
  local settled = hidden / (1 + STEEPEST_FALL) < WORTH_FINDING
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

function Search:start_over()
  self.bounds, self.stride, self.rounds, self.trial, self.routine = {}, 2, 0, nil, false
end

-- Slow work has long rounds, which are not worth finishing once the work has become quick.
function Search:has_sped_up(measured)
  local hold = self.best and self.best:hold() or self.hold
  return self.slot > 1 and measured.done >= 20 and measured:hold() * 3 < hold * self.trial.low / self.size
end

-- A sample in which connections were opening or closing counts only if the slot has no other.
function Search:record(s)
  local run = self.trial.running
  local this = meter():add(s)
  if self:has_sped_up(this) then
    self:start_over()
    self.best, self.least_slot, self.round_ends = this, 1, -math.huge
    return
  end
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

-- The bound that the search is moving towards was measured against the old size. If the two results cannot
-- both be true, one was a fluke, and that side is open again.
function Search:carry_bound(side, size, gain)
  local bound = self.bounds[side]
  if bound then
    local slope = (bound.slope * abs(log(bound.size / self.size)) - gain) / abs(log(bound.size / size))
    self.bounds[side] = slope > -1 and slope < 1.4 and { size = bound.size, slope = slope } or nil
  end
end

function Search:conclude(trial, higher_wins)
  local winner = higher_wins and "high" or "low"
  local side = higher_wins and -1 or 1
  local slope = trial.gain / max(trial.growth, 0.05)
  local moved = trial[winner] ~= self.size
  if moved then
    self:carry_bound(-side, trial[winner], trial.gain / trial.rounds)
  end
  self.size, self.best = trial[winner], trial.measured[winner]
  self.bounds[side] = { size = higher_wins and trial.low or trial.high, slope = slope }
  self.direction = -side
  self.stride = (higher_wins and slope >= 0.8 or not higher_wins and moved and slope <= -0.1) and 4 or 2
  self.reason = ("%d connections gave %+.0f%% throughput against %d"):format(
    trial.high,
    (math.exp(trial.gain / trial.rounds) - 1) * 100,
    trial.low
  )
  self.upheld = self.routine and not moved or false
  self.done = self.upheld
  self.routine, self.trial = false, nil
end

-- If the best size no longer does what it did, the work has changed and the bounds mean nothing.
function Search:has_drifted(measured)
  local before = self.best
  self.best = measured
  if not before then
    return false
  end
  local noise = sqrt(self:variance_of(measured) + self:variance_of(before))
  local change = measured:unexplained(log(measured:hold() / before:hold()), before:fleet_concurrency(), 0)
  return abs(change) > max(log(1.4), 3.5 * noise)
end

-- Even the smaller size had no queue. Either the rush is over, or the callers are all inside the database.
function Search:pass_over(low)
  self.trial, self.best = nil, low
  if self.bounds[-1] or low:concurrency() < 4 or low:hold() < self.hold * 0.7 or self.routine then
    self.done, self.bounds, self.reason = true, {}, "nobody is waiting"
  else
    self.size = min(self.size, math.ceil(low:concurrency()))
    self.bounds[1], self.direction = { size = self.size, slope = 0 }, -1
  end
end

function Search:weigh(trial)
  local margin, noise = trial.gain - PRICE * trial.growth, sqrt(trial.variance)
  local stays_high = trial.high == self.size
  local high = trial.measured.high
  -- The others' moves add noise that no one slot shows, and growth on a fluke harms them all.
  local doubt = high.peers > 0 and margin > 0 and trial.rounds == 1 and 3 or self.routine and 2 or 1.5
  if
    not high:pressed()
    and trial.gain > trial.growth * 0.75 - min(noise, 0.1)
    and trial.growth > FAINT / 4
  then
    -- The queue went away, and at no clear cost to the database.
    self:conclude(trial, true)
    self.done, self.bounds = true, {}
  elseif abs(margin) > noise * doubt then
    self:conclude(trial, margin > 0)
  elseif self.routine and stays_high and trial.rounds >= 2 and margin < 0 and noise < trial.growth / 8 then
    self:conclude(trial, false) -- measured closely enough to say that the extra connections do nothing
  elseif self.routine and (trial.rounds >= 2 or (margin > 0) == stays_high) then
    self:conclude(trial, stays_high)
  elseif trial.rounds >= 2 and trial.growth < FAINT * trial.rounds then
    self:conclude(trial, stays_high)
  elseif trial.rounds >= 4 or trial.rounds >= 2 and noise / trial.rounds < 0.08 then
    self:conclude(trial, margin > noise * 0.3)
  end
  -- A size that the callers could not fill stands for what they did fill.
  if not self.trial and not self.done and not high:pressed() then
    local filled = min(max(math.ceil(high:concurrency()), trial.low), trial.high)
    self.size = min(self.size, filled)
    self.bounds[1] = { size = filled, slope = self.bounds[1] and self.bounds[1].slope or 0 }
  end
end

function Search:judge(trial)
  local runs = trial.runs
  local low, high = runs.low.steady or runs.low.last, runs.high.steady or runs.high.last
  if not (low and high) or low.done == 0 or high.done == 0 then
    self.least_slot = self.slot * 2
    return
  end
  trial.measured = { low = low, high = high }
  if self:has_drifted(trial.low == self.size and low or high) then
    return self:start_over()
  end

  if not low:pressed() then
    return self:pass_over(low)
  end
  local own_growth = log(high:concurrency() / low:concurrency())
  if
    runs.high.opening
    and high:pressed()
    and own_growth < log(trial.high / trial.low) / 3
    and self.slot < 8
  then
    self.least_slot = self.slot * 2 -- connects are too slow for the larger size to have been tried
    return
  end
  local fleet_high, fleet_low = high:fleet_concurrency(), low:fleet_concurrency()
  local growth = fleet_high and fleet_low and log(fleet_high / fleet_low) or own_growth
  local gain = growth - log(high:hold() / low:hold())
  if abs(gain) > abs(growth) * 1.3 + log(1.5) then
    return self:start_over() -- no size does that: the work changed between the two slots
  end
  -- The others may have moved the opposite way, and further.
  local sign = growth < -FAINT / 2 and -1 or 1
  trial.rounds, trial.gain, trial.growth =
    trial.rounds + 1, trial.gain + gain * sign, trial.growth + growth * sign
  trial.variance = trial.variance + self:variance_of(low) + self:variance_of(high) + LEAST_NOISE ^ 2
  self:weigh(trial)
end

-- A slot is a power of two, so that processes whose figures differ a little still agree on it. A round that
-- has already begun is sat out.
function Search:plan_round(s)
  local hold = self.best and self.best:hold() or self.hold
  self.slot = 1
  while self.slot < max(s.interval * 0.9, hold * 2, self.least_slot) and self.slot < 64 do
    self.slot = self.slot * 2
  end
  local now, length = s.time + s.interval / 2, 2 * self.slot
  self.round_ends = (floor(now / length) + 1) * length
  if self.trial then
    local is_late = now % length > max(s.interval, self.slot * 0.4)
    self.trial.runs = not is_late and { low = {}, high = {} } or nil
  end
end

---Takes in a sample, and returns the size to run at until the next.
---@param s cistern.Sample
---@param lowest integer
---@param highest integer
---@return integer
function Search:step(s, lowest, highest)
  if self.trial and self.trial.runs then
    self:record(s)
  end
  local now = s.time + s.interval / 2
  if now >= self.round_ends or now < self.round_ends - 4 * self.slot then
    if self.trial and self.trial.runs then
      self:judge(self.trial)
      self.rounds = self.rounds + 1
    end
    self.trial = self.trial or not self.done and self:next_trial(lowest, highest) or nil
    self.done = self.done or not self.trial or self.rounds > MOST_ROUNDS
    self:plan_round(s)
  end
  if self.done or not (self.trial and self.trial.runs) then
    return self.size
  end
  host.count_peers()
  local slot = floor(now / self.slot)
  -- Low, high, high, low: a steady trend favours neither, and connections open half as often.
  local which = (slot % 4 == 1 or slot % 4 == 2) and "high" or "low"
  self.trial.running = self.trial.runs[which]
  return self.trial[which]
end

---Whether growth is known not to help, given whether that was known before.
---@param known boolean
---@return boolean
function Search:found_ceiling(known)
  return self.bounds[1] ~= nil or known and self.upheld == true
end

---@class cistern.SearchStart
---@field size integer
---@field direction 1|-1 the side to try first
---@field hold number the mean hold time
---@field stride number how far to try first, as a factor
---@field measured? cistern.Meter what `size` has just done
---@field above? { size: integer, slope: number } a larger size that is known to be no better
---@field below? { size: integer, slope: number } and a smaller one
---@field reason string
---@field routine? boolean only check that one small step is no better

---@param start cistern.SearchStart
---@return cistern.Search
return function(start)
  return setmetatable({
    size = start.size,
    direction = start.direction,
    hold = start.hold,
    best = start.measured,
    reason = start.reason,
    routine = start.routine,
    stride = start.stride,
    bounds = { [1] = start.above, [-1] = start.below },
    slot = 1,
    least_slot = 1,
    round_ends = -math.huge,
    rounds = 0,
    variance = { sum = 0, count = 0 },
    done = false,
  }, Search)
end
