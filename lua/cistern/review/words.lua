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

---@param names string[]
---@param most? integer
---@return string
function words.names(names, most)
  local quoted = {}
  for i, name in ipairs(names) do
    quoted[i] = words.name(name)
  end
  return words.list(quoted, most)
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

---@param count number
---@param noun string
---@param plural? string
---@return string text such as "1 key" or "1,200 keys"
function words.count(count, noun, plural)
  local text = figures.count(count)
  return ("%s %s"):format(text, text == "1" and noun or plural or noun .. "s")
end

return words
