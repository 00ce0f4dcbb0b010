-- What the present work normally looks like, so that policy.adaptive can tell when it has changed.
-- Hold times are compared as logarithms.
local host = require "cistern.policy.host"

local abs, log, max, min = math.abs, math.log, math.max, math.min

local SLOWER = log(1.2) -- a rise in hold time that stops growth without an experiment
local CHANGED = log(1.35) -- a move in hold time that means different work
local HINT, SKEW_HINT, HINTS = log(1.14), log(1.16), 5 -- smaller moves, and for how many blocks they must last
local LOOK_EVERY = 4 -- blocks, at what the other processes are doing
local AVERAGED = 20 -- the first blocks, which refine the baseline

---@class cistern.Baseline
---@field hold number
---@field concurrency number at which that was measured
---@field block? cistern.Meter the latest measurement that was not unusual
---@field private calm? cistern.Meter the latest whose hold time had not moved at all
---@field private skew number
---@field private fleet? number
---@field private size? integer
---@field blocks integer how many it is the mean of
---@field private jitter number how much hold time differs from one block to the next
---@field private previous? { size: integer, hold: number }
---@field private strikes integer unusual blocks in a row; negative if they were quicker
---@field private seen integer
---@field private hints integer
---@field private excuses integer
---@field private watching? boolean
local Baseline = {}
Baseline.__index = Baseline

function Baseline:forget_signs()
  self.strikes, self.hints, self.excuses, self.previous, self.watching = 0, 0, 0, nil, false
end

---@param measured? cistern.Meter
function Baseline:reset(measured)
  self.block, self.calm, self.blocks, self.size = measured, measured, 1, nil
  if measured then
    self.hold, self.skew = log(measured:hold()), measured:skew()
    self.concurrency, self.fleet = measured:concurrency(), measured:fleet_concurrency()
  end
  self:forget_signs()
end

---Whether the work has looked a little different for a while.
---@return boolean
function Baseline:has_hints()
  return self.hints >= HINTS
end

---Callers that each wait for their last answer never queue in a large pool, however badly it performs. They
---show as a concurrency that stays put when hold time moves; with independent arrivals it would follow.
---@param block cistern.Meter
---@return boolean
function Baseline:has_captive_callers(block)
  local calm = self.calm or block
  local hold, busy = log(block:hold() / calm:hold()), log(block:concurrency() / calm:concurrency())
  return abs(hold) > HINT and (hold > 0 and busy < hold * 0.5 or hold < 0 and busy > hold * 0.5)
end

---Call it on every run: while hold time is off, the other processes may be the cause.
function Baseline:watch_peers()
  if self.watching then
    host.count_peers()
  end
end

---Whether the other processes have grown, and hold time has hardly noticed. A process that is left behind is
---too small a part of the total to find that out by its own experiments.
---@param block cistern.Meter
---@return boolean
function Baseline:fleet_found_room(block)
  local fleet = block:fleet_concurrency()
  local growth = fleet and self.fleet and log(fleet / self.fleet) or 0
  return growth > log(1.8) and log(block:hold()) - self.hold < growth * 0.35
end

function Baseline:note_jitter(hold, size)
  if self.previous and self.previous.size == size then
    -- One wild block must not blind it to the next.
    local step = min(abs(hold - self.previous.hold), 2 * self.jitter + 0.05)
    self.jitter = self.jitter + (step - self.jitter) / 10
  end
  self.previous = { size = size, hold = hold }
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
---@param settled boolean whether a search has found that growth does not help
---@return boolean changed
---@return boolean may_grow without an experiment
function Baseline:assess(block, size, blocked, settled)
  self:note_jitter(log(block:hold()), size)
  local deviation, noise = log(block:hold()) - self.hold, max(self.jitter, 1 / math.sqrt(block.done))
  local slower = deviation > SLOWER + noise
  local unusual = abs(deviation) > max(CHANGED, 2.5 * noise) or blocked and slower and not settled
  local moved = abs(deviation) > max(HINT, noise)
  local reshaped = abs(block:skew() - self.skew) > max(SKEW_HINT, 1.5 / math.sqrt(block.done))

  self.seen = self.seen + 1
  local in_fleet = settled and blocked and self.fleet ~= nil and self.fleet > self.concurrency
  self.watching = in_fleet and (moved or self.seen % LOOK_EVERY == 0)
  if
    in_fleet
    and moved
    and abs(block:unexplained(deviation, self.fleet, 0.8)) < (unusual and CHANGED or HINT)
  then
    -- Other processes are trying sizes, or have settled on new ones.
    self.excuses, self.strikes, self.hints = self.excuses + 1, 0, 0
    if self.excuses > 8 then
      self:reset(block)
    end
    return false, false
  end

  local sign = deviation > 0 and 1 or -1
  self.strikes = unusual and (self.strikes * sign > 0 and self.strikes + sign or sign) or 0
  self.hints = (moved or reshaped) and min(self.hints + 1, HINTS + 1) or max(self.hints - 2, 0)
  self.excuses, self.calm = 0, moved and self.calm or block
  if not unusual and abs(deviation) < CHANGED then
    self.block = block
  end
  if not (unusual or self.blocks >= 3 and (moved or reshaped)) then
    self:refine(block, size)
  end
  local clear = abs(deviation) > log(2) + noise or not settled
  return abs(self.strikes) >= (clear and 2 or 4), not slower
end

---@return cistern.Baseline
return function()
  local self = setmetatable({ jitter = 0.03, seen = 0 }, Baseline)
  self:reset(nil)
  return self
end
