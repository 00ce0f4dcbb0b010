-- Reads what `uniq -c` makes of a log's times: a count, a space, and a time that was cut to some precision.
local clocks = require "cistern.trace.clocks"
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"
local tables = require "cistern.base.tables"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local uniq = {}

local HOUR, DAY = 3600, dates.DAY
local DISORDER = 600 -- how far back a line of a log may be
local DATES = { "%d%d?/%a%a%a/%d%d%d%d", "%d%d%d%d[/-]%d%d[/-]%d%d" }
local COMPACT = { [8] = DAY, [10] = 1, [12] = 60, [14] = 1 } -- the precision of so many digits
-- By the digits that were kept of a time of day: their precision, and what completes them.
local CUTS = {
  [""] = { DAY, "00:00" },
  ["99"] = { HOUR, ":00" },
  ["99:9"] = { 600, "0" },
  ["99:99"] = { 60, "" },
  ["99:99:9"] = { 10, "0" },
  ["99:99:99"] = { 1, "" },
}

-- Returns the time, its kind and its precision.
local function read_key(key)
  key = key:match '^["%[]*(.-)[%]":%s]*$'
  if key == "" then
    return nil
  elseif key:find "^%d+$" and COMPACT[#key] then
    local hour = times.compact_hour(key)
    local time, kind = times.parse(hour or key, "ymd")
    return time, kind, hour and HOUR or COMPACT[#key]
  end
  local date, rest = "", key
  for _, shape in ipairs(DATES) do
    local day, after = key:match("^(" .. shape .. ")[:T ]?(.*)$")
    date, rest = day and day .. " " or date, after or rest
  end
  local clock, offset = rest:match "^([%d: ]-) ?([Z+-][%d:]*)$"
  clock = (clock or rest):gsub(" ", ":")
  local cut = CUTS[clock:gsub("%d", "9")]
  if cut then
    local time, kind = times.parse(date .. clock .. cut[2] .. (offset or ""), "ymd")
    return time, kind, cut[1]
  end
end

-- Returns the count, and what `read_key` does. After uniq's own padding, a status or a path may go with the time.
local function read_line(line)
  local padding, count, key = line:sub(1, 100):match "^(%s*)(%d+) +(.*)$"
  if not count or #count > 15 then
    return nil
  end
  local time, kind, step = read_key(key)
  if not time and padding ~= "" then
    key = key:gsub("^[1-5]%d%d ", ""):gsub("^(%S+%-%d%d) (%d%d:)", "%1T%2")
    time, kind, step = read_key(key:match "^%S+:%S+ [+-]%d%d%d%d" or key:match "^%S+:%S+" or "")
  end
  return tonumber(count), time, kind, step
end

---@param sample string[] the first lines
---@return boolean
function uniq.recognizes(sample)
  local read = 0
  for _, line in ipairs(sample) do
    read = read + (select(2, read_line(line)) and 1 or 0)
  end
  return read * 2 > #sample
end

-- Returns the rows of the form that most requests have. The rest are what the pipeline made of a log's junk.
local function read_rows(text, note)
  local forms, best, rows, number, all = {}, nil, {}, 0, 0
  for line in (text:gsub("\r\n?", "\n") .. "\n"):gmatch "([^\n]*)\n" do
    number = number + 1
    if number > points.MAX_ROWS + 1 then
      throw(
        "line %d: more than %d rows; count by a coarser step, or give the log itself",
        number,
        points.MAX_ROWS
      )
    end
    local count, time, kind, step = read_line(line)
    local form = time and (forms[kind .. step] or { kind = kind, step = step, requests = 0 })
    if form then
      forms[kind .. step], form.requests = form, form.requests + count
      best = best and best.requests >= form.requests and best or form
    end
    all = all + (count or 0)
    rows[#rows + 1] = line:find "%S" and { time = time, value = count, line = number, form = form } or nil
  end
  local kept, first = {}, nil
  for _, row in ipairs(rows) do
    kept[#kept + 1] = best and row.form == best and row or nil
    first = first or kept[#kept] ~= row and row.line or nil
  end
  if not best or best.requests < 0.9 * all then
    local message =
      "line %d: not a count and a time like the other lines; cut the times like '123 [11/Nov/2025:00:01'"
    return throw(message, first or 1)
  elseif first then
    local left =
      "lines that are not a count and a time were left out (%d, with %.0f requests, the first is line %d)"
    note(left, #rows - #kept, all - best.requests, first)
  end
  return kept, best.kind, best.step
end

-- In the log's order, times of day wrap at midnight. Sorted by count, they jump about and say nothing of days.
local function follow_midnights(rows, note)
  local days, jumps, by_row = 0, 0, { 0 }
  for i = 2, #rows do
    local change = rows[i].time - rows[i - 1].time
    jumps = jumps + (change < -DISORDER and 1 or 0)
    days = days + (change < -DAY / 2 and 1 or change >= DAY - DISORDER and -1 or 0)
    by_row[i] = days
  end
  if jumps > 1 + #rows / 20 then
    return
  end
  local back = days < 0 and 1 or 0
  for i, row in ipairs(rows) do
    row.time = row.time + (by_row[i] + back) * DAY
  end
  if rows[#rows].time - rows[1].time >= DAY then
    note "the times of day come round again, which was read as a new day; keep the dates if logs were joined"
  end
end

-- Sorted as text, the minutes after midnight come before those that led up to it.
local function rotate_at_midnight(list, step, note)
  local around = list[1].time + DAY - list[#list].time
  for i = 2, around > 0 and around <= math.max(step, DISORDER) and #list or 0 do
    if list[i].time - list[i - 1].time > DAY / 2 then
      note("the times of day were read as one stretch across midnight, from line %d", list[i].line)
      for k = 1, i - 1 do
        list[k].time = list[k].time + DAY
      end
      return points.sorted(list)
    end
  end
  return list
end

local function add_repeats(rows)
  local by_time, list = {}, {}
  for _, row in ipairs(rows) do
    local point = by_time[row.time] or { time = row.time, value = 0.0, line = row.line }
    list[#list + 1], by_time[row.time] = not by_time[row.time] and point or nil, point
    point.value = point.value + row.value
  end
  return points.sorted(list)
end

-- awk can round the times down and still print them in full.
local function rounded_step(list, step, note)
  local usual = points.usual_step { { points = list } }
  for _, longer in ipairs { HOUR, 1800, 900, 600, 300, 60 } do
    local fits = longer == usual and (longer / step) ^ #list > 1e5 -- too many to be chance
    for _, point in ipairs(fits and list or {}) do
      fits = fits and point.time % longer == 0
    end
    if fits then
      note("every time is a multiple of %d s, so each count was spread over that long", longer)
      return longer
    end
  end
  return step
end

local function refuse_repeated_hour(rows)
  for i = 2, #rows do
    local hour = rows[i].time - rows[i].time % HOUR
    local within = rows[1].time >= hour and rows[#rows].time < hour + HOUR and rows[i].time <= rows[1].time
    if not within and clocks.may_have_repeated(rows[i - 1].time, rows[i].time) then
      local message = "line %d: the hour starts again, on a night when clocks go back; pass --timezone with "
        .. "the log's zone, or --timezone UTC if they did not"
      throw(message, rows[i].line)
    end
  end
end

---@param text string
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.trace.Reading
function uniq.read(text, options, note)
  local rows, kind, step = read_rows(text, note)
  local to_utc = kind ~= "utc" and options.to_utc
  if kind == "clock" then
    follow_midnights(rows, note)
  elseif to_utc then
    clocks.place_counts(rows, to_utc, note)
  elseif kind == "local" then
    refuse_repeated_hour(rows)
  end
  local list = add_repeats(rows)
  if kind == "clock" then
    list = tables.map(rotate_at_midnight(list, step, note), function(point)
      point.time = to_utc and to_utc(point.time) or point.time
      return point
    end)
    if step == HOUR then
      note "the numbers beside the counts were read as hours of the day"
    end
  end
  return {
    series = { { name = "", points = list } },
    dated = kind ~= "clock",
    step = rounded_step(list, step, note),
    gaps = "zero",
    unplaced = kind == "local" and not to_utc,
  }
end

return uniq
