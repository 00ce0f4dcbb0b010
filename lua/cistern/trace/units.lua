-- Tells counts from rates and from running totals, by what a series is called and how its values move.
local exceptions = require "cistern.base.exceptions"
local points = require "cistern.trace.points"

local throw = exceptions.throw

local units = {}

local SECONDS = {}
for seconds, words in pairs {
  [1] = "s sec secs second seconds sek sekunde seconde segundo",
  [60] = "m min mins minute minutes minuto",
  [3600] = "h hr hour hours stunde heure hora",
  [86400] = "d day days",
} do
  for word in words:gmatch "%a+" do
    SECONDS[word] = seconds
  end
end
local ABBREVIATIONS =
  { rps = 1, qps = 1, tps = 1, reqps = 1, rpm = 60, qpm = 60, tpm = 60, reqpm = 60, rph = 3600 }
local CHINESE = { ["每秒"] = 1, ["/秒"] = 1, ["每分"] = 60, ["/分"] = 60 }

local function length_of(count, unit)
  local seconds = SECONDS[unit] and (tonumber(count) or 1) * SECONDS[unit]
  return seconds and seconds > 0 and seconds or nil
end

-- Of a PromQL expression or the name of a recording rule.
local function query_period(text)
  local factor = tonumber(text:match "%*%s*(%d+)" or text:match "(%d+)%s*%*" or "")
  if text:find "%f[%a]i?rate%s*%(" or text:find "[%s:_]i?rate_?%d+[smh]" or text:find ":[%w_]*rate$" then
    return factor and factor > 0 and factor % 60 == 0 and factor or 1
  end
  local window = text:match "increase%s*%(.-%[(%d+%a)[%]:]" or text:match "[:_]increase_?(%d+%a)"
  local seconds = window and length_of(window:match "(%d+)(%a)")
  local divisor = tonumber(text:match "%)%s*/%s*(%d+)%s*$" or "") or 1
  return seconds and divisor > 0 and seconds / divisor or nil
end

-- Lower case, without labels and paths, whose words say nothing about the unit.
local function plain(text)
  return (" " .. text:sub(1, 400):gsub("^%u* ?/%S*", ""))
    :gsub("%b{}", "")
    :gsub("%s/%a%S*/%S*", "")
    :gsub("(%l)(%u)", "%1 %2")
    :lower()
end

-- The seconds that a header, a label or a query says its values are per.
local function period_of(text)
  text = plain(text)
  local period = query_period(text)
  text = text:gsub("[_-]", " "):gsub("persec", " per sec"):gsub("permin", " per min")
  for _, pattern in ipairs { "%f[%a]p[aeor][ro]%s+(%d*)%s*(%a+)", "[%w%s]/%s*(%d*)%s*(%a+)%f[^%w/]" } do
    for count, unit in text:gmatch(pattern) do
      period = period or length_of(count, unit)
    end
  end
  for word in text:gmatch "%a+" do
    period = period or ABBREVIATIONS[word]
  end
  for word, seconds in pairs(CHINESE) do
    period = period or text:find(word, 1, true) and seconds
  end
  return period
end

local function named_as_counter(name)
  name = plain(name)
  return not name:find "rate%s*%("
    and not name:find "increase%s*%("
    and (
      name:find "%w_total%f[%W]"
      or name:find "_seconds_count%f[%W]"
      or name:find "%w_bucket%f[%W]"
      or name:find "cumulative"
      or name:find "running total"
      or name:find "%f[%a]counter%f[%A]"
    )
end

-- Whether the values fall more than a counter's restarts explain; whether they rise as a counter must, to be told
-- from a few counts; and whether they could hardly be anything else.
local function movement(known)
  local rises, restarts, largest, whole = 0, 0, 0, true
  for i = 2, #known do
    local before, value = known[i - 1].value, known[i].value
    if value < before and value > before / 2 and value > 2 * largest then
      return true, false, false
    end
    rises, restarts = rises + (value > before and 1 or 0), restarts + (value < before and 1 or 0)
    largest, whole = math.max(largest, value - before), whole and value % 1 == 0
  end
  local evident = whole and #known >= 10 and rises >= 0.8 * #known and known[1].value > 50 * largest
  return restarts > 1 + #known / 10, rises >= 3 + 3 * restarts, evident
end

-- A query whose step is shorter than the time between scrapes repeats each reading, which would make a rush of
-- each rise. The first reading's age is unknown, so it goes too.
local function without_repeats(known, note)
  local changes, holds, most, usual = {}, {}, 0, 1
  for i = 2, #known do
    if known[i].value ~= known[i - 1].value then
      local hold = changes[1] and i - changes[#changes]
      changes[#changes + 1] = i
      if hold then
        holds[hold] = (holds[hold] or 0) + 1
        most, usual = math.max(most, holds[hold]), holds[hold] > most and hold or usual
      end
    end
  end
  if usual == 1 or most < 3 or most * 2 < #changes then
    return known
  end
  note "the counter was read less often than the file's step, so each rise was spread back to the reading before"
  local kept = {}
  for k, i in ipairs(changes) do
    for repeated = k > 1 and changes[k - 1] + usual or i, i - usual, usual do
      kept[#kept + 1] = known[repeated]
    end
    kept[#kept + 1] = known[i]
  end
  return kept
end

-- A counter says how many came between two readings, however far apart, so it leaves no gap.
local function differences(series, note)
  local known, rates = without_repeats(points.known(series.points), note), {}
  local step = points.usual_step { series }
  local fastest = 0
  for i = 2, #known do
    fastest = math.max(fastest, (known[i].value - known[i - 1].value) / (known[i].time - known[i - 1].time))
  end
  for i = 2, #known do
    local from, to = known[i - 1], known[i]
    local length = to.time - from.time
    local rate, rows = (to.value - from.value) / length, math.max(math.floor(length / step + 0.5), 1)
    if rate < 0 and to.value / length > 10 * fastest and to.value > 100 then
      local message = "%s: the counter falls, but not to zero, as a sum of counters does when one restarts; "
        .. "export sum(rate(...)) and pass --per 1s"
      throw(message, points.place(to))
    elseif rate < 0 then
      rate = to.value / length
      note "a counter restarted, and what it counted just before that is not in the file"
    end
    if #rates + rows > points.MAX_ROWS then
      throw("%s: the gap after it makes more than %d rows", points.place(from), points.MAX_ROWS)
    end
    for k = 0, rows - 1 do
      rates[#rates + 1] = { time = from.time + k * length / rows, value = rate, line = from.line }
    end
  end
  series.points, series.per = rates, 1
end

-- Its name, and the header over its values.
local function title_of(series)
  local header = series.about and series.about[1] or series.name
  return header == series.name and header or series.name .. " " .. header
end

-- Counters are judged together, as an idle one looks like nothing.
local function are_counters(list, reading, per, note)
  local named, falling, rising, evident = true, false, false, false
  for _, series in ipairs(list) do
    local falls, rises, surely = movement(points.known(series.points))
    named = named
      and not series.per
      and named_as_counter(title_of(series))
      and not period_of(title_of(series))
    falling, rising, evident = falling or falls, rising or rises, evident or surely
  end
  if falling then
    return false
  elseif
    reading.any_unit and (named and (rising or not per) or evident and not per)
    or named and rising and not per
  then
    note "the values were read as a counter's running total; --values counts reads them as they are"
    return true
  elseif evident then
    note "the values only rise; if they are a running total, pass --values counter"
  end
  return false
end

-- Returns nothing for counts per row, which "per minute" over rows of a minute are too.
local function stated_period(series, step, reading, note)
  for i, text in ipairs { series.name, (table.unpack or unpack)(series.about or {}) } do
    local period = period_of(text)
    if period and period == step then
      return nil
    elseif period and (i <= 2 or period <= 3600) then -- a title's "per day" is about the report
      note("the values were read as rates per %g s, as '%s' says", period, text:gsub("%b{}", ""):sub(1, 60))
      return period
    end
  end
  if reading.any_unit then
    local message = "the reply does not say what its values are; pass --per 1s for a rate(), --per 5m for an "
      .. "increase(...[5m]), --values counter for a counter, or --values counts for requests in each step"
    throw(message)
  elseif series.no_counts then
    local message =
      "'%s' has fractions, so it is no Sum of requests; pass --per 1s if it is a rate, or --values counts"
    throw(message, series.name:sub(1, 80))
  elseif step and step ~= 1 and plain(title_of(series)):find "%f[%a]rate%f[%A]" then
    local message = "%s: '%s' is a rate, but per what time? Pass --per 1s or --per 1m, or --values counts"
    throw(message, points.place(series.points[1]), title_of(series):sub(1, 60))
  end
end

---Sets each series' `per`, and turns a counter into rates.
---@param list cistern.trace.Series[] with their points in order
---@param reading cistern.trace.Reading
---@param options cistern.TraceOptions
---@param note cistern.trace.Note
function units.settle(list, reading, options, note)
  if options.values and options.per then
    throw "give either --per or --values"
  end
  local values = options.values or are_counters(list, reading, options.per, note) and "counter"
  local step = not (values or options.per) and points.usual_step(list) or nil
  for _, series in ipairs(list) do
    if values == "counter" then
      differences(series, note)
    else
      series.per = not values and (options.per or series.per or stated_period(series, step, reading, note))
        or nil
    end
  end
end

return units
