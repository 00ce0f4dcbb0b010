-- Gregorian dates as a count of days from 1970-01-01, with no time zone.
local floor = math.floor

local civil = { DAY = 86400 }

local DAYS_BEFORE = { 0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365 }

---@param year integer
---@return boolean
function civil.is_leap(year)
  return year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
end

---A day past the end of its month counts on into the next.
---@param year integer
---@param month integer 1 to 13
---@param day integer
---@return integer
function civil.days(year, month, day)
  local past = year - 1
  local leap_days = floor(past / 4) - floor(past / 100) + floor(past / 400) - 477
  local this_leap_day = month > 2 and civil.is_leap(year) and 1 or 0
  return (year - 1970) * 365 + leap_days + DAYS_BEFORE[month] + this_leap_day + day - 1
end

---@param year integer
---@param month integer
---@return integer
function civil.month_length(year, month)
  return civil.days(year, month + 1, 1) - civil.days(year, month, 1)
end

---@param days integer
---@return integer year
---@return integer month
---@return integer day
function civil.date(days)
  local year, month = 1971 + floor(days / 365.2425), 12
  for _ = 1, 2 do
    year = civil.days(year, 1, 1) > days and year - 1 or year
  end
  while month > 1 and civil.days(year, month, 1) > days do
    month = month - 1
  end
  return year, month, days - civil.days(year, month, 1) + 1
end

---@param days integer
---@return integer weekday 0 for Sunday
function civil.weekday(days)
  return (days + 4) % 7
end

---The first day on or after `days` that is that weekday.
---@param days integer
---@param weekday integer
---@return integer
function civil.on_or_after(days, weekday)
  return days + (weekday - civil.weekday(days)) % 7
end

---@param wall number civil time in seconds, counted as if it were UTC
---@return string text "2026-11-11 00:00", with seconds if there are any
function civil.format(wall)
  local days, clock = floor(wall / civil.DAY), floor(wall % civil.DAY)
  local year, month, day = civil.date(days)
  local text = ("%04d-%02d-%02d %02d:%02d"):format(
    year,
    month,
    day,
    floor(clock / 3600),
    floor(clock / 60) % 60
  )
  return clock % 60 == 0 and text or ("%s:%02d"):format(text, clock % 60)
end

return civil
