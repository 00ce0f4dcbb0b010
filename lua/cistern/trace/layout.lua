-- Finds the table inside an export: which columns hold the time, the counts and labels, and which rows are data.

local exceptions = require "cistern.base.exceptions"
local numbers = require "cistern.trace.numbers"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local layout = {}

local SAMPLE_ROWS = 200
local UNITS = { ms = 0.001, millisecond = 0.001, min = 60, minute = 60, hour = 3600, day = 86400 }
local SUMMARIES = { total = true, totals = true, sum = true, grand = true, average = true, mean = true }
-- Headers of columns that name a row's series, even where the names are numbers.
local SERIES_HEADERS = { status = "class", code = "class", statuscode = "class", httpstatus = "class" }
for word in ("series host hostname instance server pod node port shard worker"):gmatch "%a+" do
  SERIES_HEADERS[word] = "source"
end

---@return string?
local function time_kind(text)
  for _, order in ipairs { "dmy", "mdy" } do
    local _, kind = times.parse(text or "", order)
    if kind then
      return kind
    end
  end
end

local function is_address(text)
  return text:find "^%d+%.%d+%.%d+%.%d+$" and not text:find "%.%d%d%d%.%d%d%d%.%d%d%d$"
end

-- Counts, for each column of an even sample of the rows, the cells of each kind.
local function survey(rows)
  local columns = {}
  for i = #rows, 1, -math.ceil(#rows / SAMPLE_ROWS) do
    for c, text in ipairs(rows[i]) do
      local column = columns[c] or { filled = 0, number = 0, clock = 0, date = 0, epoch = 0, serial = 0 }
      columns[c] = column
      local kind, number = time_kind(text), numbers.plausible(text) and not is_address(text)
      if kind and number and not text:find("%d%.%d+%.%d") then
        kind = ({ [5] = "serial", [8] = "date" })[#text:match("%d+")] or "epoch"
      elseif kind then
        kind, number = kind == "clock" and "clock" or "date", false
      end
      column.filled = column.filled + (numbers.missing(text) and 0 or 1)
      column.number = column.number + (number and 1 or 0)
      if kind then
        column[kind] = column[kind] + 1
      end
    end
  end
  return columns
end

-- The column with the most cells of a kind, if they are a fair part of it.
local function best_column(columns, kind)
  local best
  for c, column in ipairs(columns) do
    if
      column[kind] * 3 >= math.max(column.filled, 1) and (not best or column[kind] > columns[best][kind] * 2)
    then
      best = c
    end
  end
  return best
end

-- Returns the time's column, and the column of the time of day if that stands apart from the date.
local function time_columns(rows, columns)
  local date, clock = best_column(columns, "date"), best_column(columns, "clock")
  local epoch = best_column(columns, "epoch")
  if
    date
    and columns[date].date * 2
      < math.max(clock and columns[clock].clock or 0, epoch and columns[epoch].epoch or 0)
  then
    date = nil -- a date in the title
  end
  if date and clock and not (rows[math.ceil(#rows / 2)][date] or ""):find(":") then
    return date, clock
  end
  return date or clock or epoch
end

local function plain_number(text)
  return text and text:find("^%d+%.?%d*$") and tonumber(text)
end

-- Whether the first column counts time from the start: it rises, from below a spreadsheet's day numbers.
local function counts_elapsed_time(rows)
  local previous
  for _, row in ipairs(rows) do
    local value = row[2] and plain_number(row[1])
    if value and (previous and value <= previous or not previous and value >= times.FIRST_SERIAL) then
      return false
    end
    previous = value or previous
  end
  return previous ~= nil
end

local function elapsed_unit(header)
  for word in (header[1] or ""):lower():gmatch("%a+") do
    if UNITS[word] or UNITS[word:sub(1, -2)] then
      return UNITS[word] or UNITS[word:sub(1, -2)]
    end
  end
  return 1
end

local function is_row_number(rows, first, c)
  local start = tonumber(rows[first][c] or "")
  for i = first, #rows do
    if not start or start > 1 or tonumber(rows[i][c] or "") ~= start + i - first then
      return false
    end
  end
  return true
end

---@param columns cistern.trace.Column[]
---@return string list for a message
function layout.describe(columns)
  local names = {}
  for i, column in ipairs(columns) do
    names[i] = column.name ~= "" and ("%d '%s'"):format(column.index, column.name:sub(1, 40)) or column.index
  end
  return table.concat(names, ", ")
end

-- The survey can miss a series that lived for a few rows.
local function holds_a_number(rows, first, c)
  for i = first, #rows do
    if rows[i][c] and rows[i][c] ~= "" and numbers.plausible(rows[i][c]) then
      return true
    end
  end
  return false
end

-- Returns the columns of counts, and the others that are no part of the time.
local function sort_columns(rows, first, surveyed, header, of_time, wanted)
  local numeric, counts, labels, rare = {}, {}, {}, {}
  for c = 1, math.max(#surveyed, #header) do
    local seen, name = surveyed[c] or { number = 0, filled = 0 }, header[c] or ""
    local column = { index = c, name = name, names = SERIES_HEADERS[name:lower():gsub("[ _.-]", "")] }
    if seen.number * 3 < math.max(seen.filled, 1) then
      table.insert(of_time[c] and {} or seen.filled <= 1 and rare or labels, column)
    elseif not of_time[c] and not (c < of_time.column and is_row_number(rows, first, c)) then
      numeric[#numeric + 1] = column
    end
  end
  for _, column in ipairs(numeric) do
    local is_count = not column.names or #numeric == 1
    if wanted then
      is_count = not counts[1] and (wanted == tostring(column.index) or wanted:lower() == column.name:lower())
    end
    table.insert(is_count and counts or column.names and labels or {}, column)
  end
  local line = rows[first].line
  if #numeric == 0 then
    throw(
      "line %d: found a time, but no column of counts beside it; if each row is one request, pass --format log",
      line
    )
  elseif wanted and not counts[1] then
    throw(
      "line %d: no column of counts is called '%s'; there are: %s",
      line,
      wanted,
      layout.describe(numeric)
    )
  elseif not counts[1] then
    return numeric, {}
  elseif #counts > 1 and header.line and counts[#counts].index > #header then
    while not rows[first][counts[#counts].index] and rows[first + 1] do
      first = first + 1
    end
    local message =
      "line %d: more cells than the header has; quote a number that holds a comma, or pass --column"
    throw(message, rows[first].line)
  end
  for _, column in ipairs(#counts > 1 and rare or {}) do
    counts[#counts + 1] = holds_a_number(rows, first, column.index) and column or nil
  end
  return counts, labels
end

local function has_number(row, except)
  for c, text in ipairs(row) do
    if c ~= except and numbers.plausible(text) then
      return true
    end
  end
  return false
end

-- A row whose time starts with a digit is data even if it cannot be read, so that it gets an error.
local function first_data_row(rows, time, is_time)
  for i, row in ipairs(rows) do
    local text, following = row[time] or "", rows[i + 1] and rows[i + 1][time]
    if is_time(text) and (not following or following:find("%d") or has_number(row, time)) then
      return i
    elseif text:find("^%d+%p%d") and has_number(row, time) then
      return i
    end
  end
end

local function is_repeat(row, header)
  for c, text in ipairs(row) do
    if text ~= header[c] then
      return false
    end
  end
  return true
end

local function is_summary(row)
  return SUMMARIES[(table.concat(row, " "):match("%a+") or ""):lower()] == true
end

-- The header, and a row with numbers between it and the data: a total, or a row whose time is damaged.
local function header_of(rows, first, time)
  local above, higher, width = rows[first - 1], rows[first - 2], #rows[first]
  if
    higher
    and #higher >= width
    and #above >= width
    and has_number(above, time)
    and not has_number(higher)
  then
    return higher, above
  end
  return above or {}
end

-- A spreadsheet's day numbers look like counts, so they must come first or be headed as a time.
local function serial_column(rows, columns)
  local header = rows[1]
  for c, column in ipairs(columns) do
    local name = (header[c] or ""):lower()
    if column.serial * 3 >= math.max(column.filled, 1) and (name:find "^time" or name:find "^date") then
      return c
    end
  end
  return best_column(columns, "serial") == 1 and 1 or nil
end

-- A date may leave its hour, its minute and its offset to other columns.
local function time_parts(header, row, time, clock)
  local parts = { column = time, clock = clock, [time] = true, [clock or time] = true }
  local day_only = not clock
    and time_kind(row[time]) == "local"
    and not row[time]:find ":"
    and not row[time]:find "^%d%d%d%d%d%d%d%d%d"
  for c, name in ipairs(header) do
    local word, text = name:lower():gsub("%A", ""), row[c] or ""
    if
      day_only
      and c ~= time
      and (word == "hour" or word == "hourofday" or word == "minute")
      and text:find "^%d%d?$"
    then
      parts[word == "minute" and "minute" or "hour"], parts[c] = c, true
    elseif (word:find "zone$" or word:find "offset$" or word == "tz") and text:find "^[%a+-]" then
      if time_kind(row[time] .. " " .. (clock and row[clock] or "") .. " " .. text) == "utc" then
        parts.zone, parts[c] = c, true
      end
    end
  end
  return parts
end

local function time_text(row, parts)
  local text = (row[parts.column] or "") .. (parts.clock and " " .. (row[parts.clock] or "") or "")
  if parts.hour then
    text = ("%s %s:%s"):format(text, row[parts.hour] or "", ("0" .. (row[parts.minute] or "0")):sub(-2))
  end
  return parts.zone and text .. " " .. (row[parts.zone] or "") or text
end

-- The cells over a column, nearest first; and titles, unless the header says that it counts.
local function texts_above(rows, first, column)
  local texts, counts = {}, column.name:lower():find "count" or column.name:lower():find "sum"
  for i = first - 1, math.max(first - 10, 1), -1 do
    texts[#texts + 1] = rows[i][column.index] or #rows[i] == 1 and not counts and rows[i][1] or nil
  end
  return texts
end

---@class cistern.trace.Column
---@field index integer
---@field name string its header, or empty
---@field names? "source"|"class" what its header says that it names: a server, or a sort of request
---@field above? string[] of a column of counts: what stands over it

---@class cistern.trace.Cells
---@field rows cistern.trace.Row[] those with data
---@field lines integer[] the line of each
---@field times string[] the time of each
---@field time_header string
---@field unit? number set if the times count from the start, in this many seconds
---@field counts cistern.trace.Column[]
---@field labels cistern.trace.Column[]
---@field timeless cistern.trace.Row[] a first or last row with a number, but no time and no word for a total
---@field time_column integer

---@param rows cistern.trace.Row[]
---@param wanted? string the count column's header, or its number from 1
---@return cistern.trace.Cells
function layout.cells(rows, wanted)
  local columns = survey(rows)
  local time, clock = time_columns(rows, columns)
  local elapsed = not time and counts_elapsed_time(rows)
  local is_time = elapsed and plain_number or time_kind
  time = time or elapsed and 1 or serial_column(rows, columns)
  local first = time and first_data_row(rows, time, is_time)
  if not time or not first then
    local row = rows[math.min(2, #rows)]
    local message = "line %d: no time in '%s'; a trace needs a column of times, such as 2026-11-11 00:05:00 "
      .. "or 1794355500, and a column of counts. If each row is one request, pass --format log"
    return throw(message, row.line, table.concat(row, ","):sub(1, 60))
  end
  local header, under_header = header_of(rows, first, time)
  local parts = time_parts(header, rows[first], time, clock)
  local cells = { rows = {}, lines = {}, times = {}, timeless = {}, time_header = header[time] or "" }
  if under_header and not is_summary(under_header) then
    cells.timeless[1] = under_header
  end
  cells.unit, cells.time_column = elapsed and elapsed_unit(header) or nil, time
  cells.counts, cells.labels = sort_columns(rows, first, columns, header, parts, wanted)
  local count, widest = cells.counts[1].index, math.max(time, #header)
  for _, column in ipairs(cells.counts) do
    column.above, widest = texts_above(rows, first, column), math.max(widest, column.index)
  end

  local last, unlabelled = #rows, nil
  while last > first and not is_time(rows[last][time]) do
    local row = rows[last]
    if not is_summary(row) and ((row[time] or ""):find("^%d+%p") or numbers.plausible(row[count])) then
      if unlabelled or (row[time] or ""):find "%d" then
        break
      end
      cells.timeless[#cells.timeless + 1], unlabelled = row, row
    end
    last = last - 1 -- a total or a note under the table
  end

  for i = first, last do
    local row, n = rows[i], #cells.rows + 1
    if not wanted and #row > widest and numbers.plausible(row[cells.counts[#cells.counts].index + 1]) then
      throw("line %d: more cells than the header has; quote a number that holds a comma", row.line)
    elseif not is_repeat(row, header) then
      cells.rows[n], cells.lines[n], cells.times[n] = row, row.line, time_text(row, parts)
    end
  end
  return cells
end

return layout
