-- Time zones, read from the system's TZif files (RFC 8536), so the process's own TZ is never touched.
-- A "wall" time is civil time in seconds, counted as if it were UTC.
local dates = require "cistern.base.dates"
local host = require "cistern.base.host"

local DAY, floor = dates.DAY, math.floor

---@class cistern.Zone
---@field name string
---@field private times number[] when the offset changes
---@field private offsets number[] from each of those times on; index 0 is before the first
---@field private rule? fun(time: number): number the offset after the last of those times
local Zone = {}
Zone.__index = Zone

---@param time number Unix time
---@return number seconds east of UTC
function Zone:offset(time)
  local low, high = 0, #self.times
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if self.times[middle] <= time then
      low = middle
    else
      high = middle - 1
    end
  end
  return low == #self.times and self.rule and self.rule(time) or self.offsets[low]
end

---@param time number Unix time
---@return number wall
function Zone:to_wall(time)
  return time + self:offset(time)
end

---A time that the clocks skip moves forward by the length of the gap. Of a time that they repeat, this gives
---the first, or with `last` the second.
---@param wall number
---@param last? boolean
---@return number time
function Zone:to_unix(wall, last)
  local early, late = wall - self:offset(wall - DAY), wall - self:offset(wall + DAY)
  if self:to_wall(late) == wall and (last or self:to_wall(early) ~= wall) then
    return late
  end
  return early
end

-- ---- The rule at the end of a file, such as "CET-1CEST,M3.5.0,M10.5.0/3" ----

local function seconds_of(text)
  local sign, hours, minutes, seconds = text:match("^([+-]?)(%d%d?%d?):?(%d?%d?):?(%d?%d?)$")
  local total = hours and tonumber(hours) * 3600 + (tonumber(minutes) or 0) * 60 + (tonumber(seconds) or 0)
  return total and (sign == "-" and -total or total)
end

-- Returns a function from a year to the wall time of the change.
local function parse_change(text)
  local date, clock = text:match("^([^/]*)/?(.*)$")
  local at = seconds_of(clock == "" and "2" or clock)
  local month, week, weekday = date:match("^M(%d%d?)%.([1-5])%.([0-6])$")
  local julian, day = date:match("^(J?)(%d%d?%d?)$")
  month, week, weekday, day = tonumber(month), tonumber(week), tonumber(weekday), tonumber(day)
  if at and month and week and weekday and month >= 1 and month <= 12 then
    return function(year)
      local first = week == 5 and dates.days(year, month + 1, -6) or dates.days(year, month, week * 7 - 6)
      return dates.on_or_after(first, weekday) * DAY + at
    end
  elseif at and day then
    return function(year)
      local counts_from_one = julian == "J" and not (day > 59 and dates.is_leap(year))
      return dates.days(year, 1, counts_from_one and day or day + 1) * DAY + at
    end
  end
end

local function parse_rule(text)
  local west, rest = text:gsub("<[%w+-]*>", "X"):match("^%a+([%d:+-]+)(.*)$")
  west = west and seconds_of(west)
  if not west then
    return nil
  elseif rest == "" then
    return function()
      return -west
    end
  end
  local summer_west, begins, ends = rest:match("^%a+([%d:+-]*),([^,]*),([^,]*)$")
  summer_west = summer_west == "" and west - 3600 or seconds_of(summer_west or "")
  begins, ends = parse_change(begins or ""), parse_change(ends or "")
  if not (summer_west and begins and ends) then
    return nil
  end
  return function(time)
    local year = dates.date(floor((time - west) / DAY))
    local from, to = begins(year) + west, ends(year) + summer_west
    -- In the south, summer spans New Year.
    local is_summer = from < to and time >= from and time < to or from >= to and (time >= from or time < to)
    return is_summer and -summer_west or -west
  end
end

-- ---- The file ----

local HEADER = 44

local function integer_at(data, at, size)
  local value = data:byte(at)
  value = value > 127 and value - 256 or value
  for i = at + 1, at + size - 1 do
    value = value * 256 + data:byte(i)
  end
  return value
end

-- Returns the counts of changes and types, and where the block ends; nothing if it is cut short.
local function measure_block(data, at, time_size)
  if #data < at + HEADER - 1 or data:sub(at, at + 3) ~= "TZif" then
    return nil
  end
  local sizes, counts, after = { 1, 1, time_size + 4, time_size + 1, 6, 1 }, {}, at + HEADER
  for i, size in ipairs(sizes) do
    counts[i] = integer_at(data, at + 16 + 4 * i, 4)
    if counts[i] < 0 then
      return nil
    end
    after = after + counts[i] * size
  end
  if after <= #data + 1 and counts[5] > 0 then
    return counts[4], counts[5], after
  end
end

local zone = {}

---@param name string
---@param data string a TZif file of version 2 or later
---@return cistern.Zone? zone nil if the file is damaged
function zone.parse(name, data)
  local _, _, start = measure_block(data, 1, 4)
  local changes, types, after = measure_block(data, start or #data, 8)
  if not changes then
    return nil
  end
  local times_at = start + HEADER
  local times, offsets = {}, {}
  for i = 0, changes do
    local kind = i == 0 and 0 or data:byte(times_at + changes * 8 + i - 1)
    offsets[i] = kind < types and integer_at(data, times_at + changes * 9 + kind * 6, 4)
    if not offsets[i] or math.abs(offsets[i]) >= DAY then
      return nil
    elseif i > 0 then
      times[i] = integer_at(data, times_at + (i - 1) * 8, 8)
    end
  end
  local footer = data:match("^\n([^\n]*)\n", after)
  local rule = footer and #footer < 100 and parse_rule(footer) or nil
  if rule or footer == "" then
    return setmetatable({ name = name, times = times, offsets = offsets, rule = rule }, Zone)
  end
end

local function capitalized(name)
  return (name:lower():gsub(" ", "_"):gsub("%f[%a]%a", string.upper))
end

local found = {}

---@param name string an IANA name such as "Asia/Shanghai", or an offset such as "+08:00" or "UTC+8"
---@return cistern.Zone? zone
---@return string? message
function zone.find(name)
  if found[name] then
    return found[name]
  end
  local offset = name ~= "" and dates.offset(name)
  local data = not offset and (host.read_zone(name) or host.read_zone(capitalized(name)))
  if offset then
    found[name] = setmetatable({ name = name, times = {}, offsets = { [0] = offset } }, Zone)
  elseif data then
    found[name] = zone.parse(name, data)
  elseif host.read_zone("Europe/London") then
    return nil, ('unknown time zone "%s"; use a name such as "Asia/Shanghai", or "+08:00"'):format(name)
  else
    return nil, ('cannot look up the time zone "%s": the tzdata package is not installed'):format(name)
  end
  if not found[name] then
    return nil, ('the file of the time zone "%s" is damaged'):format(name)
  end
  return found[name]
end

return zone
