-- What the readers of tables and replies give: series of points, before they are added up into a trace.
local dates = require "cistern.base.dates"
local exceptions = require "cistern.base.exceptions"
local tables = require "cistern.base.tables"

local throw = exceptions.throw

local points = { MAX_ROWS = 500000, SHORT_GAP = 10 }

---@class cistern.trace.Point
---@field time number
---@field value? number none if the file says that it is unknown
---@field line? integer none in JSON
---@field wall? number the local time that the file gave, if a zone has placed it
---@field row? integer its place in the sum of several series

---@class cistern.trace.Series
---@field name string
---@field points cistern.trace.Point[]
---@field about? string[] texts beside the name that may state the unit, the nearest first
---@field per? number the seconds that the values are per; none for counts per row
---@field no_counts? boolean its source counts in whole numbers, and these are not
---@field partial? boolean the source left some of it out

---@class cistern.trace.Reading
---@field series cistern.trace.Series[]
---@field dated boolean
---@field step? number if the format tells it
---@field gaps? "zero" if the format leaves out the rows with no traffic
---@field unplaced? boolean the times are local, and no zone was given
---@field columns? boolean the series stood side by side, as unrelated figures often do
---@field any_unit? boolean the source gives rates as readily as counts

---@param point cistern.trace.Point
---@return string place for a message
function points.place(point)
  return point.line and ("line %d"):format(point.line) or dates.iso(point.time)
end

---Puts points in order, and refuses two with one time.
---@param list cistern.trace.Point[]
---@return cistern.trace.Point[]
function points.sorted(list)
  table.sort(list, function(a, b)
    return a.time < b.time or (a.time == b.time and (a.wall or a.line or 0) > (b.wall or b.line or 0))
  end)
  local kept = {}
  for _, point in ipairs(list) do
    local other = kept[#kept]
    if not other or point.time - other.time >= 0.001 then
      kept[#kept + 1] = point
    elseif point.wall == other.wall then
      if (point.line or 0) > (other.line or 0) then
        point, other = other, point
      end
      local message = "%s: the same time as %s. If the clocks went back, pass --timezone with the file's zone; "
        .. "series need a column that names them; if each row is one request, pass --format log"
      throw(
        point.line and message or "%s: one series has this time twice",
        points.place(other),
        points.place(point)
      )
    elseif (point.value or 0) > 0 then -- some exports have an empty row for the hour that was skipped
      local message = "%s: the clocks skipped %s in the zone of --timezone, so the file is in another"
      throw(message, points.place(point), dates.format(point.wall or point.time))
    end
  end
  return kept
end

---The median time from a point to the next of its series.
---@param all { points: cistern.trace.Point[] }[] each in order
---@return number? step
function points.usual_step(all)
  local steps = {}
  for _, series in ipairs(all) do
    local list = series.points
    for i = 2, #list do
      steps[#steps + 1] = list[i].time - list[i - 1].time
    end
  end
  return tables.quantile(steps, 0.5)
end

---@param list cistern.trace.Point[]
---@return cistern.trace.Point[] known those with a value
function points.known(list)
  local known = {}
  for _, point in ipairs(list) do
    known[#known + 1] = point.value and point or nil
  end
  return known
end

---A point of a JSON reply.
---@param time number?
---@param value any a number, or one as text
---@return cistern.trace.Point
function points.of_reply(time, value)
  if not time or not (time >= 0 and time < 1e10) then
    return throw "a point of the reply has no time that can be read"
  elseif value == "NaN" or value ~= value or type(value) == "userdata" then
    return { time = time }
  end
  local number = tonumber(value)
  if not (number and number >= 0 and number < 1e100) then
    throw("%s: '%s' is not a number of requests", dates.iso(time), tostring(value):sub(1, 48))
  end
  return { time = time, value = number + 0.0 }
end

return points
