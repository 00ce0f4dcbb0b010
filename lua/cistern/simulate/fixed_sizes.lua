-- Chooses the fixed sizes that a policy is compared with.

local exceptions = require "cistern.base.exceptions"
local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"
local tables = require "cistern.base.tables"
local traffic = require "cistern.simulate.traffic"

local try = exceptions.try

local fixed_sizes = {}

local LEAD, TRAIL = 300, 120 -- seconds replayed around the hardest moment
local EXCERPT_REQUESTS = 3e6
local MIXED_REQUESTS = 3e5 -- fewer, since mixed work needs more replays
local SUSTAINED = 0.998 -- at exactly full load, a random queue grows without bound

local function throughput(setting, size)
  local total = math.min(
    size * setting.processes,
    setting.budget or math.huge,
    setting.model.max_connections or math.huge
  )
  return total / model.hold(setting.model, total)
end

-- Treats the traffic as a fluid. Returns the index of the span that ends with the longest queue, and that queue.
local function hardest_span(spans, capacity)
  local queue, longest, hardest = 0, 0, 1
  for i, span in ipairs(spans) do
    queue = math.max(queue + (span.rate - capacity) * span.duration, 0)
    if queue > longest or (longest == 0 and span.rate > spans[hardest].rate) then
      longest, hardest = queue, i
    end
  end
  return hardest, longest
end

local function excerpt_around(setting, span, most_requests)
  local trace, moment = setting.trace, span.offset + span.duration
  local shrink = math.min(most_requests / (trace.peak * (LEAD + TRAIL)), 1)
  local from = math.max(moment - math.max(LEAD * shrink, 0.001), 0)
  return traffic.excerpt(setting, from, math.min(moment + TRAIL * shrink, trace.duration))
end

-- The traffic as requests of the model's own length, which would keep as many connections busy.
local function load_of(setting)
  local lists, weights = {}, {}
  for i, kind in ipairs(runs.kinds(setting)) do
    lists[i], weights[i] = kind.spans, kind.hold and kind.hold / model.hold(setting.model, 1) or 1
  end
  return traffic.replace(setting.trace, traffic.sum(lists, weights))
end

---@param size integer
---@return cistern.simulate.Pool
function fixed_sizes.pool(size)
  return { name = ("fixed %d"):format(size), kind = "fixed", min = size, max = size }
end

local function failures(excerpt, size)
  local outcome = try(runs.all(excerpt, { fixed_sizes.pool(size) }))[1]
  return outcome.requests - outcome.served
end

local function for_one_kind(setting, acquire_timeout)
  local best, spans = 1, setting.trace.spans
  for size = 1, runs.limit(setting.options) do
    local capacity = throughput(setting, size)
    if size == 1 or capacity > throughput(setting, best) * (1 + 1e-9) then
      best = size
      local hardest, queue = hardest_span(spans, capacity * SUSTAINED)
      local may_carry = queue <= capacity * acquire_timeout
      if may_carry and failures(excerpt_around(setting, spans[hardest], EXCERPT_REQUESTS), size) == 0 then
        return size, true
      end
    end
  end
  return best, false
end

-- No formula knows what rows, rules and stalls do, so this replays sizes that double, and then halves the gap
-- below the first that is about as good as the best.
local function for_mixed_work(setting)
  local excerpt = tables.copy(setting)
  excerpt.progress = nil
  if setting.trace.requests > MIXED_REQUESTS then
    local load = load_of(setting)
    local hardest = hardest_span(load.spans, (load.requests / load.duration + load.peak) / 2)
    excerpt = excerpt_around(setting, load.spans[hardest], MIXED_REQUESTS)
  end
  local limit, tried, fewest = runs.limit(setting.options), {}, math.huge
  repeat
    local size = math.min(#tried > 0 and tried[#tried].size * 2 or 1, limit)
    tried[#tried + 1] = { size = size, failures = failures(excerpt, size) }
    fewest = math.min(fewest, tried[#tried].failures)
  until fewest == 0 or size == limit

  local allowed, first = fewest * 1.02 + math.sqrt(fewest), 1
  while tried[first].failures > allowed do
    first = first + 1
  end
  local too_small, best = first > 1 and tried[first - 1].size or 0, tried[first]
  while best.size - too_small > 1 do
    local size = math.floor((too_small + best.size) / 2)
    local count = failures(excerpt, size)
    if count <= allowed then
      best = { size = size, failures = count }
    else
      too_small = size
    end
  end
  return best.size, best.failures == 0
end

---The smallest size, for each process, that refuses nothing in the hardest minutes of the trace.
---If none up to `limit` does, it is the smallest that serves about as many as any.
---@param setting cistern.simulate.Setting
---@param acquire_timeout number
---@return integer size
---@return boolean carries
function fixed_sizes.for_peak(setting, acquire_timeout)
  if setting.kinds or next(setting.locks or {}) or next(setting.slowdowns or {}) then
    return for_mixed_work(setting)
  end
  return for_one_kind(setting, acquire_timeout)
end

---The smallest size, up to `ceiling`, that would carry the trace's mean rate.
---@param setting cistern.simulate.Setting
---@param ceiling integer
---@return integer
function fixed_sizes.for_mean(setting, ceiling)
  local size, rate = 1, load_of(setting).requests / setting.trace.duration
  while size < ceiling and throughput(setting, size) <= rate do
    size = size + 1
  end
  return size
end

return fixed_sizes
