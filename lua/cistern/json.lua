-- JSON text from and for the outside, such as a request's body and its reply, read and written as columns are.
local core = require "cistern.core"
local codec = require "cistern.values.json"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"

local json = {}

local TYPES = { string = "string", boolean = "boolean", number = "number", cdata = "number" }

local function is_number_text(text)
  local rest = text:match "^%-?0(.*)" or text:match "^%-?[1-9]%d*(.*)"
  return rest ~= nil and rest:gsub("^%.%d+", ""):gsub("^[eE][+-]?%d+$", "") == ""
end

---@param text string
---@return any value nil only on failure: the text `false` gives false
---@return string? message
---@return string? code
---@return table? details
function json.decode(text)
  expect(text, "string", "json.decode's argument")
  if not core.is_utf8(text) then
    return fail("invalid", "the JSON text is not UTF-8")
  end
  local decoded, value = pcall(codec.decode, text)
  if not decoded then
    return fail("invalid", "%s", value)
  end
  return value
end

---@param value any
---@return string? text
---@return string? message
---@return string? code
---@return table? details
function json.encode(value)
  local text, problem = codec.encode(value)
  if not text then
    return fail("invalid", "the value %s", problem)
  elseif not core.is_utf8(text) then
    return fail("invalid", "the value cannot be written as JSON: it holds a string that is not UTF-8")
  end
  return text
end

---What a value is written as.
---@param value any
---@return "object"|"array"|"string"|"number"|"boolean"|"null"|nil type nil for what JSON has no type for
function json.type(value)
  if type(value) == "table" then
    return (exceptions.protect(codec.table_type, value))
  end
  local text = codec.encode(value)
  return text and (TYPES[type(value)] or (value == nil or value == core.null) and "null" or "array")
end

---Has an int8 or a numeric written as a number, whether it was read as one or as a string.
---@param value number|string|nil
---@return any value for writing only
function json.number(value)
  if type(value) == "string" and is_number_text(value) then
    return codec.literal(value, value)
  end
  local kind = json.type(value)
  if kind ~= "number" and kind ~= "null" then
    error("json.number's argument must be a finite number, or the text of one", 2)
  end
  return value
end

---`parent[key]`, in a form that is written in any other table just as it is in this one.
---@param parent table
---@param key any
---@return any value for writing only
function json.exact(parent, key)
  expect(parent, "table", "json.exact's first argument")
  local value = parent[key]
  if type(value) ~= "number" and not (type(value) == "string" and is_number_text(value)) then
    return value
  end
  -- Even Lua's own spelling is fixed, or it would take on that of an equal value which it replaces.
  local text = codec.spelling(parent, key) or codec.encode(value)
  return text and codec.literal(value, text) or value
end

return json
