-- policy.calendar: other settings, or another policy, during windows of time.
--
-- A decision is built in layers: the configured settings, the default, the open window, any warm-up or cool-down,
-- which can only raise the sizes, and last the caps of the policies that ran. So what a window set reverts when its
-- layer goes.
local new_agenda = require "cistern.policy.agenda"
local caps = require "cistern.policy.caps"
local host = require "cistern.policy.host"
local options = require "cistern.policy.options"
local schema = require "cistern.base.schema"
local sizing = require "cistern.policy.sizing"
local tables = require "cistern.base.tables"
local window = require "cistern.policy.window"
local zone = require "cistern.base.zone"

local WHAT = "policy.calendar"

-- A warm-up has opened everything by this part of its length, which leaves time for slow connects.
local WARM_BY = 0.8
local RAMP_STEPS = 32
-- The connections for a window's peak are many, so they are opened only in the last of its warm-up. A window often
-- starts a little before its rush, so they stay open for a while.
local PEAK_BEFORE, PEAK_AFTER = 30, 15 * 60

local timezone = schema.of_type("string", "a string", zone.find)

local function checked_table(kinds)
  return function(name, value)
    return options.check(WHAT .. ": " .. name, value, kinds)
  end
end

local function budget(name, value)
  return checked_table { total = options.size }(name, type(value) == "number" and { total = value } or value)
end

local function as_decided(name, value)
  local problem = host.check_decision { [name] = value }
  if problem then
    return nil, (problem:gsub("^bad decision: ", ""))
  end
  return value
end

-- The pool knows which options can be off, and their bounds. It would otherwise say so only as the window opens.
local function pool_option(read)
  return function(name, value)
    local checked, problem = schema.unless(false, read)(name, value)
    if problem then
      return nil, problem
    end
    return as_decided(name, checked)
  end
end

local SETTINGS = {
  clients = as_decided,
  replicas = as_decided,
  budget = budget,
  workers = checked_table { min = options.count, max = options.size },
}
for name, option in pairs(host.pool_options()) do
  if option.policy_sets and not name:find(".", 1, true) then
    local count = option.least > 0 and options.size or options.count
    SETTINGS[name] = pool_option(option.kind == "duration" and options.duration or count)
  end
end

local WINDOW = tables.copy(SETTINGS)
WINDOW.name, WINDOW.use, WINDOW.timezone = schema.string, options.policy, timezone
WINDOW.from, WINDOW.to, WINDOW.days, WINDOW.weekday =
  window.moment, window.moment, window.days, window.weekday
WINDOW.warm_up, WINDOW.cool_down = options.duration, options.duration

local function default(name, value)
  if type(value) ~= "table" then
    return options.policy(name, value)
  end
  return checked_table(SETTINGS)(name, value)
end

local CALENDAR =
  { timezone = timezone, default = default, warm_up = options.duration, cool_down = options.duration }

local function read_window(given, position, calendar)
  local name = type(given) == "table" and type(given.name) == "string" and given.name or "window " .. position
  local what = ("%s: %s"):format(WHAT, name == "window " .. position and name or ('window "%s"'):format(name))
  local w = options.check(what, given, WINDOW, {
    name = name,
    timezone = calendar.timezone,
    warm_up = calendar.warm_up,
    cool_down = calendar.cool_down,
  })
  local problem = window.check(w)
  if problem then
    options.refuse(what, "%s", problem)
  end
  w.rarity = window.rarity(w)
  w.replaces_default = (w.use or w.min and w.max) and true or false
  w.ahead, w.behind = {}, {}
  return w
end

-- An occurrence stays the answer until it ends, so it is looked up once.
local function occurrence(w, cache, time)
  if not (cache.asked and cache.asked <= time and (not cache.found or time < cache.found.to)) then
    cache.asked, cache.found = time, window.occurrence(w, time)
  end
  return cache.found
end

-- How far up a ramp of this length is, with this long left.
local function warmth(left, length)
  return sizing.clamp((length - left) / (length * WARM_BY), 0, 1)
end

-- Returns the open window that wins, and the ramps: each has a window and how far up it is, from 0 to 1.
local function survey(agenda, time)
  local open, ramps = nil, {}
  local next_start = agenda(time, function(w)
    local ahead = occurrence(w, w.ahead, time)
    local behind = w.cool_down > 0 and occurrence(w, w.behind, time - w.cool_down)
    if ahead and ahead.from <= time then
      open = open and open.rarity >= w.rarity and open or w
      host.wake_in(ahead.to - time)
    elseif ahead and ahead.from - w.warm_up <= time then
      local left, last_part = ahead.from - time, math.min(w.warm_up, PEAK_BEFORE)
      ramps[#ramps + 1] = {
        window = w,
        height = warmth(left, w.warm_up),
        peak_height = warmth(left, last_part),
        warming = true,
      }
      host.wake_in(math.min(left, w.warm_up / RAMP_STEPS, math.max(left - last_part, last_part / RAMP_STEPS)))
    end
    local start = ahead and ahead.from - w.warm_up or math.huge
    if behind and behind.to <= time then
      ramps[#ramps + 1] = { window = w, height = 1 - (time - behind.to) / w.cool_down }
      host.wake_in(w.cool_down / RAMP_STEPS)
      host.wake_in(start - time)
      return time
    end
    return start
  end)
  host.wake_in(next_start - time)
  return open, ramps
end

-- The sizes of a later layer win, so they push the other size out of their way.
local function overlay(decision, layer, keys)
  for key in pairs(keys or layer) do
    if layer[key] ~= nil then
      decision[key] = layer[key]
    end
  end
  if type(decision.min) == "number" and type(decision.max) == "number" and decision.min > decision.max then
    decision.min, decision.max = layer.min or decision.max, layer.max or decision.min
  end
end

-- Runs an inner policy, and adds its decision to those it has `held`, since what it omits stays. If another
-- layer has moved the pool away from `sizes`, it is shown those, so that it does not build on that layer's. Its
-- caps go into `wanted`.
local function consult(policy, s, held, wanted, sizes)
  if sizes then
    local busy = (s.utilization or 0) * s.max
    s = setmetatable(tables.copy(s), getmetatable(s)) -- by which `cistern check` watches it
    s.min, s.max, s.utilization = sizes.min, sizes.max, math.min(1, busy / sizes.max)
  end
  local decision = policy(s)
  if decision and type(decision) ~= "table" then
    options.refuse(WHAT, "a policy returns a table or nothing, not %s", schema.show(decision))
  end
  local layer = tables.copy(decision or {})
  layer.clients = caps.remove(layer.clients, wanted)
  overlay(held, layer)
end

-- All the connections that a window's ready-made policy may use.
local function peak_size(w, s)
  local bounds = w.use and sizing.bounds[w.use]
  local size = bounds and (bounds.max or w.max or s.limit)
  return size and sizing.clamp(size, w.min, w.max)
end

-- The sizes at which a window opens.
local function opening_sizes(w, s)
  local bounds = w.use and sizing.bounds[w.use]
  local sizes = bounds and { min = bounds.min, max = bounds.min } or {}
  if w.use and not bounds and not w.min then
    consult(w.use, s, sizes, {})
  end
  return { min = w.min or sizes.min, max = w.use and sizes.max or not w.use and w.max or nil }
end

local function apply_ramps(decision, ramps, s)
  local min, max = decision.min, decision.max
  for _, ramp in ipairs(ramps) do
    local w = ramp.window
    local top = not ramp.warming and w.last_sizes or opening_sizes(w, s)
    local ramp_min = math.ceil(min + ((top.min or min) - min) * ramp.height)
    if ramp.warming then
      ramp_min = math.ceil(ramp_min + ((peak_size(w, s) or ramp_min) - ramp_min) * ramp.peak_height)
    end
    local ramp_max = math.ceil(max + ((top.max or max) - max) * ramp.height)
    if ramp_min > decision.min or ramp_max > decision.max then
      decision.min = math.max(decision.min, ramp_min)
      decision.max = math.max(decision.max, ramp_max, ramp_min)
      decision.reason = (ramp.warming and "warming up for " or "cooling down after ") .. w.name
    end
  end
end

local function apply_window(decision, w, s, held, wanted)
  local reason
  overlay(decision, w, SETTINGS)
  if w.use then
    consult(w.use, s, held, wanted)
    overlay(decision, held)
    overlay(decision, w, { idle_timeout = true })
    -- Beside a policy, the window's own sizes are its bounds.
    local is_warm = w.warm_up > 0 and s.time < w.ahead.found.from + PEAK_AFTER
    local least = is_warm and peak_size(w, s) or w.min
    reason = w.warm_size and least ~= w.warm_size and "the connections for its start may now go"
      or held.reason
    w.warm_size = is_warm and least
    decision.max = sizing.clamp(decision.max, least, w.max)
    decision.min = sizing.clamp(decision.min, least, decision.max)
  end
  decision.reason = reason and ("%s: %s"):format(w.name, reason) or w.name
  w.last_sizes = { min = decision.min, max = decision.max }
end

-- The sizes of one replica outrank those for all, so each is given its own.
local function restore_replicas(asked, s, configured)
  local sizes, own = {}, configured.replicas or {}
  for place, replica in ipairs(s.replicas or {}) do
    local size = tables.merge(tables.pick(configured, { "min", "max" }), own[place] or {})
    local wanted = tables.merge(tables.merge(asked["*"] or {}, asked[place] or {}), asked[replica.name] or {})
    size.max = wanted.max or math.max(size.max, wanted.min or 0)
    size.min = math.min(wanted.min or size.min, size.max)
    sizes[replica.name] = size
  end
  return sizes
end

-- Gives each setting that a layer ever touched a value, so that it reverts to the configured one.
local function restore(decision, touched, configured, s)
  if touched.replicas or decision.replicas then
    decision.replicas = restore_replicas(decision.replicas or {}, s, configured)
  end
  for key in pairs(SETTINGS) do
    touched[key] = touched[key] or decision[key] ~= nil
    if touched[key] and decision[key] == nil then
      -- A policy's client rules lie over the configured ones, so none at all is the way back.
      decision[key] = key == "clients" and {} or configured[key]
    end
  end
  if type(decision.workers) == "table" and configured.workers then
    local workers = tables.copy(configured.workers)
    overlay(workers, decision.workers)
    decision.workers = workers
  end
end

local function same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then
    return a == b
  end
  for key in pairs(b) do
    if a[key] == nil then
      return false
    end
  end
  for key, value in pairs(a) do
    if not same(value, b[key]) then
      return false
    end
  end
  return true
end

---@param given table `timezone`, `default`, `warm_up` and `cool_down`, then the windows
---@return cistern.Policy
return function(given)
  local defaults = { timezone = zone.find("UTC"), warm_up = 0, cool_down = 0 }
  local calendar = options.check(WHAT, given, CALENDAR, defaults, true)
  local windows = { default = calendar.default } ---@type cistern.Calendar
  for position, item in ipairs(options.items(WHAT, given)) do
    windows[position] = read_window(item, position, calendar)
  end
  host.announce(windows)

  local default_policy = type(calendar.default) == "function" and calendar.default
  local by_default = not default_policy and calendar.default or {}
  local by_window, touched, with_caps = {}, {}, caps.tracker()
  local was_open, ended, covered, last, has_decided
  local agenda = new_agenda(windows)

  function windows.policy(s)
    local configured = s.configured or s
    local open, ramps = survey(agenda, s.time)
    host.follow_window(open and open.name or "")
    local was_lost = has_decided and s.failed
    ended = was_open ~= open and was_open or was_lost and ended
    if open ~= was_open then
      by_window, was_open = {}, open
    end

    local decision, wanted = { min = configured.min, max = configured.max }, {}
    local is_replaced = open and open.replaces_default
    if default_policy and is_replaced then
      by_default.idle_timeout = nil -- it cannot take that back while it is not run
    end
    overlay(decision, by_default)
    if default_policy and not is_replaced then
      consult(default_policy, s, by_default, wanted, covered and decision or nil)
      overlay(decision, by_default)
    end
    local default_min, default_max = decision.min, decision.max
    if open then
      apply_window(decision, open, s, by_window, wanted)
    end
    apply_ramps(decision, ramps, s)
    covered = decision.min ~= default_min or decision.max ~= default_max
    restore(decision, touched, configured, s)
    decision.clients = with_caps(decision.clients, wanted, s)

    local reason = decision.reason
    decision.reason = nil
    local unchanged = same(decision, last or { min = s.min, max = s.max })
    last = tables.copy(decision)
    -- With nothing to say it decides nothing, so that policy.first can go on to another policy.
    has_decided = was_lost or not unchanged or open or ramps[1] or ended or next(by_default)
    if not has_decided then
      return nil
    end
    if ended and not (open or ramps[1]) then
      reason = ended.name .. " ended"
    end
    decision.reason = reason or "outside the calendar's windows"
    return decision
  end
  return windows.policy
end
