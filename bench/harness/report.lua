-- How figures are printed. Tables are Markdown, so that they can be pasted into the manual.
local report = {}

---A number with separators, and with decimals only when it is small.
---@param value number?
---@return string
function report.number(value)
  if not value then
    return "-"
  elseif math.abs(value) < 100 and value % 1 ~= 0 then
    return ("%.3g"):format(value)
  end
  local grouped = ("%.0f"):format(value):reverse():gsub("(%d%d%d)", "%1,")
  return (grouped:reverse():gsub("^(%-?),", "%1"))
end

local UNITS = { { 1, "s" }, { 1e-3, "ms" }, { 1e-6, "µs" } }

---@param seconds number?
---@return string
function report.time(seconds)
  if not seconds then
    return "-"
  elseif seconds == 0 then
    return "0"
  end
  for _, unit in ipairs(UNITS) do
    if seconds >= unit[1] then
      return report.number(seconds / unit[1]) .. " " .. unit[2]
    end
  end
  return report.number(seconds * 1e9) .. " ns"
end

---Prints rows under a header. The first column is aligned left, and the others right.
---@param header string[]
---@param rows string[][]
function report.table(header, rows)
  local widths, rule = {}, {}
  for column, title in ipairs(header) do
    widths[column] = math.max(3, utf8.len(title))
    for _, row in ipairs(rows) do
      widths[column] = math.max(widths[column], utf8.len(tostring(row[column])))
    end
    rule[column] = ("-"):rep(widths[column] - 1) .. (column == 1 and "-" or ":")
  end
  for _, row in ipairs { header, rule, table.unpack(rows) } do
    local cells = {}
    for column, width in ipairs(widths) do
      local text = tostring(row[column])
      local padding = (" "):rep(width - utf8.len(text))
      cells[column] = column == 1 and text .. padding or padding .. text
    end
    print("| " .. table.concat(cells, " | ") .. " |")
  end
end

---Prints a figure beside its goal. A miss is a finding, not a failure: it does not change the exit status.
---@param label string
---@param value number? nil when a side was skipped
---@param goal { at_least: number?, at_most: number?, unit: string? } the unit defaults to "×"
---@return boolean met
function report.target(label, value, goal)
  local unit = goal.unit or "×"
  local wanted = (goal.at_least and "at least " or "at most ") .. report.number(goal.at_least or goal.at_most)
  if not value then
    print(("- %s: skipped (target: %s%s)"):format(label, wanted, unit))
    return false
  end
  local met = value >= (goal.at_least or -math.huge) and value <= (goal.at_most or math.huge)
  local verdict = met and "met" or "MISSED"
  print(("- %s: %s%s (target: %s%s, %s)"):format(label, report.number(value), unit, wanted, unit, verdict))
  return met
end

return report
