-- Builds a trace's spans, and fills the gaps between its points.
local clocks = require "cistern.trace.clocks"
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"

local throw, place = exceptions.throw, points.place

local spans = {}

---@param start number
---@param step number
---@param dated boolean
---@return cistern.Trace empty
function spans.new(start, step, dated)
  local trace = { start = start, dated = dated, step = step, spans = {}, notes = {} }
  trace.duration, trace.requests, trace.peak, trace.peak_offset = 0, 0, 0, 0
  return trace
end

---@param trace cistern.Trace
---@param duration number
---@param rate number
function spans.add(trace, duration, rate)
  trace.spans[#trace.spans + 1] = { offset = trace.duration, duration = duration, rate = rate }
  if rate > trace.peak then
    trace.peak, trace.peak_offset = rate, trace.duration
  end
  trace.duration = trace.duration + duration
  trace.requests = trace.requests + rate * duration
end

local function check_gap(trace, point, following, missing, reading, gaps)
  if not gaps and reading.unplaced and clocks.may_have_skipped(point.time + trace.step, following.time) then
    local message = "%s: an hour is missing after %s, on a night when clocks go forward; pass --timezone with "
      .. "the file's zone, or --timezone UTC if they did not"
    throw(message, place(following), place(point))
  elseif missing > points.SHORT_GAP and not (gaps or reading.gaps) then
    local message = "%s: %.0f rows are missing between this one and %s; pass --gaps zero if there was "
      .. "no traffic, or --gaps interpolate if it was not recorded"
    throw(message, place(following), missing, place(point))
  elseif #trace.spans + missing > points.MAX_ROWS then
    throw("%s: the gap after it makes more than %d rows", place(point), points.MAX_ROWS)
  end
end

---@param series cistern.trace.Series with its points in order
---@param reading cistern.trace.Reading
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.Trace
function spans.of(series, reading, options, note)
  local all, gaps = series.points, options.gaps or reading.gaps
  for _, point in ipairs(all) do
    point.value = point.value or (options.gaps == "zero" and 0 or nil)
  end
  local known = points.known(all)
  if #known < (reading.step and 1 or 2) then
    throw("%s: a trace needs at least two rows with a time and a count", all[1] and place(all[1]) or "line 1")
  elseif known[1] ~= all[1] or known[#known] ~= all[#all] then
    note("rows with no count before %s and after %s were left out", place(known[1]), place(known[#known]))
  end

  local trace = spans.new(known[1].time, reading.step or points.usual_step { series } or 0, reading.dated)
  local filled, first_gap = 0, nil
  for i, point in ipairs(known) do
    local following = known[i + 1]
    local length = following and following.time - point.time or trace.step
    local missing = math.max(math.floor(length / trace.step + 0.5) - 1, 0)
    if missing > 0 then
      check_gap(trace, point, following, missing, reading, options.gaps)
      filled, first_gap = filled + missing, first_gap or point
    end
    local duration = length / (missing + 1)
    spans.add(trace, duration, point.value / (series.per or duration))
    for k = 1, missing do
      local value = point.value + (following.value - point.value) * k / (missing + 1)
      spans.add(trace, duration, gaps == "zero" and 0 or value / (series.per or duration))
    end
  end
  if first_gap and not gaps then
    local text =
      "missing rows were interpolated (%d, the first after %s); --gaps zero reads them as no traffic"
    note(text, filled, place(first_gap))
  elseif first_gap and not options.gaps then
    note("missing rows were read as no traffic (%d, the first after %s)", filled, place(first_gap))
  end
  return trace
end

return spans
