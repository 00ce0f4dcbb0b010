-- JSON for programs and people that read what cistern reports. A statement's JSON values are values/json.lua's.
local cjson = require("cjson").new()
local unicode = require "cistern.output.unicode"

local json = {}

---Raises if the text is malformed.
---@type fun(text: string): any
json.decode = cjson.decode

---Makes a table fit for JSON, in place: valid text, and no infinite number.
---@param fields table
---@return table fields
function json.tidy(fields)
  for key, value in pairs(fields) do
    if type(value) == "string" then
      fields[key] = unicode.valid(value)
    elseif type(value) == "table" then
      json.tidy(value)
    elseif type(value) == "number" and value - value ~= 0 then
      fields[key] = nil
    end
  end
  return fields
end

---One line, in which a field's empty table is a list. Not every lua-cjson can be told that.
---@param value table
---@return string
function json.encode(value)
  -- Inside a string a quote follows a backslash, so this matches only the end of a key.
  return (cjson.encode(value):gsub('([%w_]":){}', "%1[]"))
end

---@param value string|number|boolean
---@return string
function json.scalar(value)
  return (cjson.encode(value):gsub("\\/", "/"))
end

local function indented(value, indent)
  if type(value) == "number" then
    return (value % 1 == 0 and "%.0f" or "%.9g"):format(value)
  elseif type(value) ~= "table" then
    return json.scalar(value)
  elseif next(value) == nil then
    return "[]"
  end
  local items, inner = {}, indent .. "  "
  for key, item in pairs(value) do
    items[value[1] and key or #items + 1] = inner
      .. (value[1] and "" or indented(key) .. ": ")
      .. indented(item, inner)
  end
  if not value[1] then
    table.sort(items)
  end
  return (value[1] and "[\n%s\n%s]" or "{\n%s\n%s}"):format(table.concat(items, ",\n"), indent)
end

---Indented, with sorted keys, as cjson's order changes from run to run. An empty table is a list.
---@param value table
---@return string
function json.document(value)
  return indented(value, "") .. "\n"
end

return json
