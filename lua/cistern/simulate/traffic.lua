-- Arithmetic on traffic: lists of spans that follow each other, each with a `duration` and a `rate`.
-- Nothing here changes a list that it is given, so kinds can share one.

local tables = require "cistern.base.tables"

local traffic = {}

---@alias cistern.simulate.Spans {duration: number, rate: number, offset: number?}[]

local SHORTEST = 0.001 -- of a span, in seconds

---@param spans cistern.simulate.Spans
---@return number requests
---@return number duration
function traffic.total(spans)
  local requests, duration = 0, 0
  for _, span in ipairs(spans) do
    requests, duration = requests + span.rate * span.duration, duration + span.duration
  end
  return requests, duration
end

---@param spans cistern.simulate.Spans
---@param factor number
---@return cistern.simulate.Spans
function traffic.scaled(spans, factor)
  return tables.map(spans, function(span)
    return { offset = span.offset, duration = span.duration, rate = span.rate * factor }
  end)
end

---What lies between two times. Where they pass either end, there are no requests.
---@param spans cistern.simulate.Spans
---@param from number
---@param to number
---@return cistern.simulate.Spans
function traffic.between(spans, from, to)
  local part, reached, time = {}, from, 0
  local function add(up_to, rate)
    up_to = math.min(up_to, to)
    if up_to - reached >= SHORTEST * 0.999 then
      part[#part + 1], reached = { duration = up_to - reached, rate = rate }, up_to
    end
  end
  add(0, 0)
  for _, span in ipairs(spans) do
    time = time + span.duration
    add(time, span.rate)
  end
  add(to, 0)
  return part
end

---The same times as `spans` has, up to `to`, with no requests before `from`.
---@param spans cistern.simulate.Spans
---@param from number
---@param to number
---@return cistern.simulate.Spans
function traffic.only(spans, from, to)
  return traffic.between(traffic.between(spans, from, to), -from, to - from)
end

---A span of the sum ends wherever one of any list does.
---@param lists cistern.simulate.Spans[]
---@param weights? number[] one for each list
---@return cistern.TraceSpan[]
function traffic.sum(lists, weights)
  -- By the millisecond: how the rate changes then, and how the number of lists that have traffic does.
  local changes, starts = { [0] = 0 }, { [0] = 0 }
  for i, spans in ipairs(lists) do
    local weight, time, rate = weights and weights[i] or 1, 0, 0
    for k = 1, #spans + 1 do
      local span, tick = spans[k], math.floor(time / SHORTEST + 0.5)
      local following = span and span.rate * weight or 0
      changes[tick] = (changes[tick] or 0) + following - rate
      starts[tick] = (starts[tick] or 0) + (following > 0 and 1 or 0) - (rate > 0 and 1 or 0)
      time, rate = time + (span and span.duration or 0), following
    end
  end
  local ticks, sum, rate, active = tables.keys(changes), {}, 0, 0
  for i = 1, #ticks - 1 do
    active = active + starts[ticks[i]]
    rate = active > 0 and math.max(rate + changes[ticks[i]], 0) or 0
    sum[i] = { offset = ticks[i] / 1000, duration = (ticks[i + 1] - ticks[i]) / 1000, rate = rate }
  end
  return sum
end

---A copy of the trace with other traffic.
---@param trace table
---@param spans cistern.TraceSpan[]
---@return cistern.Trace
function traffic.replace(trace, spans)
  local result = tables.merge(trace, { spans = spans, peak = 0, peak_offset = 0 })
  result.requests, result.duration = traffic.total(spans)
  for _, span in ipairs(spans) do
    if span.rate > result.peak * (1 + 1e-9) then -- a sum's equal rates differ by their rounding
      result.peak, result.peak_offset = span.rate, span.offset
    end
  end
  return result
end

---A copy of the trace, with the traffic of these kinds together.
---@param trace table
---@param kinds cistern.simulate.Kind[] each with its own `spans`
---@return cistern.Trace
function traffic.of_kinds(trace, kinds)
  return traffic.replace(
    trace,
    traffic.sum(tables.map(kinds, function(kind)
      return kind.spans
    end))
  )
end

---Multiplies a setting's traffic, that of each kind included.
---@param setting cistern.simulate.Setting
---@param factor number
function traffic.scale(setting, factor)
  local trace = setting.trace
  setting.trace = tables.merge(trace, {
    spans = traffic.scaled(trace.spans, factor),
    requests = trace.requests * factor,
    peak = trace.peak * factor,
  })
  setting.kinds = setting.kinds
    and tables.map(setting.kinds, function(kind)
      return tables.merge(kind, { spans = kind.spans and traffic.scaled(kind.spans, factor) })
    end)
end

local function incidents_between(incidents, from, to)
  local part = {}
  for _, incident in ipairs(incidents or {}) do
    local at = math.max(incident.at, from)
    local duration = math.min(incident.at + incident.duration, to) - at
    part[#part + 1] = duration >= SHORTEST and tables.merge(incident, { at = at - from, duration = duration })
      or nil
  end
  return part
end

---The part of a setting between two times, with its locks and slowdowns.
---@param setting cistern.simulate.Setting
---@param from number
---@param to number
---@return cistern.simulate.Setting
function traffic.excerpt(setting, from, to)
  local excerpt = tables.merge(setting, {
    trace = traffic.replace(setting.trace, traffic.sum { traffic.between(setting.trace.spans, from, to) }),
    kinds = setting.kinds and tables.map(setting.kinds, function(kind)
      return tables.merge(kind, { spans = kind.spans and traffic.between(kind.spans, from, to) })
    end),
    locks = incidents_between(setting.locks, from, to),
    slowdowns = incidents_between(setting.slowdowns, from, to),
  })
  excerpt.trace.start, excerpt.progress = setting.trace.start + from, nil
  return excerpt
end

return traffic
