-- A calendar's window in time: reads `from` and `to`, and finds when it next occurs.
local dates = require "cistern.base.dates"
local schema = require "cistern.base.schema"
local sizing = require "cistern.policy.sizing"

local DAY, floor = dates.DAY, math.floor

local window = {}

local WEEKDAYS = { [0] = "sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday" }
local FORMS = '"HH:MM", "Fri HH:MM", "MM-DD HH:MM" or "YYYY-MM-DD HH:MM"'

local function weekday_of(word)
  for number = 0, 6 do
    if #word >= 3 and WEEKDAYS[number]:sub(1, #word) == word:lower() then
      return number
    end
  end
end

local function parse_clock(text)
  local hour, minute, second = text:match("^(%d%d?):(%d%d):(%d%d)$")
  if not hour then
    second, hour, minute = 0, text:match("^(%d%d?):(%d%d)$")
  end
  if not hour then
    return nil, "expected " .. FORMS
  end
  hour, minute, second = tonumber(hour), tonumber(minute), tonumber(second)
  local clock = hour * 3600 + minute * 60 + second
  if minute > 59 or second > 59 or clock > DAY then
    return nil, "there is no such time of day"
  end
  return clock
end

local function parse_date(text)
  if text == "" then
    return { kind = "daily" }
  elseif weekday_of(text) then
    return { kind = "weekly", weekday = weekday_of(text) }
  end
  local year, month, day = text:match("^(%d%d%d%d)[-/.](%d%d?)[-/.](%d%d?)$")
  if not year then
    -- Only this spelling: 11/12 and 11.12 are each read both ways round.
    month, day = text:match("^(%d%d?)%-(%d%d?)$")
  end
  year, month, day = tonumber(year), tonumber(month), tonumber(day)
  if not month then
    return nil, "expected " .. FORMS
  elseif month < 1 or month > 12 then
    return nil, ("there is no month %d; the month comes before the day"):format(month)
  elseif day < 1 or day > dates.month_length(year or 2000, month) then
    return nil, ("month %d has no day %d"):format(month, day)
  end
  return { kind = year and "once" or "yearly", year = year, month = month, day = day }
end

---@class cistern.Moment
---@field kind "daily"|"weekly"|"yearly"|"once"
---@field clock integer seconds from midnight
---@field weekday integer
---@field year integer
---@field month integer
---@field day integer

---The reader of `from` and `to`.
---@param name string
---@param value any
---@return cistern.Moment?
---@return string? message
function window.moment(name, value)
  local moment, clock, problem
  if type(value) == "string" and #value <= 64 then
    local text = value:gsub("(%d)[Tt](%d)", "%1 %2")
    local date, time = text:match("^%s*(%S+)%s+(%S+)%s*$")
    clock, problem = parse_clock(time or text:match("^%s*(.-)%s*$"))
    if clock then
      moment, problem = parse_date(date or "")
    end
  end
  if not moment then
    return nil, ("%s = %s: %s"):format(name, schema.show(value), problem or ("expected " .. FORMS))
  end
  moment.clock = clock
  return moment
end

---The reader of one weekday.
---@type cistern.Reader
function window.weekday(name, value)
  local weekday = type(value) == "string" and weekday_of(value)
  if not weekday then
    return nil, ('%s: %s is not a day of the week, such as "Fri"'):format(name, schema.show(value))
  end
  return weekday
end

---The reader of a set of weekdays: "Mon-Fri", "Sat, Sun" or { "Sat", "Sun" }.
---@type cistern.Reader
function window.days(name, value)
  local set = {}
  for _, text in ipairs(type(value) == "table" and value or { value }) do
    if type(text) ~= "string" or #text > 128 then
      return nil, ('%s must be such as "Mon-Fri", not %s'):format(name, schema.show(text))
    end
    for range in text:gsub("%s*%-%s*", "-"):gmatch("[^,;%s]+") do
      local first_word, last_word = range:match("^([^-]+)%-([^-]+)$")
      local first, problem = window.weekday(name, first_word or range)
      local last, last_problem = window.weekday(name, last_word or range)
      if not (first and last) then
        return nil, problem or last_problem
      end
      for day = first, first + (last - first) % 7 do
        set[day % 7] = true
      end
    end
  end
  if not next(set) then
    return nil, name .. " names no day"
  end
  return set
end

local function wall_of(moment, year)
  return dates.days(year, moment.month, moment.day) * DAY + moment.clock
end

-- Each kind of window has its `rarity`, and calls `try(from, to)` with wall times, in order, from a little
-- before the day `today` until that returns something.
local KINDS = {}

KINDS.daily = { rarity = 1 }
function KINDS.daily.search(w, today, try)
  for day = today - 2, today + 15 do
    local ends = w.to.clock > w.from.clock and day or day + 1
    local found = (not w.days or w.days[dates.weekday(day)])
      and try(day * DAY + w.from.clock, ends * DAY + w.to.clock)
    if found then
      return found
    end
  end
end

KINDS.weekly = { rarity = 2 }
function KINDS.weekly.search(w, today, try)
  local length = ((w.to.weekday - w.from.weekday) * DAY + w.to.clock - w.from.clock) % (7 * DAY)
  length = length > 0 and length or 7 * DAY -- from "Mon 00:00" to "Sun 24:00"
  for week = -2, 2 do
    local from = dates.on_or_after(today + week * 7, w.from.weekday) * DAY + w.from.clock
    local found = try(from, from + length)
    if found then
      return found
    end
  end
end

KINDS.yearly = { rarity = 3 }
function KINDS.yearly.search(w, today, try)
  local this_year = dates.date(today - 2)
  local spans_new_year = wall_of(w.to, 2000) <= wall_of(w.from, 2000)
  -- Leap days can be eight years apart.
  for year = this_year - (spans_new_year and 1 or 0) - (w.weekday and 1 or 0), this_year + 9 do
    local day = dates.days(year, w.from.month, w.from.day)
    local shift = w.weekday and (dates.on_or_after(day, w.weekday) - day) * DAY or 0
    local found = w.from.day <= dates.month_length(year, w.from.month)
      and try(wall_of(w.from, year) + shift, wall_of(w.to, spans_new_year and year + 1 or year) + shift)
    if found then
      return found
    end
  end
end

KINDS.once = { rarity = 4 }
function KINDS.once.search(w, _, try)
  return try(wall_of(w.from, w.from.year), wall_of(w.to, w.to.year))
end

---@class cistern.Window
---@field name string
---@field from cistern.Moment
---@field to cistern.Moment
---@field timezone cistern.Zone
---@field days? table<integer, boolean>
---@field weekday? integer
---@field warm_up number
---@field cool_down number
---@field min? integer
---@field max? integer
---@field use? cistern.Policy
---@field replaces_default? boolean a default policy is not run while it is open

---@param w cistern.Window
---@return string? problem
function window.check(w)
  local from, to = w.from, w.to
  if not (from and to) then
    return "it needs both from and to"
  elseif from.kind ~= to.kind then
    return ("from is %s and to is %s; write both the same way"):format(from.kind, to.kind)
  elseif w.days and from.kind ~= "daily" then
    return 'days goes with times of day alone, such as from = "09:00"'
  elseif w.weekday and from.kind ~= "yearly" then
    return "weekday goes with a yearly date; use days for a window that comes every week"
  elseif from.kind == "once" and wall_of(to, to.year) <= wall_of(from, from.year) then
    return "to is not after from"
  end
  for key, value in pairs(from) do
    if to[key] ~= value then
      return nil
    end
  end
  return 'from and to are the same; a whole day is from "00:00" to "24:00"'
end

---Where windows overlap, the rarer one wins.
---@param w cistern.Window
---@return integer
function window.rarity(w)
  return KINDS[w.days and "weekly" or w.from.kind].rarity
end

local last = {} -- every window of a calendar asks about the same moment

---The first occurrence that ends after `time`.
---@param w cistern.Window
---@param time number Unix time
---@return { from: number, to: number }?
function window.occurrence(w, time)
  local zone = w.timezone
  if last.zone ~= zone or last.time ~= time then
    last = { zone = zone, time = time, wall = zone:to_wall(time) }
  end
  local wall = last.wall
  return KINDS[w.from.kind].search(w, floor(wall / DAY), function(from_wall, to_wall)
    if to_wall > wall - DAY then
      local from, to = zone:to_unix(from_wall), zone:to_unix(to_wall, true)
      return to > time and to > from and { from = from, to = to } or nil
    end
  end)
end

local function describe(w, occurrence)
  local bounds = sizing.bounds[w.use or false] or {}
  return {
    name = w.name,
    timezone = w.timezone.name,
    warm_from = occurrence.from - w.warm_up,
    from = occurrence.from,
    to = occurrence.to,
    cool_until = occurrence.to + w.cool_down,
    from_offset = w.timezone:offset(occurrence.from),
    to_offset = w.timezone:offset(occurrence.to),
    min = w.min or bounds.min,
    max = w.max or bounds.max,
  }
end

local function sooner(a, b)
  return a.from < b.from or a.from == b.from and a.name < b.name
end

---@class cistern.Calendar
---@field [integer] cistern.Window
---@field default? table|cistern.Policy
---@field policy? cistern.Policy

-- The soonest of these occurrences that are not yet in the list, up to its `most`. Only the times are sorted, which
-- takes none of the script's instructions.
local function add_soonest(list, found, most, seen)
  local starts, at = {}, {}
  for _, one in ipairs(found) do
    if not at[one.from] then
      starts[#starts + 1], at[one.from] = one.from, {}
    end
    table.insert(at[one.from], one)
  end
  table.sort(starts)
  for i = 1, math.min(#starts, 2 * most) do
    table.sort(at[starts[i]], sooner)
    for _, one in ipairs(at[starts[i]]) do
      local key = #list < most and ("%s %s %s"):format(one.name, one.from, one.to)
      if key and not seen[key] then
        seen[key], list[#list + 1] = true, describe(one.window, one)
      end
    end
  end
end

local REPEATS = 3

---The next few occurrences of every window, soonest first. If they pass `most`, repeats go first.
---@param calendars table<cistern.Calendar, boolean>
---@param time number
---@param most integer
---@return table[]
function window.upcoming(calendars, time, most)
  local list, seen, found = {}, {}, {}
  for windows in pairs(calendars) do
    for _, w in ipairs(windows) do
      found[#found + 1] = { window = w, to = time - w.cool_down }
    end
  end
  for _ = 1, REPEATS do
    local earlier = #list < most and found or {}
    found = {}
    for _, one in ipairs(earlier) do
      local w = one.window
      local next_one = window.occurrence(w, one.to)
      found[#found + 1] = next_one and { window = w, name = w.name, from = next_one.from, to = next_one.to }
    end
    add_soonest(list, found, most, seen)
  end
  table.sort(list, sooner)
  return list
end

return window
