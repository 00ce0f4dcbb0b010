-- Chooses the fixed sizes that a policy is compared with.

local exceptions = require "cistern.base.exceptions"
local model = require "cistern.simulate.model"
local runs = require "cistern.simulate.runs"

local try = exceptions.try

local fixed_sizes = {}

local LEAD, TRAIL = 300, 120 -- seconds replayed around the hardest moment
local EXCERPT_REQUESTS = 3e6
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

local function excerpt_around(trace, index)
  local moment = trace.spans[index].offset + trace.spans[index].duration
  local shrink = math.min(EXCERPT_REQUESTS / (trace.peak * (LEAD + TRAIL)), 1)
  local from, to, excerpt = moment - LEAD * shrink, moment + TRAIL * shrink, {}
  for _, span in ipairs(trace.spans) do
    local duration = math.min(span.offset + span.duration, to) - math.max(span.offset, from)
    if duration >= 0.001 then
      excerpt[#excerpt + 1] = { duration = duration, rate = span.rate }
    end
  end
  return excerpt
end

---@param size integer
---@return cistern.simulate.Pool
function fixed_sizes.pool(size)
  return { name = ("fixed %d"):format(size), kind = "fixed", min = size, max = size }
end

---The smallest size, for each process, that refuses nothing in the hardest minutes of the trace.
---If none up to `limit` does, it is the size with the best throughput.
---@param setting cistern.simulate.Setting
---@param acquire_timeout number
---@return integer size
---@return boolean carries
function fixed_sizes.for_peak(setting, acquire_timeout)
  local best = 1
  for size = 1, runs.limit(setting.options) do
    local capacity = throughput(setting, size)
    if size == 1 or capacity > throughput(setting, best) * (1 + 1e-9) then
      best = size
      local hardest, queue = hardest_span(setting.trace.spans, capacity * SUSTAINED)
      if queue <= capacity * acquire_timeout then
        local excerpt = excerpt_around(setting.trace, hardest)
        local outcome = try(runs.all(setting, { fixed_sizes.pool(size) }, excerpt))[1]
        if outcome.served == outcome.requests then
          return size, true
        end
      end
    end
  end
  return best, false
end

---The smallest size, up to `ceiling`, that would carry the trace's mean rate.
---@param setting cistern.simulate.Setting
---@param ceiling integer
---@return integer
function fixed_sizes.for_mean(setting, ceiling)
  local size = 1
  while size < ceiling and throughput(setting, size) <= setting.trace.requests / setting.trace.duration do
    size = size + 1
  end
  return size
end

return fixed_sizes
