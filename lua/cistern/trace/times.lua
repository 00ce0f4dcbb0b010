-- Reads the ways in which exports spell a time.
local dates = require "cistern.base.dates"

local times = { FIRST_SERIAL = 20000 }

local DAY = dates.DAY
local LONGEST = 80
local BEFORE_BARE_HOUR = { "^%d%d%d%d[/-]?%d%d[/-]?%d%d[t _-]%d%d$", "^%d%d/%a%a%a/%d%d%d%d:%d%d$" }
local MONTH_NAMES = "january february march april may june july august september october november december"
local MONTHS, numbered = { sept = 9 }, 0
for name in MONTH_NAMES:gmatch "%a+" do
  numbered = numbered + 1
  MONTHS[name], MONTHS[name:sub(1, 3)] = numbered, numbered
end

-- Hours east of UTC, for the abbreviations that have one meaning in practice. CST, IST and BST have several.
local ZONES =
  { wet = 0, west = 1, cet = 1, cest = 2, eet = 2, eest = 3, jst = 9, kst = 9, aest = 10, aedt = 11 }
ZONES.est, ZONES.edt, ZONES.mst, ZONES.mdt, ZONES.pst, ZONES.pdt = -5, -4, -7, -6, -8, -7

local function midnight(year_text, month, day)
  local year = tonumber(year_text, 10)
  if #year_text == 2 then
    year = year + (year < 70 and 2000 or 1900)
  elseif #year_text ~= 4 or year < 1970 then
    return nil
  end
  if month >= 1 and month <= 12 and day >= 1 and day <= dates.month_length(year, month) then
    return dates.days(year, month, day) * DAY
  end
end

local function read_date(text, order)
  local month
  for word in text:gmatch("%a+") do
    month = month or MONTHS[word]
  end
  if month then
    local a, b = text:match("^%D*(%d+)%D+(%d+)%D*$")
    if a and #a == 4 then
      a, b = b, a
    end
    return a and midnight(b, month, tonumber(a))
  end
  local a, b, c = text:match("^%D*(%d+)[^%w]+(%d+)[^%w]+(%d+)[^%w]*$")
  if not a then
    a, b, c = text:match("^(%d%d%d%d)(%d%d)(%d%d)%s*$")
  end
  if not a then
    return nil
  elseif #a == 4 or order == "ymd" then
    return midnight(a, tonumber(b), tonumber(c))
  elseif order == "dmy" then
    return midnight(c, tonumber(b), tonumber(a))
  end
  -- Nobody writes the month first with dots.
  return not text:find("%d%.%d") and midnight(c, tonumber(a), tonumber(b)) or nil
end

-- Returns the offset from UTC, false if the text states none, or nil if it is something else.
local function read_offset(text)
  local rest = text:gsub("%b()", ""):gsub("[%s%]]", "")
  if rest == "" then
    return false
  end
  return ZONES[rest] and ZONES[rest] * 3600 or dates.offset((rest:gsub("utc$", ""):gsub("(%d)%a+$", "%1")))
end

-- Returns the seconds since midnight and the text that follows.
local function read_clock(hour, minute, rest)
  local second, after = rest:match("^:(%d%d[.,]?%d*)(.*)$")
  second, rest = second and tonumber((second:gsub(",", "."))) or 0, after or rest
  local half, tail = rest:match("^%s*([ap])%.?m%.?(.*)$")
  if half then
    if hour < 1 or hour > 12 then
      return nil
    end
    hour, rest = hour % 12 + (half == "p" and 12 or 0), tail
  end
  local seconds = hour * 3600 + minute * 60 + second
  if minute < 60 and second < 61 and seconds <= DAY then
    return seconds, rest
  end
end

-- A spreadsheet writes 20251127 again as 20251127.0 or 2.0251127E+07.
local function digits_of(text)
  local number = text:find("^%d[.,]%d+[eE]%+?%d%d?$") and tonumber((text:gsub(",", ".")))
  return number and number % 1 == 0 and ("%.0f"):format(number) or (text:gsub("[.,]0*$", ""))
end

local function read_number(number)
  if number >= times.FIRST_SERIAL and number < 80000 then -- a spreadsheet's days since 1899
    return math.floor((number - 25569) * DAY + 0.5), "local"
  end
  for _, per_second in ipairs { 1, 1e3, 1e6, 1e9 } do
    if number >= 1e8 * per_second and number < 1e10 * per_second then
      return number / per_second, "utc"
    end
  end
end

---@alias cistern.trace.TimeKind
---| "utc" # an instant: Unix time
---| "local" # a date with no zone: counted as if it were UTC
---| "clock" # a time of day with no date: seconds since midnight

---@param text string
---@param order "dmy"|"mdy"|"ymd" how to read a date such as 01/02/2024
---@return number? seconds
---@return cistern.trace.TimeKind? kind
function times.parse(text, order)
  if #text > LONGEST then
    return nil
  end
  text = text:lower():gsub("^['%[]", "")
  if text:find("^%d+[.,]?%d*$") or text:find("^%d[.,]%d+e%+?%d%d?$") then
    local day, clock = digits_of(text):match("^([12][09]%d%d[01]%d[0-3]%d)(%d*)$")
    if not day or not (clock == "" or #clock == 4 or #clock == 6) then
      return read_number(tonumber((text:gsub(",", "."))))
    end
    text = clock == "" and day or day .. "t" .. clock
  end
  text = text:gsub("^(%d%d%d%d%d%d%d%d)[t _-](%d%d)(%d%d)(%d?%d?)", function(date, hour, minute, second)
    return ("%s %s:%s:%s"):format(date, hour, minute, second == "" and "00" or second)
  end)
  for _, date in ipairs(BEFORE_BARE_HOUR) do
    text = text:find(date) and text:sub(1, -4) .. " " .. text:sub(-2) .. ":00" or text
  end

  local date, hour, minute, rest = text:match("^(.-)t?%f[%d](%d%d?):(%d%d)(.*)$")
  if not date then
    local day = read_date(text, order)
    return day, day and "local"
  end
  local clock, zone = read_clock(tonumber(hour), tonumber(minute), rest)
  local offset = clock and read_offset(zone)
  if offset == nil then
    return nil
  elseif date == "" then
    return clock - (offset or 0), "clock"
  end
  local day = read_date(date:gsub("%s+at%s+$", ""), order)
  if day then
    return day + clock - (offset or 0), offset and "utc" or "local"
  end
end

---Ten digits are Unix time to `parse`, since only their column can tell.
---@param text string
---@return string? time such as "2025-11-27 00:00", if the text can be read as 2025112700
function times.compact_hour(text)
  local year, month, day, hour =
    digits_of(text:sub(1, LONGEST)):match("^'?([12][09]%d%d)(%d%d)(%d%d)([012]%d)$")
  local spelled = year and ("%s-%s-%s %s:00"):format(year, month, day, hour)
  return spelled and times.parse(spelled, "ymd") and spelled or nil
end

---@type cistern.Reader
function times.given_date(name, text)
  local wall, kind
  if type(text) == "string" and text:find "^%d%d%d%d%-" then
    wall, kind = times.parse(text, "ymd")
  end
  if not wall then
    return nil,
      ("%s takes a date such as 2026-11-11 or '2026-11-11 20:00', not '%s'"):format(name, tostring(text))
  end
  return { time = wall, zoned = kind == "utc", day_only = not text:find ":" }
end

return times
