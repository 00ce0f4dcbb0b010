-- Reads a table's column of times. The whole column decides what one cell leaves open.
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local timeline = {}

local DAY = dates.DAY

---@class cistern.trace.Timeline
---@field times number[]
---@field kinds cistern.trace.TimeKind[]
---@field dated boolean
---@field extent? number from the earliest to the latest

-- Returns the timeline, or else the first row that cannot be read.
local function read_in_order(texts, order)
  local list, kinds, dated, low, high = {}, {}, false, math.huge, -math.huge
  for i, text in ipairs(texts) do
    local time, kind = list[i - 1], kinds[i - 1]
    if text ~= texts[i - 1] then
      time, kind = times.parse(text, order)
    end
    if not time or (i > 1 and dated ~= (kind ~= "clock")) then
      return nil, i
    end
    list[i], kinds[i], dated = time, kind, kind ~= "clock"
    low, high = math.min(low, time), math.max(high, time)
  end
  return { times = list, kinds = kinds, dated = dated, extent = high - low }
end

local function read_elapsed(cells, note)
  local list = {}
  for i, text in ipairs(cells.times) do
    if not text:find("^%d+%.?%d*$") or #text > 15 then
      throw("line %d: cannot read the time '%s'", cells.lines[i], text:sub(1, 60))
    end
    list[i] = (tonumber(text) + 0.0) * cells.unit
  end
  note("the first column was read as time from the start, in units of %g s", cells.unit)
  return { times = list, kinds = {}, dated = false }
end

-- As Unix time, 2511270005 is in 2049, and rows a minute apart are a second apart.
local function refuse_short_years(cells)
  for _, text in ipairs(cells.times) do
    if
      not (text:find "^[2-9]%d%d%d%d%d%d%d%d%d$" and select(2, times.parse("20" .. text, "ymd")) == "local")
    then
      return
    end
  end
  local message = "line %d: '%s' may be a date with a short year, or Unix time; write the year in full, "
    .. "or head the column 'epoch'"
  throw(message, cells.lines[1], cells.times[1])
end

-- 2025112700 is an hour of 2025, and as Unix time a second of 2034. Few runs of Unix times are all such hours.
local function spell_out_hours(cells, note)
  local hours, count, first, heading = {}, 0, nil, cells.time_header:lower()
  for i, text in ipairs(cells.times) do
    hours[i] = times.compact_hour(text) or false
    count, first = count + (hours[i] and 1 or 0), first or hours[i] and i or nil
  end
  if heading:find "unix" or heading:find "epoch" then
    return cells.times
  elseif not first then
    refuse_short_years(cells)
    return cells.times
  elseif count * 4 < #hours * 3 and not heading:find "yyyy" then
    note("'%s' was read as Unix time, since other rows are no date and hour", cells.times[first])
    return cells.times
  end
  for i, hour in ipairs(hours) do
    if not hour then
      throw(
        "line %d: '%s' is not a date and an hour, as the other rows are",
        cells.lines[i],
        cells.times[i]:sub(1, 60)
      )
    end
  end
  if not heading:find "yyyy" then
    note("'%s' was read as %s; for Unix time, head the column 'epoch'", cells.times[1], hours[1])
  end
  return hours
end

---01/02 and 02/02 are a day apart one way and a month the other; within one day nothing tells.
---@param cells cistern.trace.Cells
---@param date_order? "dmy"|"mdy"|"ymd"
---@param note cistern.trace.Note
---@return cistern.trace.Timeline
function timeline.read(cells, date_order, note)
  if cells.unit then
    return read_elapsed(cells, note)
  end
  local texts, orders = spell_out_hours(cells, note), { date_order or "dmy" }
  if not date_order and not texts[1]:find "^%d%d%d%d" then
    orders[2], orders[3] = "mdy", texts[1]:find "^%d%d[/-]%d%d[/-]%d%d%f[%D]" and "ymd" or nil
  end
  local best, tied, rivalled, unread = nil, false, false, 0
  for _, order in ipairs(orders) do
    local read, row = read_in_order(texts, order)
    unread = math.max(unread, row or 0)
    if read and best and (read.extent ~= best.extent or read.times[1] ~= best.times[1]) then
      rivalled, tied =
        true, read.extent >= best.extent and (tied or order == "mdy" and read.extent == best.extent)
    end
    best = read and (not best or read.extent < best.extent) and read or best
  end
  if not best then
    local message = "line %d: cannot read the time '%s'; write it like 2026-11-11 00:05:00"
    return throw(message, cells.lines[unread], texts[unread]:sub(1, 60))
  elseif tied then
    local message =
      "line %d: '%s' may have the day or the month first; pass --date-order dmy or --date-order mdy"
    throw(message, cells.lines[1], texts[1])
  elseif rivalled then
    note("'%s' was read as %s; --date-order reads it otherwise", texts[1], dates.format(best.times[1]))
  end
  return best
end

---Counts the days that times of day pass through, in either order of rows.
---@param list cistern.trace.Point[] changed in place
function timeline.follow_midnights(list)
  local days, previous = 0, nil
  for i, point in ipairs(list) do
    local jump = previous and point.time - previous or 0
    days, previous = days + (jump < -DAY / 2 and 1 or jump > DAY / 2 and i > 2 and -1 or 0), point.time
    point.time = point.time + days * DAY
  end
end

return timeline
