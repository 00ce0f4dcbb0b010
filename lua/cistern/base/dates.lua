-- Gregorian dates as a count of days from 1970-01-01, offsets from UTC, and times as text.
local floor = math.floor

local dates = { DAY = 86400 }

local DAYS_BEFORE = { 0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365 }

---@param year integer
---@return boolean
function dates.is_leap(year)
  return year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
end

---A day past the end of its month counts on into the next.
---@param year integer
---@param month integer 1 to 13
---@param day integer
---@return integer
function dates.days(year, month, day)
  local past = year - 1
  local leap_days = floor(past / 4) - floor(past / 100) + floor(past / 400) - 477
  local this_leap_day = month > 2 and dates.is_leap(year) and 1 or 0
  return (year - 1970) * 365 + leap_days + DAYS_BEFORE[month] + this_leap_day + day - 1
end

---@param year integer
---@param month integer
---@return integer
function dates.month_length(year, month)
  return dates.days(year, month + 1, 1) - dates.days(year, month, 1)
end

---@param days integer
---@return integer year
---@return integer month
---@return integer day
function dates.date(days)
  local date = os.date("!*t", days * dates.DAY) --[[@as { year: integer, month: integer, day: integer }]]
  return date.year, date.month, date.day
end

---@param days integer
---@return integer weekday 0 for Sunday
function dates.weekday(days)
  return (days + 4) % 7
end

---The first day on or after `days` that is that weekday.
---@param days integer
---@param weekday integer
---@return integer
function dates.on_or_after(days, weekday)
  return days + (weekday - dates.weekday(days)) % 7
end

---@param text string such as "+08:00", "UTC-5" or "Z", in either case
---@return integer? seconds east of UTC
function dates.offset(text)
  text = text:upper():gsub("^UTC", ""):gsub("^GMT", "")
  if text == "" or text == "Z" then
    return 0
  end
  local sign, hours, minutes = text:match("^([+-])(%d%d?):?(%d%d)$")
  if not sign then
    minutes, sign, hours = 0, text:match("^([+-])(%d%d?)$")
  end
  if sign and tonumber(hours) <= 14 and tonumber(minutes) < 60 then
    return (sign == "-" and -60 or 60) * (tonumber(hours) * 60 + tonumber(minutes))
  end
end

---@param wall number civil time in seconds, counted as if it were UTC
---@param format? string as for os.date; by default "2026-11-11 00:00", with seconds if there are any
---@return string
function dates.format(wall, format)
  format = format or wall % 60 < 1 and "%Y-%m-%d %H:%M" or "%Y-%m-%d %H:%M:%S"
  return os.date("!" .. format, floor(wall)) --[[@as string]]
end

---@param time number Unix time
---@return string text "2026-11-11T00:00:00Z"
function dates.iso(time)
  return dates.format(time, "%Y-%m-%dT%H:%M:%SZ")
end

return dates
