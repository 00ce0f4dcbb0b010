-- Parameters that need a marker: bytea, arrays and JSON.
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local json = require "cistern.values.json"

local MAX_DIMENSIONS = 6
local BYTEA, ARRAY, JSON = core.markers.bytea, core.markers.array, core.markers.json

local forms = core.forms

local params = {}

---Marks a string as raw bytes.
---@param bytes string
---@return table
function params.bytea(bytes)
  expect(bytes, "string", "cistern.bytea's argument")
  return setmetatable({ bytes }, BYTEA)
end

---Marks a list, which may be nested and hold cistern.null, as an array.
---@param list table
---@return table
function params.array(list)
  expect(list, "table", "cistern.array's argument")
  return setmetatable({ list }, ARRAY)
end

---Marks a value to be sent as JSON.
---@param value any
---@return table
function params.json(value)
  return setmetatable({ value }, JSON)
end

local HEX = {}
for byte = 0, 255 do
  HEX[string.char(byte)] = ("%02x"):format(byte)
end

---@param bytes string
---@return string text in PostgreSQL's hex format
function params.bytea_text(bytes)
  return "\\x" .. bytes:gsub(".", HEX)
end

---@param text string
---@return string text as an element of an array, or a key or value of an hstore
function params.quoted(text)
  return '"' .. text:gsub('["\\]', "\\%0") .. '"'
end

local function as_list(value)
  local marker = type(value) == "table" and getmetatable(value)
  if marker == ARRAY then
    return value[1]
  end
  return type(value) == "table" and marker ~= BYTEA and marker ~= JSON and value or nil
end

local function write_element(value, out)
  local text, problem
  if getmetatable(value) == BYTEA then
    text = params.bytea_text(value[1])
  else
    text, problem = core.param_text(value)
    out.backslash = out.backslash or text and text:find("\\", 1, true)
    out.null_element = out.null_element or not text
  end
  if problem then
    return "has an element that " .. problem
  end
  out[#out + 1] = text and params.quoted(text) or "NULL"
end

local function count_entries(list)
  local count = 0
  for _ in pairs(list) do
    count = count + 1
  end
  return count
end

-- `shape` has the length of each dimension, as the first element at each depth gave it.
local function write_dimension(list, depth, shape, out)
  local length = count_entries(list)
  if length ~= shape[depth] then
    return ("is a ragged array: one list has %d elements and another %d"):format(shape[depth], length)
  end
  out[#out + 1] = "{"
  for i = 1, length do
    local inner = as_list(list[i])
    if list[i] == nil then
      return "is not a list from 1 with no holes: write NULL as cistern.null"
    elseif (inner ~= nil) ~= (depth < #shape) then
      return "is a ragged array: lists and plain values are mixed at one depth"
    end
    out[#out + 1] = i > 1 and "," or ""
    local problem
    if inner then
      problem = write_dimension(inner, depth + 1, shape, out)
    else
      problem = write_element(list[i], out)
    end
    if problem then
      return problem
    end
  end
  out[#out + 1] = "}"
end

local function encode_array(list)
  local shape, first = {}, list
  while first do
    shape[#shape + 1] = count_entries(first)
    first = as_list(first[1])
    if #shape > MAX_DIMENSIONS then
      return nil, ("is an array of more than %d dimensions"):format(MAX_DIMENSIONS)
    end
  end
  local out = {}
  local problem = write_dimension(list, 1, shape, out)
  if not problem and #shape > 1 and shape[#shape] == 0 then
    problem = "is an array of empty lists, which PostgreSQL cannot hold"
  end
  if problem then
    return nil, problem
  end
  local form = forms.array + (out.backslash and forms.backslash or 0)
  return table.concat(out), form + (out.null_element and forms.null_element or 0)
end

local function encode_json(value)
  local text, problem = json.encode(value)
  if not text then
    return nil, problem
  end
  local form = text:find("\\", 1, true) and forms.backslash or 0
  return text, form + (text:sub(1, 1) == "[" and forms.json_list or 0)
end

local ENCODERS = { [ARRAY] = encode_array, [JSON] = encode_json }

---An array or a JSON value as a parameter that holds its text, and so no longer changes with it.
---@param value table
---@return table? parameter
---@return string? problem to follow "parameter N"
function params.encode(value)
  local encode = ENCODERS[getmetatable(value) or false]
  if not encode then
    return nil, "is a bare table: mark it with cistern.array or cistern.json"
  end
  local text, form = encode(value[1])
  if not text then
    return nil, form --[[@as string]]
  end
  return (setmetatable({ text, form }, core.markers.encoded))
end

core.set_encoder(params.encode)

return params
