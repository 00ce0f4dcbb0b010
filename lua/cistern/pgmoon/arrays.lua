-- In place of pgmoon.arrays.
local core = require "cistern.core"
local list_marks = require("cistern.values.json").list_marks
local params = require "cistern.values.params"
local sql = require "cistern.pgmoon.sql"

local OF_TEXT = { core.kinds.text, "," }
local ARRAY_TYPES = { number = 1231, string = 1009, boolean = 1000 }

local arrays = {}

local marker = {}
marker.__index = marker
list_marks[marker] = true

local LISTS = { [marker] = true, [core.json_array] = true, [core.empty_array] = true }

---Called with a list, it marks that list as an array. Lapis knows one by the metatable `__base`.
arrays.PostgresArray = setmetatable({ __base = marker, __name = "PostgresArray" }, {
  __call = function(_, list)
    return setmetatable(list or {}, marker)
  end,
})

local function is_null(value, pg)
  return value == sql.NULL or value == core.null or pg and value == pg.NULL
end

-- Also gives the Lua type of the first element that has one. On failure, gives nil and the reason.
local function plain_copy(list, pg)
  local copy, kind = {}, nil
  for i, value in ipairs(list) do
    local serialize, found = type(value) == "table" and (getmetatable(value) or {}).pgmoon_serialize, nil
    if is_null(value, pg) then
      copy[i] = core.null
    elseif serialize and serialize ~= marker.pgmoon_serialize then
      local number, text = serialize(value, pg)
      if not number then
        return nil, text
      end
      copy[i], found = text == nil and core.null or text, "custom"
    elseif type(value) == "table" then
      copy[i], found = plain_copy(value, pg)
      if not copy[i] then
        return nil, found
      end
    else
      copy[i], found = value, type(value)
    end
    kind = kind or found
  end
  return copy, kind
end

function marker.pgmoon_serialize(list, pg)
  local copy, kind = plain_copy(list, pg)
  if not copy then
    return nil, kind
  end
  local text, problem = core.param_text(params.array(copy))
  if not text then
    return nil, problem
  end
  return ARRAY_TYPES[kind] or 0, text
end

local function write_list(list, escape)
  local items = {}
  for i, value in ipairs(list) do
    local nested = type(value) == "table" and LISTS[getmetatable(value) or marker]
    items[i] = is_null(value) and "NULL" or nested and write_list(value, escape) or escape(value)
  end
  return "[" .. table.concat(items, ",") .. "]"
end

---A list as an SQL expression.
---@param list table
---@param escape_literal? fun(value: any): string
---@return string
function arrays.encode_array(list, escape_literal)
  return "ARRAY" .. write_list(list, escape_literal or sql.literal)
end

local function finish(list, convert, null)
  for i, value in ipairs(list) do
    if type(value) == "table" then
      finish(value, convert, null)
    elseif value == core.null then
      list[i] = null
    elseif convert then
      list[i] = convert(value)
    end
  end
  return list
end

---The server's text for an array, as a list. Raises if it is malformed.
---@param text string
---@param convert? fun(element: string): any
---@param pg? { NULL: any }
---@return table
function arrays.decode_array(text, convert, pg)
  return setmetatable(finish(assert(core.decode(OF_TEXT, text)), convert, pg and pg.NULL or sql.NULL), marker)
end

return arrays
