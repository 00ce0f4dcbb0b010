-- JSON through lua-cjson, with a check on each side that no number changes on the way.
local cjson = require("cjson").new()
local core = require "cistern.core"

local json = {}

-- OpenResty's lua-cjson allows 16 digits, and the original 14.
pcall(cjson.encode_number_precision, 16)

local LONG_NUMBER = ("%d"):rep(16)

local function rounded_integer(text)
  local outside_strings = text:gsub("\\.", ""):gsub('"[^"]*"', "")
  for number in outside_strings:gmatch "%-?%d[%d.eE+-]*" do
    if #number >= 16 and number:find "^%-?%d+$" then
      local value = cjson.decode(number)
      if tostring(value) ~= number and (("%.0f"):format(value) ~= number or math.abs(value) > 2 ^ 53) then
        return number
      end
    end
  end
end

---Raises if lua-cjson would round an integer.
---@param text string
---@return any
function json.decode(text)
  local number = text:find(LONG_NUMBER) and rounded_integer(text)
  if number then
    local advice = 'read it with types = { json = "text" } or types = { jsonb = "text" }'
    error(("the integer %s would lose digits in lua-cjson: %s"):format(number, advice), 0)
  end
  return cjson.decode(text)
end

local MARKERS = { [core.markers.array] = true, [core.markers.bytea] = true, [core.markers.json] = true }

---How lua-cjson would alter something in `value`, if it would.
local function alteration(value)
  if type(value) == "number" and tonumber(cjson.encode(value)) ~= value then
    return ("holds a number that lua-cjson would round to %s: "):format(cjson.encode(value))
      .. "put it in a string, or pass the JSON text itself as the parameter"
  elseif type(value) == "table" and MARKERS[getmetatable(value)] then
    return "holds a value marked with cistern.array, bytea or json: inside JSON, use plain tables and strings"
  elseif type(value) == "table" then
    for key, item in pairs(value) do
      local found = alteration(key) or alteration(item)
      if found then
        return found
      end
    end
  end
end

---@param value any
---@return string? text
---@return string? problem to follow "parameter N"
function json.encode(value)
  -- Encoding comes first, because it refuses cycles and depths that the search would not survive.
  local ok, text = pcall(cjson.encode, value)
  if not ok then
    return nil, "cannot be written as JSON: " .. tostring(text)
  end
  local problem = alteration(value)
  if problem then
    return nil, problem
  end
  return text
end

return json
