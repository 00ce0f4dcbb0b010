-- Numbers and durations as people read them.
local figures = {}

---@param value number
---@return string text such as 1,234,567
function figures.count(value)
  return (("%.0f"):format(value):reverse():gsub("(%d%d%d)", "%1,"):reverse():gsub("^,", ""))
end

---Three significant digits, or all of the whole ones.
---@param value number
---@return string
function figures.number(value)
  return value >= 999.5 and figures.count(value) or ("%.3g"):format(value)
end

---For a narrow column: one decimal below 10, and none above.
---@param value number
---@return string
function figures.short_number(value)
  return (value < 9.95 and value % 1 ~= 0 and "%.1f" or "%.0f"):format(value)
end

---@param share number
---@return string
function figures.percent(share)
  return (share > 0 and share < 1e-5 and "<0.001" or figures.number(share * 100)) .. "%"
end

local UNITS = {
  { from = 2 * 86400, seconds = 86400, name = "days", short = "d" },
  { from = 2 * 3600, seconds = 3600, name = "h" },
  { from = 2 * 60, seconds = 60, name = "min" },
  { from = 0.9995, seconds = 1, name = "s" },
  { from = -math.huge, seconds = 0.001, name = "ms" },
}

---@param seconds number
---@param is_short? boolean for a narrow column
---@return string text such as "1.25 ms", or in short "1.2ms"
function figures.duration(seconds, is_short)
  for _, unit in ipairs(UNITS) do
    if seconds >= unit.from and seconds ~= 0 then
      local amount = math.max(seconds / unit.seconds, 0.001)
      return is_short and figures.short_number(amount) .. (unit.short or unit.name)
        or figures.number(amount) .. " " .. unit.name
    end
  end
  return "0"
end

---@param count number
---@param noun string
---@param plural? string
---@return string text such as "1 key" or "1,200 keys"
function figures.counted(count, noun, plural)
  local text = figures.count(count)
  return ("%s %s"):format(text, text == "1" and noun or plural or noun .. "s")
end

return figures
