-- A traffic trace: requests over time, read from a CSV file as monitoring tools and spreadsheets export it.

local csv = require "cistern.trace.csv"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local files = require "cistern.base.files"
local layout = require "cistern.trace.layout"
local numbers = require "cistern.trace.numbers"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local trace = {}

---@class cistern.TraceOptions
---@field column? string the count column's header, or its number from 1
---@field decimal? "point"|"comma"
---@field date_order? "dmy"|"mdy"|"ymd"
---@field gaps? "interpolate"|"zero" what missing rows mean. Without it, short gaps are interpolated
---@field per? number the values are rates per this many seconds, instead of counts per row
---@field to_utc? fun(wall: number): number places times that state no zone; they are UTC without it

---@class cistern.TraceSpan
---@field offset number seconds from the start of the trace
---@field duration number
---@field rate number requests a second

---@class cistern.Trace
---@field start number Unix time. A trace without dates starts on 1970-01-01
---@field dated boolean false if it has only times of day, or times from its start
---@field step number the usual seconds from one row to the next
---@field duration number
---@field requests number
---@field peak number the highest rate
---@field peak_offset number of the first span that has it
---@field spans cistern.TraceSpan[] in order, with no hole
---@field notes string[] what was assumed

local MAX_BYTES = 32 * 1024 * 1024
local MAX_ROWS = 500000
local SHORT_GAP = 10 -- rows
local DAY = dates.DAY

-- Returns the times and whether they have dates, or else the first row that cannot be read.
local function read_times(cells, order, to_utc)
  local list, days, dated, previous = {}, 0, nil, nil
  for i, text in ipairs(cells.times) do
    local time, kind = times.parse(text, order)
    if not time or (i > 1 and dated ~= (kind ~= "clock")) then
      return nil, nil, i
    end
    dated = kind ~= "clock"
    if not dated then
      local jump = i > 1 and time - previous or 0 -- across midnight, in either order of rows
      days, previous = days + (jump < -DAY / 2 and 1 or jump > DAY / 2 and i > 2 and -1 or 0), time
      time = time + days * DAY
    end
    list[i] = to_utc and kind ~= "utc" and to_utc(time) or time
  end
  return list, dated
end

local function read_elapsed(cells)
  local list = {}
  for i, text in ipairs(cells.times) do
    if not text:find("^%d+%.?%d*$") or #text > 15 then
      throw("line %d: cannot read the time '%s'", cells.lines[i], text:sub(1, 60))
    end
    list[i] = (tonumber(text) + 0.0) * cells.unit
  end
  return list, false
end

local function extent(list)
  local low, high = math.huge, -math.huge
  for _, time in ipairs(list) do
    low, high = math.min(low, time), math.max(high, time)
  end
  return high - low
end

-- 01/02 and 02/02 are a day apart one way and a month the other; within one day nothing tells.
local function read_times_in_any_order(cells, options)
  if cells.unit then
    return read_elapsed(cells)
  end
  local day_first, dated, unread = read_times(cells, options.date_order or "dmy", options.to_utc)
  local month_first, other_dated, other_unread
  if not (options.date_order or day_first and cells.times[1]:find("^%d%d%d%d")) then
    month_first, other_dated, other_unread = read_times(cells, "mdy", options.to_utc)
  end
  if not (day_first or month_first) then
    local row = math.max(unread or 0, other_unread or 0)
    local message = "line %d: cannot read the time '%s'; write it like 2026-11-11 00:05:00"
    throw(message, cells.lines[row], cells.times[row]:sub(1, 60))
  elseif not day_first or month_first and extent(month_first) < extent(day_first) then
    return month_first, other_dated
  elseif not month_first or extent(day_first) < extent(month_first) or day_first[1] == month_first[1] then
    return day_first, dated
  end
  local message =
    "line %d: '%s' may have the day or the month first; pass --date-order dmy or --date-order mdy"
  throw(message, cells.lines[1], cells.times[1])
end

-- Returns the rows in order of time; one without a count has no `value`.
local function read_points(cells, list, separator, options)
  local present, lines, points = {}, {}, {}
  for i, text in ipairs(cells.counts) do
    points[i] = { time = list[i], line = cells.lines[i] }
    if not numbers.missing(text) then
      present[#present + 1], lines[#lines + 1] = text, cells.lines[i]
      points[i].index = #present
    end
  end
  local values, period =
    numbers.column(present, lines, separator, ({ point = ".", comma = "," })[options.decimal])
  table.sort(points, function(a, b)
    return a.time < b.time or (a.time == b.time and a.line < b.line)
  end)

  for i, point in ipairs(points) do
    local previous = points[i - 1]
    point.value = values[point.index]
    if previous and point.time - previous.time < 0.001 then
      local message = "line %d: the same time as line %d; export one series, in UTC if the clocks went back"
      throw(message, point.line, previous.line)
    end
  end
  return points, period
end

local function usual_step(points)
  local steps = {}
  for i = 2, #points do
    steps[i - 1] = points[i].time - points[i - 1].time
  end
  table.sort(steps)
  return steps[math.ceil(#steps / 2)]
end

local function add_span(result, duration, rate)
  result.spans[#result.spans + 1] = { offset = result.duration, duration = duration, rate = rate }
  if rate > result.peak then
    result.peak, result.peak_offset = rate, result.duration
  end
  result.duration = result.duration + duration
  result.requests = result.requests + rate * duration
end

local function add_spans(result, points, period, gaps)
  local filled, first_gap = 0, nil
  for i, point in ipairs(points) do
    local following = points[i + 1]
    local length = following and following.time - point.time or result.step
    local missing = math.max(math.floor(length / result.step + 0.5) - 1, 0)
    if missing > SHORT_GAP and not gaps then
      local message = "line %d: %.0f rows are missing between this one and line %d; pass --gaps zero if there was "
        .. "no traffic, or --gaps interpolate if it was not recorded"
      throw(message, following.line, missing, point.line)
    elseif #result.spans + missing > MAX_ROWS then
      throw("line %d: the gap after it makes more than %d rows", point.line, MAX_ROWS)
    end
    local duration = length / (missing + 1)
    add_span(result, duration, point.value / (period or duration))
    for k = 1, missing do
      local value = point.value + (following.value - point.value) * k / (missing + 1)
      add_span(result, duration, gaps == "zero" and 0 or value / (period or duration))
    end
    filled, first_gap = filled + missing, first_gap or (missing > 0 and point.line or nil)
  end
  if first_gap and not gaps then
    local note =
      "missing rows were interpolated (%d, the first after line %d); --gaps zero reads them as no traffic"
    result.notes[#result.notes + 1] = note:format(filled, first_gap)
  end
  return result
end

local function parse(text, options)
  if #text > MAX_BYTES then
    throw("larger than %d MB; export a coarser step", MAX_BYTES / 1024 / 1024)
  elseif text:find("\0", 1, true) then
    throw "line 1: this is not UTF-8 text (a workbook, or UTF-16?); save it as CSV in UTF-8"
  end
  local rows, separator = csv.rows(text, MAX_ROWS)
  if #rows == 0 then
    throw "line 1: the file is empty"
  end
  local cells = layout.cells(rows, options.column)
  local list, dated = read_times_in_any_order(cells, options)
  local points, period = read_points(cells, list, separator, options)

  local counted = {}
  for _, point in ipairs(points) do
    point.value = point.value or (options.gaps == "zero" and 0 or nil)
    counted[#counted + 1] = point.value and point or nil
  end
  if #counted < 2 then
    throw("line %d: a trace needs at least two rows with a time and a count", cells.lines[1])
  end
  local result = { start = counted[1].time, dated = dated, step = usual_step(points), spans = {}, notes = {} }
  result.duration, result.requests, result.peak, result.peak_offset = 0, 0, 0, 0
  if cells.unit then
    result.notes[1] = ("the first column was read as time from the start, in units of %g s"):format(
      cells.unit
    )
  end
  if counted[1] ~= points[1] or counted[#counted] ~= points[#points] then
    local note = "rows with no count before line %d and after line %d were left out"
    result.notes[#result.notes + 1] = note:format(counted[1].line, counted[#counted].line)
  end
  return add_spans(result, counted, options.per or period, options.gaps)
end

---A message names the line and the cause.
---@param text string
---@param options? cistern.TraceOptions
---@return cistern.Trace? trace
---@return string? message
function trace.parse(text, options)
  local result, message = exceptions.protect(parse, text, options or {})
  -- Messages quote the file, and go to a terminal.
  return result, message and message:gsub("%c", "?") or nil
end

---@param path string or "-" for standard input
---@param options? cistern.TraceOptions
---@return cistern.Trace? trace
---@return string? message
function trace.read(path, options)
  local text, message = files.read(path, MAX_BYTES + 1, "the trace", path == "-" and io.stdin or nil)
  if not text then
    return nil, message
  end
  local result, failure = trace.parse(text, options)
  return result, failure and ("%s: %s"):format(path, failure)
end

---Multiplies the traffic, in place.
---@param self cistern.Trace
---@param factor number
function trace.scale(self, factor)
  for _, span in ipairs(self.spans) do
    span.rate = span.rate * factor
  end
  self.requests, self.peak = self.requests * factor, self.peak * factor
end

return trace
