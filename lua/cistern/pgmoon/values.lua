-- pgmoon's conversions: parameters with the types that it declares, and results in its shapes.
local arrays = require "cistern.pgmoon.arrays"
local core = require "cistern.core"
local hstore = require "cistern.pgmoon.hstore"
local json = require "cistern.pgmoon.json"
local loops = require "cistern.loops"
local slices = require "cistern.query.slices"
local tables = require "cistern.base.tables"
local types = require "cistern.values.types"

local kinds, shapes, TYPED = core.kinds, core.shapes, core.markers.typed
local OWN_MARKERS = require("cistern.values.json").MARKERS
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
  array_string = { 1002, 1009, 1014, 1015, 2951 },
  array_inet = { 1041 },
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
    return arrays.read(text, convert, pg)
  end
end

---@type table<string, fun(pg: table, text: string, name: string): any>
values.deserializers = {
  json = function(_, text)
    return json.decode_json(text)
  end,
  bytea = function(_, text)
    return (core.decode(kinds.bytea, text))
  end,
  hstore = function(pg, text)
    return hstore.decode_hstore(text, nil, pg)
  end,
  array_boolean = array_of(read_boolean),
  array_number = array_of(read_number),
  array_string = array_of(nil),
  array_inet = array_of(nil),
  array_json = array_of(function(text)
    return json.decode_json(text)
  end),
}

local OWN = tables.copy(values.deserializers)
local PLAIN = { boolean = kinds.boolean, number = read_number }
local ELEMENTS = {
  [OWN.array_boolean] = kinds.boolean,
  [OWN.array_number] = read_number,
  [OWN.array_string] = kinds.text,
  [OWN.array_inet] = kinds.text,
}
local INTEGER_ARRAYS = { [1005] = true, [1007] = true, [1016] = true }

-- Plans are shared between objects. Nothing yields within a slice, so one variable tells whose result it is.
local reader

local function read_hstore(text)
  return hstore.decode_in_steps(text, reader)
end

-- The adapter's own deserializers have plans that the binding can pause in.
local function own_plan(known, pg, number, deserialize)
  if deserialize == OWN.json or deserialize == OWN.array_json then
    known.json = json.plan()
    return deserialize == OWN.json and known.json or arrays.plan(known.json, pg)
  elseif deserialize == OWN.array_number and INTEGER_ARRAYS[number] then
    return arrays.plan(kinds.integer, pg)
  elseif ELEMENTS[deserialize] then
    return arrays.plan(ELEMENTS[deserialize], pg)
  end
  return deserialize == OWN.bytea and kinds.bytea or deserialize == OWN.hstore and read_hstore
end

local function plan_for(number, name, deserialize)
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

-- By table of types: its `plans`, in a list what each was made from, and the plan for `json` that they use.
local planned = setmetatable({}, { __mode = "k" })

-- Applications change those tables in place, too.
local function still_hold(known, pg)
  local names, deserializers = pg.PG_TYPES, pg.type_deserializers
  for i = 1, #known do
    local name = names[known[i].number]
    if name ~= known[i].name or deserializers[name] ~= known[i].deserialize then
      return false
    end
  end
  return known.plans.null == pg.NULL and (not known.json or known.json == json.plan())
end

local function plans_of(pg)
  local known = planned[pg.PG_TYPES]
  if not (known and still_hold(known, pg)) then
    known = { plans = { null = pg.NULL } }
    planned[pg.PG_TYPES] = known
  end
  return known
end

local function read_parts(pg, call, plans)
  reader = pg
  local parts, extra, code, details =
    core.take_rows(call, plans, false, pg.convert_null and shapes.filled or shapes.sparse)
  reader = nil
  local loop
  while parts == false and not extra do
    loop = loop or loops.check()
    if loop then
      slices.give_way(loop, call)
    end
    reader = pg
    parts, extra, code, details = core.take_more(call, code)
    reader = nil
  end
  return parts, extra, code, details
end

---The results of a call that is done, one for each statement.
---@param pg cistern.pgmoon.Postgres
---@param call userdata
---@return cistern.Result[]? parts
---@return string? message
---@return string? code
---@return table? details
function values.take_parts(pg, call)
  local known = plans_of(pg)
  local parts, extra, code, details = read_parts(pg, call, known.plans)
  if parts == false then
    for key in pairs(extra) do
      local number = types.oid(key)
      local name = pg.PG_TYPES[number]
      local deserialize = pg.type_deserializers[name]
      known[#known + 1] = { number = number, name = name, deserialize = deserialize }
      known.plans[key] = deserialize and own_plan(known, pg, number, deserialize)
        or plan_for(number, name, deserialize)
    end
    return read_parts(pg, call, known.plans)
  end
  return parts, extra, code, details
end

local function reshape(rows, tag)
  local counted = tag:find "%d$"
  if not rows[1] and not rows.columns[1] then
    return counted and { affected_rows = rows.affected } or true
  elseif rows[1] and counted and not tag:find "^SELECT" then
    rows.affected_rows = rows.affected
  end
  return setmetatable(rows, nil)
end

---One statement's result as it is, or a list of several.
---@param pg cistern.pgmoon.Postgres
---@param parts cistern.Result[] they are changed in place
---@param note_tag fun(pg: cistern.pgmoon.Postgres, tag: string) is called for each
---@return any result
---@return integer count
---@return string? tag the last statement's
function values.result(pg, parts, note_tag)
  local count, tag = #parts, nil
  for i = 1, count do
    tag = parts[i].tag or ""
    if tag == "" then
      return nil, 0
    end
    note_tag(pg, tag)
    parts[i] = reshape(parts[i], tag)
  end
  return count > 1 and parts or parts[1], count, tag
end

---By Lua type. Each gives a type's OID and a text, or nil and the reason.
---@type table<string, fun(pg: table, value: any): integer?, string?>
values.serializers = {
  string = function(_, value)
    return 25, value
  end,
  boolean = function(_, value)
    return 16, value and "t" or "f"
  end,
  number = function(_, value)
    return 1700, (core.param_text(value))
  end,
  table = function(pg, value)
    local serialize = (getmetatable(value) or {}).pgmoon_serialize
    if not serialize then
      return nil, "table does not implement pgmoon_serialize, can't serialize"
    end
    return serialize(value, pg)
  end,
}

-- An object such as a decimal or a UUID has a text of its own. Any other would be sent as its address.
local function has_text(value)
  local kind = type(value)
  return (kind == "userdata" or kind == "cdata")
    and value ~= core.null
    and not core.param_text(value)
    and not tostring(value):find "0x%x+%)?$"
end

---@param pg cistern.pgmoon.Postgres
---@param value any
---@return any parameter
---@return string? problem
function values.parameter(pg, value)
  if value == nil or value == pg.NULL then
    return nil
  end
  local serialize = pg.type_serializers[type(value)]
  if not serialize then
    return has_text(value) and tostring(value) or value
  elseif type(value) == "table" and OWN_MARKERS[getmetatable(value) or false] then
    return value
  end
  local number, text = serialize(pg, value)
  if not number then
    return nil, text or "it could not be serialized"
  end
  return text ~= nil and setmetatable({ tostring(text), number }, TYPED) or nil
end

return values
