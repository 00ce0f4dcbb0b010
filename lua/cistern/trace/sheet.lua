-- Reads a table, as monitoring tools and spreadsheets export it: series side by side, or named in a column.
local clocks = require "cistern.trace.clocks"
local csv = require "cistern.trace.csv"
local exceptions = require "cistern.base.exceptions"
local layout = require "cistern.trace.layout"
local numbers = require "cistern.trace.numbers"
local points = require "cistern.trace.points"
local series = require "cistern.trace.series"
local tables = require "cistern.base.tables"
local timeline = require "cistern.trace.timeline"

local throw = exceptions.throw

local sheet = {}

local MAX_CELLS = 4 * points.MAX_ROWS

local function columns_to_read(cells, options)
  local columns = cells.counts
  if #columns > 1 and not (options.series or options.sum or series.related(columns)) then
    local message =
      "line %d: several columns hold numbers (%s); choose one with --column, or add them with --sum"
    throw(message, cells.lines[1], layout.describe(columns))
  end
  columns = #columns > 1 and series.chosen(columns, options) or columns
  if #columns * #cells.rows > MAX_CELLS then
    throw("line %d: more than %d numbers; export fewer series, or a coarser step", cells.lines[1], MAX_CELLS)
  end
  return columns
end

-- A row with no time is the total, the mean or a caption; anything else is a row that has lost its time.
local function check_timeless(values, cells, note)
  local sum, count, largest = 0, 0, 0
  for i = 1, #cells.rows do
    local value = values[i]
    sum, count, largest = sum + (value or 0), count + (value and 1 or 0), math.max(largest, value or 0)
  end
  for k, row in ipairs(cells.timeless) do
    local total, label = values[#cells.rows + k], row[cells.time_column]
    local is_caption = row.line < cells.lines[1] and not numbers.missing(label) and label:find "^%a[%a :]*$"
    if total and math.abs(total - sum) > sum / 200 then
      if not is_caption and total <= largest and math.abs(total * count - sum) > sum / 200 then
        throw("line %d: this row has no time that can be read, and is not the total of the others", row.line)
      end
      note("line %d has no time and was left out, though the other rows add up to %.0f", row.line, sum)
    end
  end
end

-- Returns the values by row, with holes, and the seconds that they are per if the cells say so.
local function read_values(cells, column, separator, options, note)
  local texts, lines, rows, values = {}, {}, {}, {}
  for i = 1, #cells.rows + #cells.timeless do
    local row = cells.rows[i] or cells.timeless[i - #cells.rows]
    if not numbers.missing(row[column.index]) then
      texts[#texts + 1], lines[#lines + 1], rows[#rows + 1] = row[column.index], row.line, i
    end
  end
  local read, period =
    numbers.column(texts, lines, separator, ({ point = ".", comma = "," })[options.decimal])
  for k, i in ipairs(rows) do
    values[i] = read[k]
  end
  check_timeless(values, cells, note)
  return values, period
end

-- Whether a column tells apart rows with one time, or names servers that are read in turn at one pace.
local function names_series(column, rows, times, asked)
  local at_time, counts, latest, pace = {}, {}, {}, nil
  local distinct, clashes, commonest, even = 0, 0, 0, column.names == "source"
  for i, row in ipairs(rows) do
    local name, time = row[column.index] or "", times[i]
    at_time[time] = at_time[time] or name
    clashes = clashes + (at_time[time] ~= name and 1 or 0)
    distinct, counts[name] = distinct + (counts[name] and 0 or 1), (counts[name] or 0) + 1
    commonest = math.max(commonest, counts[name])
    local since = latest[name] and math.abs(time - latest[name])
    pace, latest[name] = pace or since, time
    even = even and (not since or math.abs(since - pace) <= pace / 10)
  end
  local varies = distinct > 1 and distinct * 1.5 <= #rows
  if column.names then
    return asked or varies and (clashes > 0 or even and distinct * 3 <= #rows)
  end
  return varies and clashes * 4 >= #rows - commonest
end

local function cells_of(row, columns)
  return tables.map(columns, function(column)
    return row[column] or ""
  end)
end

-- What may state the unit: the header, the row's other cells, and the rows above the table.
local function about(cells, column, row)
  local texts = { column.name }
  for _, label in ipairs(cells.labels) do
    texts[#texts + 1] = row[label.index]
  end
  for _, text in ipairs(column.above) do
    texts[#texts + 1] = text
  end
  return texts
end

---@param text string
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.trace.Reading
function sheet.read(text, options, note)
  local rows, separator = csv.rows(text, points.MAX_ROWS)
  if #rows == 0 then
    throw "line 1: the file is empty"
  end
  local cells = layout.cells(rows, options.column)
  local columns = columns_to_read(cells, options)
  local line = timeline.read(cells, options.date_order, note)
  local naming = {}
  for _, column in ipairs(cells.labels) do
    local asked = options.series and #cells.counts == 1
    naming[#naming + 1] = names_series(column, cells.rows, line.times, asked) and column.index or nil
  end
  if naming[1] and #columns > 1 then
    throw(
      "line %d: several columns hold numbers (%s); choose one with --column",
      cells.lines[1],
      layout.describe(columns)
    )
  end

  local list, unplaced = {}, false
  for _, column in ipairs(columns) do
    local values, period = read_values(cells, column, separator, options, note)
    local by_name = {}
    for i, row in ipairs(cells.rows) do
      local name = naming[1] and table.concat(cells_of(row, naming), " ") or column.name
      local one = by_name[name]
      if not one then
        one = { name = name, about = about(cells, column, row), per = period, points = {}, unzoned = {} }
        list[#list + 1], by_name[name] = one, one
      end
      local point = { time = line.times[i], value = values[i], line = row.line }
      one.points[#one.points + 1] = point
      one.unzoned[#one.unzoned + 1] = line.kinds[i] and line.kinds[i] ~= "utc" and point or nil
    end
  end
  for _, one in ipairs(list) do
    if line.kinds[1] == "clock" then
      timeline.follow_midnights(one.points)
    end
    if options.to_utc then
      clocks.place_rows(one.unzoned, options.to_utc, note)
    end
    unplaced = unplaced or line.dated and not options.to_utc and #one.unzoned > 0
  end
  return { series = list, dated = line.dated, unplaced = unplaced, columns = #columns > 1 }
end

return sheet
