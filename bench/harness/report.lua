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

---A share as a percentage. It is rounded down, so that 100% means all.
---@param part number
---@param whole number
---@return string
function report.percent(part, whole)
  return ("%g%%"):format(math.floor(1000 * part / whole) / 10)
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

---@param bytes number
---@return string
function report.megabytes(bytes)
  return ("%.1f MB"):format(bytes / 2 ^ 20)
end

---Prints a figure that is in no table.
---@param label string
---@param text string
function report.figure(label, text)
  print(("- %s: %s"):format(label, text))
end

---Prints the ratio of one figure of two sides, unless one of them was skipped.
---@param a bench.Summary?
---@param b bench.Summary?
---@param field string? "rate" by default
function report.ratio(a, b, field)
  if a and b then
    local label = ("%s against %s%s"):format(a.name, b.name, field and ", " .. field or "")
    report.figure(label, report.number(a[field or "rate"] / b[field or "rate"]) .. "×")
  end
end

return report
