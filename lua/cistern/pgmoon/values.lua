-- pgmoon's conversions: parameters with the types that it declares, and results in its shapes.
local arrays = require "cistern.pgmoon.arrays"
local core = require "cistern.core"
local hstore = require "cistern.pgmoon.hstore"
local json = require "cistern.pgmoon.json"
local types = require "cistern.values.types"

local kinds, shapes, TYPED = core.kinds, core.shapes, core.markers.typed
local PARAMETER_TYPES = { boolean = 16, string = 25, number = 1700 }
local INTEGER_TYPES = { [20] = true, [21] = true, [23] = true }

local values = {}

---The deserializer's name for each type that pgmoon converts. All others stay text.
---@type table<integer, string>
values.types = {}
for name, numbers in pairs {
  boolean = { 16 },
  bytea = { 17 },
  number = { 20, 21, 23, 700, 701, 1700 },
  json = { 114, 3802 },
  array_boolean = { 1000 },
  array_number = { 1005, 1007, 1016, 1021, 1022, 1231 },
  array_string = { 1002, 1009, 1014, 1015, 1041, 2951 },
  array_json = { 199, 3807 },
} do
  for _, number in ipairs(numbers) do
    values.types[number] = name
  end
end

local function read_boolean(text)
  return text == "t"
end

-- Lua 5.4's tonumber knows neither NaN nor Infinity. An integer keeps its digits, as an int8 does.
local function read_number(text)
  if #text > 15 and text:find "^%-?%d+$" then
    return (core.decode(kinds.integer, text))
  end
  return tonumber(text) or core.decode(kinds.float, text)
end

local function array_of(convert)
  return function(pg, text)
    return arrays.decode_array(text, convert, pg)
  end
end

---@type table<string, fun(pg: table, text: string, name: string): any>
values.deserializers = {
  json = function(_, text)
    return json.decode_json(text)
  end,
  hstore = function(pg, text)
    return hstore.decode_hstore(text, nil, pg)
  end,
  array_boolean = array_of(read_boolean),
  array_number = array_of(read_number),
  array_string = array_of(nil),
  array_json = array_of(json.decode_json),
}

local PLAIN = { boolean = kinds.boolean, bytea = kinds.bytea, number = read_number }

-- Plans are shared between objects. Nothing yields while a result is read, so one variable tells whose it is.
local reader

local function plan_for(pg, number)
  local name = pg.PG_TYPES[number]
  local deserialize = pg.type_deserializers[name]
  if not deserialize then
    return name == "number" and INTEGER_TYPES[number] and kinds.integer or PLAIN[name] or kinds.text
  end
  -- pgmoon passes the connection first, although its README shows a function of the text alone.
  local shape = debug.getinfo(deserialize, "uS")
  if shape.what == "C" or shape.nparams == 1 and not shape.isvararg then
    return deserialize
  end
  return function(text)
    return deserialize(reader, text, name)
  end
end

---The results of a call that is done, one for each statement.
---@param pg cistern.pgmoon.Postgres
---@param call userdata
---@return cistern.Result[]? parts
---@return string? message
---@return string? code
---@return table? details
function values.take_parts(pg, call)
  local shape = pg.convert_null and shapes.each or shapes.sparse
  reader = pg
  local parts, extra, code, details = core.take_rows(call, pg.plans, false, shape)
  if parts == false then
    for number in pairs(extra) do
      pg.plans[number] = plan_for(pg, types.oid(number))
    end
    parts, extra, code, details = core.take_rows(call, pg.plans, false, shape)
  end
  reader = nil
  return parts, extra, code, details
end

local function show_nulls(rows, null)
  for _, column in ipairs(rows.columns) do
    for _, row in ipairs(rows) do
      if row[column] == nil then
        row[column] = null
      end
    end
  end
end

local function reshape(pg, rows, tag)
  local counted = tag:find "%d$"
  if not rows[1] and not rows.columns[1] then
    return counted and { affected_rows = rows.affected } or true
  elseif pg.convert_null then
    show_nulls(rows, pg.NULL)
  end
  if rows[1] and counted and not tag:find "^SELECT" then
    rows.affected_rows = rows.affected
  end
  return setmetatable(rows, nil)
end

---One statement's result as it is, or a list of several.
---@param pg cistern.pgmoon.Postgres
---@param parts cistern.Result[] they are changed in place
---@return any result
---@return integer count
---@return string? tag the last statement's, unless one was LISTEN or UNLISTEN
function values.result(pg, parts)
  local count, shown = #parts, nil
  for i = 1, count do
    local tag = parts[i].tag or ""
    if tag == "" then
      return nil, 0
    end
    shown = (shown == "LISTEN" or shown == "UNLISTEN") and shown or tag
    parts[i] = reshape(pg, parts[i], tag)
  end
  return count > 1 and parts or parts[1], count, shown
end

---@param pg cistern.pgmoon.Postgres
---@param value any
---@return any parameter
---@return string? problem
function values.parameter(pg, value)
  local number = PARAMETER_TYPES[type(value)]
  if value == nil or value == pg.NULL then
    return nil
  elseif number then
    return (setmetatable({ (core.param_text(value)), number }, TYPED))
  elseif type(value) ~= "table" then
    return value
  end
  local marker = getmetatable(value)
  if marker == core.markers.bytea or marker == core.markers.array or marker == core.markers.json then
    return value
  elseif not (marker and marker.pgmoon_serialize) then
    return nil, "table does not implement pgmoon_serialize, can't serialize"
  end
  local text
  number, text = marker.pgmoon_serialize(value, pg)
  if not number then
    return nil, text or "it could not be serialized"
  end
  return text ~= nil and setmetatable({ tostring(text), number }, TYPED) or nil
end

---A server's error or notice in pgmoon's words. Any other failure keeps cistern's.
---@param message string
---@param details? table
---@return string
function values.message(message, details)
  if not (details and details.severity) then
    return message
  end
  local position = details.position and (" (%d)"):format(details.position) or ""
  return details.severity .. ": " .. message .. position .. (details.detail and "\n" .. details.detail or "")
end

return values
