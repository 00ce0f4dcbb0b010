-- policy.adaptive: a plain pool with the same bounds, except where it can do better without harm.
--
-- `max` rests at the upper bound. Connections are saved by retiring idle ones early, while hardly any caller pays
-- for that with a wait. A kind of work that contends is capped (contention.lua).
local caps = require "cistern.policy.caps"
local new_contention = require "cistern.policy.contention"
local options = require "cistern.policy.options"
local sizing = require "cistern.policy.sizing"
local tables = require "cistern.base.tables"

local max, min = math.max, math.min

local OPTIONS = {
  min = options.count,
  max = options.size,
  shrink_after = options.duration,
  recheck = options.duration,
}

local MEMORY = 600 -- seconds, over which calls are counted
local ALLOWANCE_MEMORY = 3600 -- and over which they pay for trials, which are rare and dear
local STEP_CONNECTS = 3 -- connect times, for which callers wait when a step meets a pool that is cold

-- Shares of recent calls. Those that wait stay under the 1% that would move the p99, and those that are
-- refused under 0.1%.
local DELAYED_TO_RETIRE, DELAYED_TO_KEEP, MOST_REFUSED = 0.006, 0.008, 0.0004

local Adaptive = {}
Adaptive.__index = Adaptive

function Adaptive:count_calls(s)
  local kept = math.exp(-s.interval / MEMORY)
  self.calls = self.calls * kept + s.arrival_rate * s.interval
  self.delayed = self.delayed * kept + s.delayed + s.timeouts + s.rejected
  self.allowance.calls = self.allowance.calls * math.exp(-s.interval / ALLOWANCE_MEMORY)
    + s.arrival_rate * s.interval * MOST_REFUSED
  self.exhausted_at = self.was_at_max and s.total >= s.max and s.delayed > 0 and s.time or self.exhausted_at
  self.was_at_max = s.total >= s.max
  self.peak_rate = max(self.peak_rate * kept, s.arrival_rate)
end

-- A plain pool would still have its connections if the busiest recent moment came back. So they are retired only
-- if the callers who would then wait, and those who already have, are too few to matter. A pool that has
-- run out of connections has none to spare, and there the least delay can tip it into overload.
function Adaptive:can_retire(s)
  local ramp = s.connect_time * STEP_CONNECTS
  local would_refuse = ramp * 2 > (s.configured.acquire_timeout or math.huge)
  local at_risk = max(self.peak_rate * ramp, 1)
  return s.time > self.exhausted_at + MEMORY
    and self.delayed + at_risk < self.calls * (self.retiring and DELAYED_TO_KEEP or DELAYED_TO_RETIRE)
    and not (would_refuse and at_risk > self.calls * MOST_REFUSED)
end

-- A cap on a client would also hold back its healthy statements, which the pool by itself lets pass.
function Adaptive:watch(name, kind, s)
  if kind.mixed then
    return self:forget(name, "it does several kinds of work")
  end
  local watched = self.kinds[name]
    or caps.can_cap(name, s) and new_contention(name, self.recheck, self.allowance)
  if watched then
    watched:step(kind, s)
    self.changes[#self.changes + 1] = watched.cap ~= self.caps[name] and watched.reason or nil
    self.kinds[name], self.caps[name] = watched, watched.cap
  end
end

function Adaptive:forget(name, why)
  self.changes[#self.changes + 1] = self.caps[name] and ("%s: no cap, as %s"):format(name, why)
  self.kinds[name], self.caps[name] = nil, nil
end

function Adaptive:step(s)
  local trouble = s.down and "the database is down"
    or (s.paused or s.overridden) and "an operator is in control"
  local was_capped = next(self.caps)
  self:count_calls(s)
  for name in pairs(self.kinds) do
    if trouble or not s.kinds[name] then
      self:forget(name, trouble or "it has ended")
    end
  end
  for _, name in ipairs(trouble and {} or tables.keys(s.kinds)) do
    self:watch(name, s.kinds[name], s)
  end

  -- The connections that a cap leaves idle are needed the moment that it is lifted.
  local is_capped = was_capped or next(self.caps)
  local retiring = not is_capped and self:can_retire(s)
  if retiring ~= self.retiring and not is_capped then
    self.changes[#self.changes + 1] = retiring
        and "hardly anyone waits, so idle connections are retired early"
      or "callers have had to wait, so idle connections are kept"
  end
  self.retiring = retiring
end

local function new_state(o)
  return setmetatable({
    recheck = o.recheck,
    reason = "growing on demand",
    calls = 0,
    delayed = 0,
    allowance = { calls = 0 },
    peak_rate = 0,
    exhausted_at = -math.huge,
    retiring = false,
    kinds = {},
    caps = {},
  }, Adaptive)
end

---@param given? { min?: integer, max?: integer, shrink_after?: number|string, recheck?: number|string }
---@return cistern.Policy
return function(given)
  local o = options.check("policy.adaptive", given or {}, OPTIONS, { shrink_after = 2, recheck = 8 })
  local clients = caps.tracker()
  local state, last_run

  local function policy(s)
    local interval = s.interval or 0
    -- After a time in which another policy had the pool, what it knew is out of date.
    if not state or math.abs(s.time - interval - last_run) > 5 + interval then
      state = new_state(o)
    end
    last_run = s.time
    local warm, _, most = sizing.range(o, s)
    local is_moved = state.most and (warm ~= state.warm or most ~= state.most)
    local is_cut = not state.most and (most < (s.max or 0) or warm < (s.min or 0))
    -- The reason for each thing that this run changes.
    state.changes = { (is_moved or is_cut) and sizing.by_bounds(warm, most) or nil }
    state.warm, state.most = warm, most
    -- A sample that was written by hand may have only the sizes.
    if s.kinds and interval > 0 then
      state:step(s)
    end
    local idle_timeout = s.configured and s.configured.idle_timeout
    if state.retiring then
      idle_timeout = min(max(o.shrink_after, 0.001), idle_timeout or math.huge)
    end
    state.reason = state.changes[1] and table.concat(state.changes, "; ") or state.reason
    return {
      min = warm,
      max = most,
      idle_timeout = idle_timeout,
      clients = clients(nil, state.caps, s),
      reason = state.reason,
    }
  end
  sizing.bounds[policy] = o
  return policy
end
