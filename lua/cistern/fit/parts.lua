-- Puts one fitted kind to the simulator: a part for its ordinary calls, and one for each number of hot rows.

local contention = require "cistern.fit.contention"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"

local parts = {}

local NEVER = 1e9 -- seconds
local MANY_KEYS = 1000000
local NOTICEABLE, NOTICEABLE_ON_ROWS = 0.08, 0.02 -- as a change of the hold

local function add_span(part, duration, rate)
  local last = part.spans[#part.spans]
  if last and last.rate == rate then
    last.duration = last.duration + duration
  elseif duration > 0 then
    part.spans[#part.spans + 1] = { duration = duration, rate = rate }
  end
end

local function add_traffic(part, reached, stretch, share)
  add_span(part, stretch.from - (reached[part] or 0), 0)
  for _, rate in ipairs(stretch.rates or { stretch.arrivals / stretch.seconds }) do
    add_span(part, stretch.rates and 1 or stretch.seconds, rate * share)
  end
  reached[part] = stretch.from + stretch.seconds
end

local function own_timeout(value)
  return value == false and NEVER or schema.is_within(value, 1e-6, NEVER) and value or nil
end

local function ordinary_part(kind, declared, pool_timeout)
  local keyed, arrivals = 0, 0
  for _, stretch in ipairs(kind.stretches) do
    keyed, arrivals = keyed + stretch.keyed, arrivals + stretch.arrivals
  end
  local part = {
    name = kind.name,
    work = kind.name,
    client = declared.client and kind.name or declared.named and "caller" or nil,
    numbers_clients = not declared.client and declared.named and true or nil,
    acquire_timeout = own_timeout(declared.acquire_timeout),
    query_timeout = own_timeout(declared.query_timeout),
    hold = kind.hold,
    variation = kind.variation,
    network = kind.hold * kind.outside,
    keys = MANY_KEYS,
    table = kind.name,
    passes_key = keyed > arrivals / 2,
    spans = {},
  }
  -- The simulator times a whole hold, where the pool times each statement of a lease.
  if
    kind.query_timeouts == 0 and kind.hold * (1 + 3 * kind.variation) > (part.query_timeout or pool_timeout)
  then
    part.query_timeout = NEVER
  end
  return part
end

local function hot_part(kind, ordinary, replay)
  local part = tables.merge(ordinary, { keys = replay.rows, passes_key = replay.by_key == true, spans = {} })
  local locked = not replay.by_key and kind.hold or kind.lock_time
  if locked then
    part.locks_row, part.hold = true, math.max(kind.hold, locked)
    part.network = math.max(ordinary.network, part.hold - locked)
    part.locked_network = part.network - (part.hold - locked)
  end
  return part
end

local function add_slowdown(slowdowns, kind, stretch, replay)
  if math.abs(math.log(replay.factor)) > (replay.rows and NOTICEABLE_ON_ROWS or NOTICEABLE) then
    local factor = math.min(math.max(replay.factor, 0.001), 1e6)
    slowdowns[#slowdowns + 1] =
      { at = stretch.from, duration = stretch.seconds, factor = factor, kinds = { kind.name } }
  end
end

---Adds the kind's parts, locks and slowdowns to a setting.
---@param setting cistern.fit.Setting
---@param kind cistern.fit.Kind
---@param declared table its declaration in the recording
---@param slowness fun(stretch: cistern.fit.Stretch): number the server's
function parts.add(setting, kind, declared, slowness)
  local ordinary = ordinary_part(kind, declared, tonumber(setting.options.query_timeout) or math.huge)
  local own, hot_parts, reached = { ordinary }, {}, {}
  local replay = { factor = 1, hot = 0 }
  for _, stretch in ipairs(kind.stretches) do
    if stretch.arrivals > 0 then
      replay = contention.replay(kind, stretch, slowness(stretch), setting.processes) or replay
      add_slowdown(setting.slowdowns, kind, stretch, replay)
      add_traffic(ordinary, reached, stretch, 1 - replay.hot)
    end
    if stretch.arrivals > 0 and replay.rows then
      local key = replay.rows * (replay.by_key and 1 or -1)
      if not hot_parts[key] then
        hot_parts[key] = hot_part(kind, ordinary, replay)
        own[#own + 1] = hot_parts[key]
      end
      add_traffic(hot_parts[key], reached, stretch, replay.hot)
    end
  end
  for _, part in ipairs(own) do
    add_span(part, setting.trace.duration - (reached[part] or 0), 0)
    setting.kinds[#setting.kinds + 1] = part
  end
  for _, stall in ipairs(kind.stalls) do
    local from = math.max(stall.from, 0)
    setting.locks[#setting.locks + 1] = { at = from, duration = stall.to - from, kinds = { kind.name } }
  end
end

return parts
