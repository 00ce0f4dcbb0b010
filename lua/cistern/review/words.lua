-- Names, counts and lists inside a review's sentences.

local figures = require "cistern.output.figures"
local terminal = require "cistern.output.terminal"

local words = {}

local WIDEST_NAME = 72

---@param name string
---@return string
function words.name(name)
  return ("'%s'"):format((terminal.cut(terminal.printable(name), WIDEST_NAME)))
end

---@param items string[]
---@param most? integer to spell out; 4
---@return string text such as "a, b and 3 more"
function words.list(items, most)
  local shown = #items > (most or 4) and (most or 4) or #items - 1
  local last = #items - shown > 1 and ("%d more"):format(#items - shown) or items[#items]
  return shown > 0 and ("%s and %s"):format(table.concat(items, ", ", 1, shown), last) or last or ""
end

---As many as are quick to read.
---@param names string[]
---@param most? integer
---@return string
function words.names(names, most)
  local quoted, length, fitting = {}, 0, 1
  for i, name in ipairs(names) do
    quoted[i] = words.name(name)
    length = length + #quoted[i]
    fitting = length <= WIDEST_NAME and i or fitting
  end
  return words.list(quoted, math.min(fitting, most or 4))
end

---@param seconds number of the clock
---@return string text such as "4 min 25 s"
function words.period(seconds)
  if seconds < 120 then
    return ("%.0f s"):format(seconds)
  end
  local is_long = seconds >= 7200
  local count = math.floor(is_long and seconds / 60 or seconds)
  local large = ("%s %s"):format(figures.count(math.floor(count / 60)), is_long and "h" or "min")
  return count % 60 == 0 and large or ("%s %d %s"):format(large, count % 60, is_long and "min" or "s")
end

---A mean, to the precision that it deserves.
---@param value number
---@return string
function words.number(value)
  return value >= 9.95 and figures.count(value) or (("%.1f"):format(value):gsub("%.0$", ""))
end

---@param share number
---@return string
function words.percent(share)
  share = math.min(share, 1)
  return (share < 0.01 or share > 0.99) and figures.percent(share) or words.number(share * 100) .. "%"
end

return words
