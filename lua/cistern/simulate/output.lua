-- How `simulate` and `tune` write figures, tables, JSON, files and progress.

local cjson = require("cjson").new()
local simulator = require "cistern.simulator"

local output = {}

---@param value number
---@return string text such as 1,234,567
function output.count(value)
  return (("%.0f"):format(value):reverse():gsub("(%d%d%d)", "%1,"):reverse():gsub("^,", ""))
end

---Three significant digits, or all of the whole ones.
---@param value number
---@return string
function output.number(value)
  return value >= 999.5 and output.count(value) or ("%.3g"):format(value)
end

---@param value number
---@return string text such as 250 ms
function output.seconds(value)
  if value == 0 then
    return "0"
  end
  for _, unit in ipairs { { "days", 86400, 2 }, { "h", 3600, 2 }, { "min", 60, 2 }, { "s", 1, 0.9995 } } do
    if value >= unit[2] * unit[3] then
      return output.number(value / unit[2]) .. " " .. unit[1]
    end
  end
  return output.number(math.max(value * 1000, 0.001)) .. " ms"
end

---Text from a script or a server, made safe for a terminal.
---@param text string
---@return string
function output.plain(text)
  return (text:gsub("%c", " "))
end

---Lines up rows of cells: the first column to the left, the others to the right.
---@param rows string[][]
---@return string
function output.columns(rows)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for c, cell in ipairs(row) do
      widths[c] = math.max(widths[c] or 0, #cell)
    end
  end
  for r, row in ipairs(rows) do
    local cells = {}
    for c, cell in ipairs(row) do
      local padding = (" "):rep(widths[c] - #cell)
      cells[c] = c == 1 and cell .. padding or padding .. cell
    end
    lines[r] = table.concat(cells, "  ")
  end
  return table.concat(lines, "\n")
end

local function encode(value, indent)
  if type(value) == "number" then
    return (value % 1 == 0 and "%.0f" or "%.9g"):format(value)
  elseif type(value) ~= "table" then
    return (cjson.encode(value):gsub("\\/", "/"))
  elseif next(value) == nil then
    return "[]"
  end
  local items, inner = {}, indent .. "  "
  for key, item in pairs(value) do
    items[value[1] and key or #items + 1] = inner
      .. (value[1] and "" or encode(key) .. ": ")
      .. encode(item, inner)
  end
  if not value[1] then
    table.sort(items)
  end
  return (value[1] and "[\n%s\n%s]" or "{\n%s\n%s}"):format(table.concat(items, ",\n"), indent)
end

---JSON with sorted keys, as cjson's order changes from run to run. An empty table is a list.
---@param value table
---@return string
function output.json(value)
  return encode(value, "") .. "\n"
end

---Finds out before a long run whether its result can be written, and leaves the file as it was.
---@param path string
---@param inputs string[] paths that it must not replace
---@return boolean? ok
---@return string? message
function output.check_writable(path, inputs)
  for _, input in ipairs(inputs) do
    if path == input then
      return nil, ("will not write over %s, which is an input"):format(path)
    end
  end
  local existing = io.open(path)
  local file, message = io.open(path, "ab")
  if file then
    file:close()
  end
  if existing then
    existing:close()
  elseif file then
    os.remove(path)
  end
  return file and true, message and "cannot write " .. message
end

---@param path string
---@param text string
---@return boolean? ok
---@return string? message
function output.save(path, text)
  local file, message = io.open(path, "wb")
  if not file then
    return nil, "cannot write " .. message
  end
  local written, cause = file:write(text)
  local closed, late_cause = file:close()
  if not (written and closed) then
    return nil, ("cannot write %s: %s"):format(path, cause or late_cause)
  end
  return true
end

---Draws a bar on standard error if that is a terminal. Without a fraction, wipes it.
---@param fraction? number
---@param label? string
function output.progress(fraction, label)
  if simulator.stderr_is_terminal() then
    local filled = math.floor(math.min(fraction or 0, 1) * 30)
    local bar = fraction and ("[%s%s] %s"):format(("#"):rep(filled), ("-"):rep(30 - filled), label) or ""
    io.stderr:write("\r", bar, "\27[K")
  end
end

return output
