-- policy.adaptive: the smallest size that gives the best throughput.
--
-- While the database keeps up, which shows as a steady hold time, the size just follows demand. When the hold
-- time moves and callers are waiting, only an experiment can tell whether more connections would help or
-- harm, so a search runs (search.lua). What it finds stands until the work changes again.
local demand = require "cistern.policy.demand"
local host = require "cistern.policy.host"
local meter = require "cistern.policy.meter"
local new_baseline = require "cistern.policy.baseline"
local new_curves = require "cistern.policy.curves"
local new_search = require "cistern.policy.search"
local options = require "cistern.policy.options"
local sizing = require "cistern.policy.sizing"
local tables = require "cistern.base.tables"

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
  size = sizing.clamp(size, self.lowest, self.highest)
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

function Adaptive:start_search(s, block, start)
  start.size, start.measured, start.captive = self.size, block, not self.saturated
  start.curves, start.baseline, start.reason = self.curves, self.normal, start.reason or self.reason
  self.search, self.started, self.clean = new_search(start, s), start, nil
end

function Adaptive:continue_search(s)
  local search = self.search
  local size = search:step(s, self.lowest, self.highest)
  self.size, self.reason = search.size, search.reason
  if search.done then
    local started = self.started
    local upheld = abs(log(search.size / started.size)) < log(1.5)
    if upheld and started.surprise then
      self.normal:excuse(started.surprise)
    end
    self.patience = upheld and self.converged and min(self.patience * 2, 60) or 3
    self.ceiling, self.converged = search.capped and search.size or nil, true
    self.search, self.searched, self.block, self.busy = nil, s.time, meter(), nil
    self.peak = demand.recent_peak(self.shrink_after, self.size)
    self.normal:reset(search.last)
  elseif size ~= self.size then
    return size, ("trying %d connections against %d"):format(size, self.size)
  end
end

-- Whether the size can matter to throughput: callers queue for the pool, or are all inside the database.
-- Connections that are merely kept on long leases do not count.
function Adaptive:is_loaded(s, block)
  return self.saturated
    or block:concurrency() >= max(3.5, self.lowest * 1.5)
      and s.hold_mean > block:hold() / 2
      and self.normal:has_captive_callers(block)
end

-- Growth that follows demand is an experiment too.
function Adaptive:learn_from_growth(block)
  if not self.saturated or self.converged then
    self.clean = nil
  elseif not block.opening then
    local from, to, gain = block:since(self.clean or block)
    if from and abs(to - from) > 0.2 then
      self.curves:learn(from, to, gain, self.normal:noise(block) * 1.5)
    end
    self.clean = block
  end
end

-- The further hold time is from what the curves would explain, the less they are trusted.
function Adaptive:react_to_change(s, block, least_doubt)
  local surprise = abs(log(block:hold()) - self.normal.hold)
  if not self.loaded then
    self.curves:doubt(surprise)
    self.ceiling, self.converged = nil, false
    return self.normal:reset(block)
  end
  local from, to, gain = block:since(self.normal.block)
  if from and abs(to - from) > 0.2 then
    surprise = abs(gain - self.curves:expect(from, to))
  end
  self.curves:doubt(max(surprise, least_doubt))
  local collapsed = block:hold() > 0.25 and block:throughput() < self.normal.block:throughput() / 2
  self:start_search(s, block, {
    surprise = self.converged and surprise or nil,
    stride = surprise > log(2) and 4 or 2,
    first = collapsed and max(ceil(min(self.size, block:concurrency()) / 4), self.lowest) or nil,
    reason = ("hold time moved to %.3g ms"):format(block:hold() * 1000),
  })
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
      min(sizing.clamp(offered, size * 2, size * 4), ceiling),
      "callers wait, and hold time is steady"
    )
    self.converged = self.converged and self.size == size
  elseif may_grow and size < self.busy + 0.75 * sqrt(self.busy) and size < ceiling then
    self:resize(min(needed, ceiling), "%.1f connections are busy", self.busy)
  elseif peak <= size * 0.75 or peak <= self.lowest and self.busy < 0.25 * size then
    self.ceiling, self.converged = nil, false
    self:resize(ceil(peak), "only %.1f connections are busy", self.busy)
  end
end

-- Capacity can change while hold time does not. So the size is checked now and then in any case, which all
-- processes do at the same moment of the wall clock, and in the same direction.
function Adaptive:recheck_if_due(s)
  local turn = floor((s.time + s.interval / 2) / self.recheck)
  local due = self.turn and turn ~= self.turn and s.time - self.searched > self.recheck / 4
  self.turn = turn
  if due and self.loaded and (self.converged or self.ceiling) then
    self.curves:doubt(0.2)
    self:start_search(s, self.normal.block, { routine = turn % 2 == 0 and 1 or -1, stride = 1.4 })
  end
end

function Adaptive:take_block(s, block)
  if block.done == 0 then
    self.loaded = false
    return self:follow_demand(s, block, false, false)
  end
  self.hold = block:hold()
  self.saturated = block:pressed() and s.utilization * s.max >= self.size * FULL
  if not self.normal.block then
    return self.normal:reset(block)
  end
  local changed, may_grow = self.normal:assess(block, self.size, self.saturated, self.converged)
  self.loaded = self:is_loaded(s, block)
  self:learn_from_growth(block)
  local cannot_grow = not self.saturated or self.size >= min(self.ceiling or math.huge, self.highest)
  if changed then
    self:react_to_change(s, block, 0.05)
  elseif
    self.loaded
    and self.converged
    and self.normal:has_hints()
    and s.time - self.searched > self.patience
  then
    self:react_to_change(s, block, 0.2)
  elseif self.loaded and not self.converged and cannot_grow and not block.opening then
    self:start_search(s, block, { stride = 2 })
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
  self.normal:count_peers_if_due()
  if not self.converged and self.block:pressed() then
    host.count_peers()
  end
  if self.search then
    self.block = meter()
    return self:continue_search(s)
  end
  if is_complete(self.block) then
    local block = self.block
    self.block = meter()
    self:take_block(s, block)
  end
  if not self.search and self.recheck > 0 then
    self:recheck_if_due(s)
  end
  if self.search then
    host.count_peers()
    return self.search.running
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
    curves = new_curves(),
    converged = false,
    patience = 3,
    searched = s.time,
  }, Adaptive)
end

local ZERO_BY_DEFAULT = [[time utilization throughput arrival_rate hold_mean hold_p50 wait_p50
  waiting connecting opened connect_errors errors timeouts rejected]]

local function completed(s)
  if s.concurrency then
    return s
  end
  -- It was written by hand, and may leave out whatever is zero.
  local filled = tables.copy(s)
  for key in ZERO_BY_DEFAULT:gmatch("%S+") do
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
    local warm, lowest, highest = sizing.range(o, s)
    state.size = sizing.clamp(state.size, lowest, highest)
    if state.search then
      state.search:confine(lowest, highest)
    end
    if s.server then
      local room = floor(s.server * SERVER_SHARE / (s.fleet and max(s.fleet.members, 1) or 1))
      highest = sizing.clamp(s.total + room, state.size, highest)
    end
    state.lowest, state.highest = lowest, highest

    local size, reason
    if s.interval > 0 then
      size, reason = state:step(s)
    end
    return { min = warm, max = size or state.size, reason = reason or state.reason }
  end
  sizing.bounds[policy] = o
  return policy
end
