-- Finds the table inside an export: which columns hold the time and the count, and which rows are data.

local exceptions = require "cistern.base.exceptions"
local numbers = require "cistern.trace.numbers"
local times = require "cistern.trace.times"

local throw = exceptions.throw

local layout = {}

local SAMPLE_ROWS = 200
local UNITS = { ms = 0.001, millisecond = 0.001, min = 60, minute = 60, hour = 3600, day = 86400 }
local SUMMARIES = { total = true, totals = true, sum = true, grand = true, average = true, mean = true }

---@return string?
local function time_kind(text)
  for _, order in ipairs { "dmy", "mdy" } do
    local _, kind = times.parse(text or "", order)
    if kind then
      return kind
    end
  end
end

-- Counts, for each column of an even sample of the rows, the cells of each kind.
local function survey(rows)
  local columns = {}
  for i = #rows, 1, -math.ceil(#rows / SAMPLE_ROWS) do
    for c, text in ipairs(rows[i]) do
      local column = columns[c] or { filled = 0, number = 0, clock = 0, date = 0, epoch = 0, serial = 0 }
      columns[c] = column
      local kind, number = time_kind(text), numbers.plausible(text)
      if kind and number and not text:find("%d%.%d+%.%d") then
        kind = #text:match("%d+") == 5 and "serial" or "epoch"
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
  for word in (header and header[1] or ""):lower():gmatch("%a+") do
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

local function count_column(rows, first, columns, time, wanted)
  local header, candidates, names = rows[first - 1] or {}, {}, {}
  for c, column in ipairs(columns) do
    if
      c ~= time
      and column.number * 3 >= math.max(column.filled, 1)
      and not (c < time and is_row_number(rows, first, c))
    then
      if wanted and (wanted == tostring(c) or wanted:lower() == (header[c] or ""):lower()) then
        return c
      end
      candidates[#candidates + 1] = c
      names[#names + 1] = header[c] and ("%d '%s'"):format(c, header[c]:sub(1, 40)) or tostring(c)
    end
  end
  local line, list = rows[first].line, table.concat(names, ", ")
  if #candidates == 0 then
    throw("line %d: found a time, but no column of counts beside it", line)
  elseif wanted then
    throw("line %d: no column of counts is called '%s'; there are: %s", line, wanted, list)
  elseif #candidates == 1 then
    return candidates[1]
  elseif header.line and candidates[#candidates] > #header then
    local c = candidates[#candidates]
    while not rows[first][c] and rows[first + 1] do
      first = first + 1
    end
    local message =
      "line %d: more cells than the header has; quote a number that holds a comma, or pass --column"
    throw(message, rows[first].line)
  end
  throw("line %d: several columns hold numbers (%s); choose one with --column", line, list)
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
    if not header or text ~= header[c] then
      return false
    end
  end
  return true
end

local function is_summary(row)
  return SUMMARIES[(table.concat(row, " "):match("%a+") or ""):lower()] == true
end

---@class cistern.trace.Cells
---@field lines integer[]
---@field times string[]
---@field unit? number set if the times count from the start, in this many seconds
---@field counts string[] empty where a row has none

---@param rows cistern.trace.Row[]
---@param wanted? string the count column's header, or its number from 1
---@return cistern.trace.Cells
function layout.cells(rows, wanted)
  local columns = survey(rows)
  local time, clock = time_columns(rows, columns)
  local elapsed = not time and counts_elapsed_time(rows)
  local is_time = elapsed and plain_number or time_kind
  time = time or ((elapsed or best_column(columns, "serial") == 1) and 1 or nil)
  local first = time and first_data_row(rows, time, is_time)
  if not first then
    local row = rows[math.min(2, #rows)]
    local message = "line %d: no time in '%s'; a trace needs a column of times, such as 2026-11-11 00:05:00 "
      .. "or 1794355500, and a column of counts"
    throw(message, row.line, table.concat(row, ","):sub(1, 60))
  end
  local count = count_column(rows, first, columns, time, wanted)

  local last = #rows
  while last > first and not is_time(rows[last][time]) do
    local row = rows[last]
    if not is_summary(row) and ((row[time] or ""):find("^%d+%p") or numbers.plausible(row[count])) then
      break
    end
    last = last - 1 -- a total or a note under the table
  end

  local cells, header = { lines = {}, times = {}, counts = {} }, rows[first - 1]
  cells.unit = elapsed and elapsed_unit(header) or nil
  for i = first, last do
    local row, n = rows[i], #cells.lines + 1
    if
      not wanted
      and #row > math.max(count, time, header and #header or 0)
      and numbers.plausible(row[count + 1])
    then
      throw("line %d: more cells than the header has; quote a number that holds a comma", row.line)
    elseif not is_repeat(row, header) then
      cells.lines[n], cells.counts[n] = row.line, row[count] or ""
      cells.times[n] = (row[time] or "") .. (clock and " " .. (row[clock] or "") or "")
    end
  end
  return cells
end

return layout
