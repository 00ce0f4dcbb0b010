-- What the present work normally looks like, so that policy.adaptive can tell when it has changed.
-- Hold times are compared as logarithms.
local host = require "cistern.policy.host"

local abs, log, max, min, sqrt = math.abs, math.log, math.max, math.min, math.sqrt

local SLOWER = log(1.2) -- a rise in hold time that stops growth without an experiment
local CHANGED = log(1.35) -- a move in hold time that means different work
local HINT, SKEW_HINT, HINTS = log(1.14), log(1.16), 5 -- smaller moves, and for how many blocks they must last
local SHIFTED = log(1.15) -- a move in the busy connections of all processes
local MOST_SWING, SWING_MEMORY = log(2), 120
local LOOK_EVERY = 3 -- blocks, at what the other processes are doing
local AVERAGED = 20 -- the first blocks, which refine the baseline

---@class cistern.Baseline
---@field hold number
---@field block? cistern.Meter the latest measurement that was not unusual
---@field private calm? cistern.Meter the latest whose hold time had not moved at all
---@field private skew number
---@field private fleet? number
---@field private size? integer
---@field private blocks integer how many it is the mean of
---@field private jitter number how much hold time differs from one measurement to the next
---@field private jitters integer how many differences that is the mean of
---@field private swing number how far hold time has lately moved with no change in the best size
---@field private previous? cistern.Meter
---@field private unqueued? { blocks: integer, busy: number, throughput: number } how much each has varied
---@field private strikes integer unusual blocks in a row; negative if they were quicker
---@field private shifts integer blocks in a row with a fleet of another size; negative if smaller
---@field private seen integer
---@field private hints integer
---@field private peers_due? boolean
local Baseline = {}
Baseline.__index = Baseline

local function in_a_row(count, sign)
  return count * sign > 0 and count + sign or sign
end

function Baseline:forget_signs()
  self.strikes, self.hints, self.shifts, self.previous, self.peers_due = 0, 0, 0, nil, false
end

---@param measured? cistern.Meter
function Baseline:reset(measured)
  self.block, self.calm, self.blocks, self.size = measured, measured, 1, nil
  if measured then
    self.hold, self.skew, self.fleet = log(measured:hold()), measured:skew(), measured:fleet_concurrency()
  end
  self:forget_signs()
end

---Whether the work has looked a little different for a while.
---@return boolean
function Baseline:has_hints()
  return self.hints >= HINTS
end

---A move in hold time turned out to be the machine's own, so others like it are passed over for a while.
---@param move number
function Baseline:excuse(move)
  if move < MOST_SWING * 1.5 then
    self.swing = min(max(self.swing, (self.swing + move) * 0.65), MOST_SWING)
  end
end

---Callers that each wait for their last answer never queue in a large pool, however badly it performs. They
---show as a concurrency that stays put while throughput varies; with independent arrivals it would follow.
---@param block cistern.Meter
---@return boolean
function Baseline:has_captive_callers(block)
  local calm, varied = self.calm or block, self.unqueued
  local hold, busy = log(block:hold() / calm:hold()), log(block:concurrency() / calm:concurrency())
  return varied ~= nil and varied.blocks >= 4 and varied.busy < varied.throughput * 0.2
    or abs(hold) > HINT and self.hints >= 2 and busy / hold < 0.5 and abs(busy) < abs(hold)
end

---Call it on every run: while hold time is off, the other processes may be the cause.
function Baseline:count_peers_if_due()
  if self.peers_due then
    host.count_peers()
  end
end

---Takes in two neighbouring measurements at one size.
---@param before cistern.Meter
---@param after cistern.Meter
function Baseline:note_jitter(before, after)
  if before.done > 0 and after.done > 0 then
    -- One wild measurement must not blind it to the next.
    local step = min(abs(log(after:hold() / before:hold())), 2 * self.jitter + 0.05)
    self.jitters = min(self.jitters + 1, 16)
    self.jitter = self.jitter + (step - self.jitter) / self.jitters
  end
end

---The usual error in comparing a measurement's hold time with the one before.
---@param measured cistern.Meter
---@return number
function Baseline:noise(measured)
  return sqrt((self.jitter * 1.5) ^ 2 + 0.25 / measured.done + 0.02 ^ 2)
end

function Baseline:note_variation(block)
  local before = self.previous
  self.previous = block
  if block:pressed() then
    self.unqueued = nil
  elseif before and not before:pressed() then
    local varied = self.unqueued or { blocks = 0, busy = 0, throughput = 0 }
    varied.busy = varied.busy * 0.85 + abs(log(block:concurrency() / before:concurrency()))
    varied.throughput = varied.throughput * 0.85 + abs(log(block:throughput() / before:throughput()))
    varied.blocks, self.unqueued = varied.blocks + 1, varied
  end
  if before and not block.opening and abs(log(block:concurrency() / before:concurrency())) < 0.1 then
    self:note_jitter(before, block)
  end
end

-- Whether the other processes have moved to new sizes. Their experiments come and go too soon to count.
function Baseline:has_fleet_shifted(block, moved)
  local fleet = block:fleet_concurrency()
  self.fleet, self.seen = self.fleet or fleet, self.seen + 1
  if fleet then
    local shift = log(fleet / self.fleet)
    self.shifts = abs(shift) > SHIFTED and in_a_row(self.shifts, shift > 0 and 1 or -1) or 0
  end
  self.peers_due = moved or self.shifts ~= 0 or self.seen % LOOK_EVERY == 0
  return abs(self.shifts) >= 2
end

function Baseline:refine(block, size)
  if self.blocks < AVERAGED and size == (self.size or size) then
    self.blocks, self.size = self.blocks + 1, size
    self.hold = self.hold + (log(block:hold()) - self.hold) / self.blocks
    self.skew = self.skew + (block:skew() - self.skew) / self.blocks
  end
end

---@param block cistern.Meter
---@param size integer
---@param blocked boolean whether the pool was full, with a queue
---@param converged boolean whether a search has found this size
---@return boolean changed
---@return boolean may_grow without an experiment
function Baseline:assess(block, size, blocked, converged)
  self:note_variation(block)
  self.swing = self.swing * math.exp(-block.seconds / SWING_MEMORY)
  local deviation, noise = log(block:hold()) - self.hold, max(self.jitter, 1 / sqrt(block.done))
  local slower = deviation > SLOWER + noise
  local unusual = abs(deviation) > max(CHANGED, 2.5 * noise, self.swing + noise)
    or blocked and slower and not converged
  local moved = abs(deviation) > max(HINT, noise, self.swing)
  local reshaped = abs(block:skew() - self.skew) > max(SKEW_HINT, noise, 1.5 / sqrt(block.done))
  self.peers_due = false
  local shifted = converged and self:has_fleet_shifted(block, moved)

  self.strikes = unusual and in_a_row(self.strikes, deviation > 0 and 1 or -1) or 0
  self.hints = (moved or reshaped) and min(self.hints + 1, HINTS + 1) or max(self.hints - 2, 0)
  self.calm = moved and self.calm or block
  if not unusual and abs(deviation) < CHANGED then
    self.block = block
  end
  if not (unusual or self.blocks >= 3 and (moved or reshaped)) then
    self:refine(block, size)
  end
  local clear = abs(deviation) > log(2) + noise + self.swing / 2 or not converged
  return shifted or abs(self.strikes) >= (clear and 2 or 4), not slower
end

---@return cistern.Baseline
return function()
  local self = setmetatable({ jitter = 0.05, jitters = 2, swing = 0, seen = 0 }, Baseline)
  self:reset(nil)
  return self
end
