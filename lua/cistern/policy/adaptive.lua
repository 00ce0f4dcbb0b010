-- policy.adaptive: the smallest size that gives the best throughput.
--
-- While the database keeps up, which shows as a steady hold time, the size just follows demand. When the hold
-- time moves and callers are waiting, only an experiment can tell whether more connections would help or
-- harm, so a search runs (search.lua). What it finds stands until the work changes again.
local demand = require "cistern.policy.demand"
local meter = require "cistern.policy.meter"
local new_baseline = require "cistern.policy.baseline"
local new_search = require "cistern.policy.search"
local options = require "cistern.policy.options"

local abs, ceil, floor, log, max, min, sqrt =
  math.abs, math.ceil, math.floor, math.log, math.max, math.min, math.sqrt

local OPTIONS = {
  min = options.count,
  max = options.size,
  shrink_after = options.duration,
  recheck = options.duration,
}

local FULL = 0.85
local SERVER_SHARE = 0.8 -- of the server's free connections, the most that one step takes

-- The connections that keep waits rare for random arrivals, when this many are busy on average.
local function needed_for(busy)
  return ceil(busy * 1.1 + 1.5 * sqrt(busy))
end

local function is_complete(block)
  if block.seconds < 0.45 then
    return false
  end
  local enough = block:pressed() and max(3, min(20, 4 * block:concurrency())) or 20
  return block.done >= enough or block.seconds >= 4 and (block.done > 0 or block:concurrency() < 0.5)
end

local Adaptive = {}
Adaptive.__index = Adaptive

function Adaptive:resize(size, format, ...)
  size = options.clamp(size, self.lowest, self.highest)
  if size ~= self.size then
    self.size, self.reason = size, format:format(...)
  end
end

-- Growth cannot help a database that is stalled or failing, and nothing measured then is worth keeping.
function Adaptive:trouble(s)
  local served = s.throughput * s.interval
  self.silence = served == 0 and s.utilization > 0 and self.silence + s.interval or 0
  if s.connect_errors > 0 and served > 0 then
    self:resize(min(self.size, s.total - s.connecting), "the server refuses more connections")
    self.ceiling = self.size
    return "the server refuses more connections"
  elseif s.down or s.connect_errors > 0 or s.errors > max(served * 0.5, 2) then
    return "the database is failing"
  elseif s.paused or s.overridden then
    return "an operator is in control"
  elseif self.silence > 4 * self.hold then
    return "the database is stalled"
  end
end

function Adaptive:continue_search(s)
  local search = self.search
  local size = search:step(s, self.lowest, self.highest)
  self.size, self.reason = search.size, search.reason
  if search.done then
    self.ceiling = search:found_ceiling(self.ceiling ~= nil) and search.size or nil
    self.search, self.searched, self.block, self.busy = nil, s.time, meter(), nil
    self.peak = demand.recent_peak(self.shrink_after, self.size)
    self.normal:reset(search.best)
    self.patience = search.upheld and min(self.patience * 2, 60) or 3
  elseif size ~= self.size then
    return size, ("trying %d connections against %d"):format(size, self.size)
  end
end

function Adaptive:has_captive_callers(block)
  return block:concurrency() >= max(4, self.lowest * 1.5) and self.normal:has_captive_callers(block)
end

function Adaptive:react_to_change(block, blocked)
  local ratio, hold = block:throughput() / self.normal.block:throughput(), block:hold()
  local captive = self:has_captive_callers(block)
  local reason = ("hold time moved to %.3g ms"):format(hold * 1000)
  self.ceiling = nil
  if not (blocked or captive) then
    return self.normal:reset(block)
  end
  local start = { size = self.size, direction = -1, stride = 2, hold = hold, reason = reason }
  local last = self.before_growth
  local gain = last and log(block:throughput() / last.throughput)
  if not blocked then
    start.size = options.clamp(ceil(block:concurrency()), self.lowest, self.size)
  elseif last and gain < -0.1 and gain > -log(2) then
    -- The last step up was itself an experiment, and it lost.
    start.size, start.above = last.size, { size = self.size, slope = gain / log(self.size / last.size) }
    start.stride, start.hold = 4, hold * last.size / self.size
    local from = self.normal.concurrency
    -- A young baseline was measured while connections were still opening.
    if last.size >= from * 1.5 and self.normal.blocks >= 6 then
      local slope = 1 - (log(last.size / last.throughput) - self.normal.hold) / log(last.size / from)
      start.below = { size = ceil(from), slope = min(slope, 1) }
    end
  else
    start.direction = (last and gain or log(ratio)) > log(1.15) and 1 or -1
    -- A pool that has only just grown into contention is near its best size, and a long stride would hurt.
    local is_near = start.direction < 0
      and ratio > 0.7
      and block:concurrency() > self.normal.concurrency * 1.5
    start.stride = ratio < 0.25 and 4 or is_near and 1.3 or 2
  end
  self.search, self.before_growth = new_search(start), nil
end

function Adaptive:follow_demand(s, block, blocked, may_grow)
  local busy, size = block:concurrency(), self.size
  self.busy = self.busy and self.busy + (busy - self.busy) * min(1, block.seconds) or busy
  local needed = needed_for(self.busy)
  local peak = self.peak(block:pressed() and max(size, needed) or needed, block.seconds)
  local ceiling = self.ceiling or math.huge
  if blocked and may_grow then
    local offered = needed_for(s.arrival_rate * block:hold())
    self:resize(
      min(options.clamp(offered, size * 2, size * 4), ceiling),
      "callers wait, and hold time is steady"
    )
    if self.size > size then
      self.before_growth = { size = size, throughput = block:throughput(), blocks = 0 }
    end
  elseif may_grow and size < self.busy + 0.75 * sqrt(self.busy) and size < ceiling then
    self:resize(min(needed, ceiling), "%.1f connections are busy", self.busy)
  elseif peak <= size * 0.75 or peak <= self.lowest and self.busy < 0.25 * size then
    self.ceiling = nil
    self:resize(ceil(peak), "only %.1f connections are busy", self.busy)
  end
end

-- Capacity can change while hold time hardly does. So the size is checked at a hint of that, and now and then
-- in any case, which all processes do in the same round of the wall clock.
function Adaptive:recheck_if_due(s)
  local turn, since = floor((s.time + s.interval / 2) / self.recheck), s.time - self.searched
  local hinted = self.normal:has_hints() and since > self.patience
  local due = hinted or self.turn and turn ~= self.turn and since > self.recheck / 4
  self.turn = turn
  if due and self.saturated and self.normal.block and (self.ceiling or self.size == self.highest) then
    self.search = new_search {
      routine = true,
      measured = self.normal.block,
      size = self.size,
      direction = (hinted or turn % 2 == 0) and 1 or -1,
      stride = (hinted or turn % 4 < 2) and 1.4 or 1.15,
      hold = self.hold,
      reason = self.reason,
    }
  end
end

function Adaptive:take_block(s, block)
  if block.done == 0 then
    return self:follow_demand(s, block, false, false)
  end
  self.hold = block:hold()
  self.saturated = block:pressed() and s.utilization * s.max >= self.size * FULL
  if not self.normal.block then
    return self.normal:reset(block)
  end
  if self.ceiling and self.normal:fleet_found_room(block) then
    self.ceiling = nil
    self.normal:reset(block)
  end
  local last = self.before_growth
  if last then
    last.blocks = last.blocks + 1
    self.before_growth = last.blocks <= 3 and last or nil
  end
  local changed, may_grow = self.normal:assess(block, self.size, self.saturated, self.ceiling ~= nil)
  local hinted = self.normal:has_hints() and s.time - self.searched > self.patience
  if changed or hinted and not self.saturated and self:has_captive_callers(block) then
    self:react_to_change(block, self.saturated)
  else
    self:follow_demand(s, block, self.saturated, may_grow)
  end
end

-- Returns a size and a reason while it is trying one out.
function Adaptive:step(s)
  self.block:add(s)
  local trouble = self:trouble(s)
  if trouble then
    self.search, self.reason = nil, trouble
    self.normal:forget_signs()
    -- A long silence may only be slow work, which the next block will then show.
    self.block = self.silence > 0 and self.block or meter()
    return
  end
  self.normal:watch_peers()
  if not self.search and is_complete(self.block) then
    local block = self.block
    self.block = meter()
    self:take_block(s, block)
  end
  if not self.search and self.recheck > 0 then
    self:recheck_if_due(s)
  end
  if self.search then
    self.block = meter()
    return self:continue_search(s)
  end
end

local function new_state(o, s)
  return setmetatable({
    shrink_after = o.shrink_after,
    recheck = o.recheck,
    size = s.max,
    reason = "starting size",
    block = meter(),
    peak = demand.recent_peak(o.shrink_after, s.max),
    hold = 0,
    silence = 0,
    normal = new_baseline(),
    patience = 3,
    searched = s.time,
  }, Adaptive)
end

local function completed(s)
  if s.concurrency then
    return s
  end
  -- It was written by hand, and may leave out whatever is zero.
  local filled = options.copy(s)
  for key in ("time utilization throughput arrival_rate hold_mean hold_p50 wait_p50"):gmatch("%S+") do
    filled[key] = s[key] or 0
  end
  for key in ("waiting connecting opened connect_errors errors timeouts rejected"):gmatch("%S+") do
    filled[key] = s[key] or 0
  end
  filled.interval, filled.total, filled.concurrency =
    s.interval or 1, s.total or s.max, filled.utilization * s.max
  return filled
end

---@param given? { min?: integer, max?: integer, shrink_after?: number|string, recheck?: number|string }
---@return cistern.Policy
return function(given)
  local o = options.check("policy.adaptive", given or {}, OPTIONS, { shrink_after = 10, recheck = 64 })
  local state, last_run

  local function policy(s)
    s = completed(s)
    -- After a time in which another policy had the pool, what it knew is out of date.
    if not state or abs(s.time - s.interval - last_run) > 5 + s.interval then
      state = new_state(o, s)
    end
    last_run = s.time
    local warm, lowest, highest = options.range(o, s)
    state.size = options.clamp(state.size, lowest, highest)
    if s.server then
      local room = floor(s.server * SERVER_SHARE / (s.fleet and max(s.fleet.members, 1) or 1))
      highest = options.clamp(s.total + room, state.size, highest)
    end
    state.lowest, state.highest = lowest, highest

    local size, reason
    if s.interval > 0 then
      size, reason = state:step(s)
    end
    return { min = warm, max = size or state.size, reason = reason or state.reason }
  end
  options.bounds[policy] = o
  return policy
end
