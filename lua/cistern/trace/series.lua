-- Makes one series of the several in a file: those chosen, their total if the file has one, or else their sum.
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"
local set_of = require("cistern.base.tables").set_of
local units = require "cistern.trace.units"

local throw = exceptions.throw

local series = {}

local TOTALS = set_of "total totals all sum overall combined gesamt summe"
local MEASURES = set_of(
  "count invocation throttle request error failure latency duration time byte cpu memory connection session user view visitor "
    .. "p50 p90 p95 p99 avg average mean median min max minimum maximum percent ratio"
)

local function names_of(list)
  local names = {}
  for i = 1, math.min(#list, 8) do
    names[i] = ("'%s'"):format(list[i].name:sub(1, 80))
  end
  return table.concat(names, ", ") .. (#list > 8 and (" and %d more"):format(#list - 8) or "")
end

local function filter(list, keep)
  local kept = {}
  for _, item in ipairs(list) do
    kept[#kept + 1] = keep(item) and item or nil
  end
  return kept
end

---The series that `options.series` names, or all.
---@generic T: { name: string }
---@param list T[]
---@param options cistern.TraceOptions
---@return T[]
function series.chosen(list, options)
  local wanted, picked = type(options.series) == "table" and options.series or { options.series }, {}
  ---@cast wanted string[]
  for _, text in ipairs(wanted) do
    local part = text:lower():gsub('"', "")
    local word = (part:find "^%w" and "%f[%w]" or "")
      .. part:gsub("%p", "%%%0")
      .. (part:find "%w$" and "%f[%W]" or "")
    local found = filter(list, function(one)
      return one.name:lower():gsub('"', "") == part
    end)
    found = found[1] and found
      or filter(list, function(one)
        return one.name:lower():gsub('"', ""):find(word)
      end)
    if not found[1] then
      throw("no series is called '%s'; there are: %s", text, names_of(list))
    end
    for _, one in ipairs(found) do
      picked[one] = true
    end
  end
  return not next(picked) and list or filter(list, function(one)
    return picked[one]
  end)
end

-- What a name says is measured: a metric of Prometheus or CloudWatch, or some telling words.
local function measure(name)
  local metric = name:match "^([%w_:]*){"
  for word in (metric and "" or name):gmatch "%f[%w]%u%w*%l%u[%w_]*" do
    metric = (metric or "") .. word
  end
  if metric or name:find "/" then
    return metric or ""
  end
  local words = {}
  for word in name:lower():gmatch "%w+" do
    words[#words + 1] = MEASURES[word:gsub("s$", "")] and word or nil
  end
  return table.concat(words, " ")
end

-- What is left of a name without the part that tells one server from the next.
local function family(name)
  if name:find "{.*=.*}" then
    return (name:gsub('"[^"]*"', ""))
  elseif name:find "^[%w.-]+:%d+$" or name:find "^%d+%.%d+%.%d+%.%d+$" then
    return "host:port"
  elseif name:find "^[1-5]xx$" then
    return "status"
  end
  return name:match "^(%a[%w-]+)%-%a$" or name:match "^(%a[%a-]+%a)%-?%d%d?%d?$"
end

local function all_same(list, key)
  local first = key(list[1].name)
  for _, one in ipairs(list) do
    if not first or key(one.name) ~= first then
      return false
    end
  end
  return true
end

local function is_unlabelled(one)
  return one.name:find "^[%w_:]*{}$" ~= nil
end

-- A label's value is one word, so that handler="list_all" is no total.
local function named_totals(list)
  local named = filter(list, function(one)
    local found = is_unlabelled(one) or one.name:find '="%*"' or one.name == "*"
    local words = one.name:find '{.*="' and '="([^"]*)"' or "[%w/]+"
    for word in one.name:lower():gmatch(words) do
      found = found or TOTALS[word]
    end
    return found
  end)
  return #named < #list and named or {}
end

---Whether the names of columns show them to be parts of one thing, or one of them to be the total.
---@param list { name: string }[]
---@return boolean
function series.related(list)
  return all_same(list, family) or #named_totals(list) == 1
end

-- One row for each step, with each series' point in it. Servers that are read at different moments share a row.
local function rows_of(list)
  local step = points.usual_step(list) or 0.001
  local all = {}
  for _, one in ipairs(list) do
    local own = one.points
    local length = #own > 3 and own[2].time - own[1].time
    for i, point in ipairs(own) do
      length = length and (i == 1 or point.time - own[i - 1].time == length) and length
      all[#all + 1], point.series = point, one
    end
    if length and math.abs(length - step) > step / 10 then
      local message = "'%s' has a row every %g s, and others every %g s; export them alike, or pass --series"
      throw(message, one.name:sub(1, 80), length, step)
    end
  end
  table.sort(all, function(a, b)
    return a.time < b.time or a.time == b.time and (a.line or 0) < (b.line or 0)
  end)
  local rows, row = {}, nil
  for _, point in ipairs(all) do
    if not row or point.time - row.time >= 0.9 * step or point.series.row == row then
      row = { time = point.time, line = point.line }
      rows[#rows + 1] = row
    end
    point.row, point.series.row = #rows, row
    row.value = point.value and (row.value or 0) + point.value or row.value
  end
  return rows
end

-- Whether a series is, row by row, what the others add up to; and whether it is at least that.
local function against_the_rest(one, rows, count)
  local equal, covers, sum = true, true, 0
  for _, point in ipairs(points.known(one.points)) do
    local excess, slack = 2 * point.value - rows[point.row].value, point.value * 0.01
    slack = slack + (point.value > 20 * count and count / 2 or 0) -- each may have been rounded
    equal, covers, sum = equal and math.abs(excess) <= slack, covers and excess >= -slack, sum + point.value
  end
  covers = covers and sum > 0 and #one.points * 2 > #rows
  return equal and covers, covers
end

-- Servers with weights of 1, 1 and 2 add up like parts and their total, but each keeps its share.
local function are_weighted(list, rows)
  for _, one in ipairs(list) do
    local share
    for _, point in ipairs(points.known(one.points)) do
      local sum = rows[point.row].value
      share = share or sum > 0 and point.value / sum or nil
      if share and math.abs(point.value - share * sum) > 0.02 * point.value + 1 then
        return false
      end
    end
  end
  return all_same(list, family)
end

local function find_total(list, rows, reading, options)
  local named, insisted = named_totals(list), options.sum or options.series
  if #named == 1 then
    local equal, covers = against_the_rest(named[1], rows, #list)
    if equal or covers and (insisted or not reading.columns) and not is_unlabelled(named[1]) then
      return named[1]
    elseif options.sum and is_unlabelled(named[1]) then -- `sum by` gives it for what lacks the label
      return nil
    end
  end
  if named[1] and not options.series then
    local message = "%s may be a total, but is not the sum of the other series; choose with --series NAME, "
      .. "once for each to add up. There are: %s"
    throw(message, names_of(named), names_of(list))
  end
  for _, one in ipairs(#list > 2 and not options.series and not are_weighted(list, rows) and list or {}) do
    if against_the_rest(one, rows, #list) then
      local message = "'%s' is the sum of the other series; if it is their total, choose it with --series, "
        .. "and if not, name each with --series. There are: %s"
      throw(message, one.name:sub(1, 80), names_of(list))
    end
  end
end

-- Where other series go on, one with no row had no traffic, and one with an empty cell or two was not recorded.
local function fill_holes(one, rows, gaps, note)
  local known, unknown = points.known(one.points), 0
  local previous = known[1]
  if known[1] and not gaps and (known[1].row > 1 or known[#known].row < #rows) then
    note "series that start late or end early were read as having no traffic outside their rows"
  end
  for _, point in ipairs(one.points) do
    local missing = previous and point.row - previous.row - 1 or 0
    local fill = gaps == "interpolate" or not gaps and unknown == missing and missing <= points.SHORT_GAP
    for k = 1, point.value and missing or 0 do
      local row = rows[previous.row + k]
      if row.value and fill then
        row.value = row.value + previous.value + (point.value - previous.value) * k / (missing + 1)
      end
      if row.value and not gaps then
        local text = "where only some series have no value, theirs was %s; --gaps chooses"
        note(text, fill and "interpolated" or "read as no traffic")
        if not fill then
          break
        end
      end
    end
    previous, unknown = point.value and point or previous, point.value and 0 or unknown + 1
  end
end

---@param reading cistern.trace.Reading
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
---@return cistern.trace.Series one with its points in order
function series.combine(reading, options, note)
  local list = series.chosen(reading.series, options)
  for _, one in ipairs(list) do
    one.points = points.sorted(one.points)
    if one.partial and #list > 1 then
      throw(
        "'%s' is PartialData, so a sum would be too low; fetch the rest, or a shorter time",
        one.name:sub(1, 80)
      )
    elseif one.partial then
      note "the reply is PartialData: it covers only a part of the time that was asked for"
    end
  end
  local totals = named_totals(list)
  local parts = #totals ~= 1 and list or filter(list, function(one)
    return one ~= totals[1]
  end)
  if not (options.sum or options.series or all_same(parts, measure)) then
    local message =
      "%s: the series seem to measure different things (%s); choose with --series, or add them with --sum"
    throw(message, list[1].points[1] and points.place(list[1].points[1]) or "line 1", names_of(list))
  end
  units.settle(list, reading, options, note)
  if #list == 1 then
    return list[1]
  end

  for _, one in ipairs(list) do
    if one.per ~= list[1].per then
      throw("%s have different units; choose one with --series", names_of { list[1], one })
    end
  end
  local rows = rows_of(list)
  local total = find_total(list, rows, reading, options)
  if total then
    note("'%s' is the total of the %d series, so only it was read", total.name:sub(1, 80), #list)
    return total
  end
  for _, one in ipairs(list) do
    fill_holes(one, rows, options.gaps or reading.gaps, note)
  end
  note("%d series were added up (%s); --series chooses among them", #list, names_of(list))
  return { name = "", points = rows, per = list[1].per }
end

return series
