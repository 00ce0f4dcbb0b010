-- Reads a column of counts. The whole column decides whether a comma or a point is the decimal mark.
local exceptions = require "cistern.base.exceptions"

local throw = exceptions.throw

local numbers = {}

local LONGEST = 48
local OTHER = { ["."] = ",", [","] = "." }
local MULTIPLIERS = { [""] = 1, k = 1e3, K = 1e3, M = 1e6, Mil = 1e6 }
-- Grafana writes the panel's unit into each cell. The value is the seconds that the unit is per.
local UNITS =
  { ["req/s"] = 1, reqps = 1, rps = 1, ["ops/s"] = 1, ["req/min"] = 60, rpm = 60, ["ops/min"] = 60 }
local MISSING = {}
for word in ("- -- null nan na n/a #n/a none undefined"):gmatch("%S+") do
  MISSING[word] = true
end

---Whether a cell says that there is no value.
---@param text string?
---@return boolean
function numbers.missing(text)
  return text == nil or text == "" or MISSING[text:lower()] == true
end

-- Returns the digits with their marks, the factor that follows them, and the unit's seconds.
local function split(text)
  if #text > LONGEST then
    return nil
  end
  local digits, rest = text:gsub("\226\128\153", "'"):match("^'?%+?([%d.,][%d.,' ]*)(.*)$")
  if not digits or not digits:find("%d") then
    return nil
  end
  digits = digits:gsub("[' ](%d%d%d)%f[%D]", "%1"):gsub(" +$", "")
  local exponent = rest:match("^[eE]([+-]?%d%d?)$")
  if digits:find("[' ]") then
    return nil
  elseif exponent then
    return digits .. "e" .. exponent, 1
  elseif MULTIPLIERS[rest] or UNITS[rest] then
    return digits, MULTIPLIERS[rest] or 1, UNITS[rest]
  end
  local multiplier, unit = rest:match("^(%a+) +(%S+)$")
  if MULTIPLIERS[multiplier] and UNITS[unit] then
    return digits, MULTIPLIERS[multiplier], UNITS[unit]
  end
end

---Whether a cell looks like a count, in any spelling.
---@param text string?
---@return boolean
function numbers.plausible(text)
  return text ~= nil and split((text:gsub("^%-", ""))) ~= nil
end

-- The decimal mark that these digits prove, if they prove one.
local function proven_mark(digits)
  local before, mark, after = digits:match("^(.*)([.,])(.*)$")
  if not mark then
    return nil
  elseif before:find(mark, 1, true) then
    return OTHER[mark]
  elseif not (after:find("^%d%d%d$") and before:find("^[1-9]%d?%d?$")) then
    return mark
  end
end

local function find_mark(cells, lines, separator)
  local doubtful, small_whole, padded
  for i, text in ipairs(cells) do
    local digits = split(text) or ""
    local mark = proven_mark(digits)
    if mark then
      return mark
    elseif digits:find("[.,]") then
      doubtful, padded = doubtful or i, padded or digits:find("0$")
    else
      small_whole = small_whole or digits:find("^[1-9]%d?%d?$")
    end
  end
  local seen = doubtful and cells[doubtful]:match("[.,]")
  if not seen or (seen == "." and separator == ",") then
    return "."
  elseif small_whole and padded then -- no format of decimals writes both 950 and 1,200
    return OTHER[seen]
  end
  local message = "line %d: '%s' may hold a decimal mark or a thousands separator; "
    .. "pass --decimal point or --decimal comma"
  throw(message, lines[doubtful], cells[doubtful])
end

local function value_of(digits, mark)
  local whole, fraction = digits:match("^([^" .. mark .. "]*)(.*)$")
  local group = "%" .. OTHER[mark]
  if whole:find(group) and not (whole:find(group .. "%d%d%d$") and whole:find("^%d%d?%d?" .. group)) then
    return nil
  end
  return not fraction:find("[.,]", 2) and tonumber(whole:gsub(group, "") .. fraction:gsub(",", "."))
end

---@param cells string[] none of them missing
---@param lines integer[] the line of each
---@param separator string the file's
---@param mark? "."|"," the decimal mark, if it is known
---@return number[] values
---@return number? period the seconds that the values are per, if the cells say so
function numbers.column(cells, lines, separator, mark)
  mark = mark or find_mark(cells, lines, separator)
  local values, period = {}, nil
  for i, text in ipairs(cells) do
    local digits, factor, per = split(text)
    local value = digits and value_of(digits, mark)
    if not value then
      local cause = "is not a number"
      if digits then
        cause = ("is not a number with '%s' as its decimal mark"):format(mark)
      elseif numbers.plausible(text) then
        cause = "is negative"
      end
      throw("line %d: the count '%s' %s", lines[i], text:sub(1, LONGEST), cause)
    elseif per and period and per ~= period then
      throw("line %d: '%s' has another unit than the rows above", lines[i], text)
    end
    values[i], period = (value + 0.0) * factor, per or period
  end
  return values, period
end

return numbers
