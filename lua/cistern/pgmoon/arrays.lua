-- In place of pgmoon.arrays.
local core = require "cistern.core"
local list_marks = require("cistern.values.json").list_marks
local quoted = require("cistern.values.params").quoted
local sql = require "cistern.pgmoon.sql"

local OF_TEXT = { core.kinds.text, "," }
local ARRAY_TYPES = { number = 1231, string = 1009, boolean = 1000 }
-- A serializer that gives one of these has written an inner array. Any other text is an element.
local INNER_TYPES = { [1231] = true, [1009] = true, [1000] = true, [199] = true, [3807] = true }
local MOST_DIMENSIONS = 6 -- the server's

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
  return value == nil or value == sql.NULL or value == core.null or pg and value == pg.NULL
end

local function element_text(value)
  if type(value) == "boolean" then
    return value and "t" or "f"
  end
  local text, problem = core.param_text(value)
  return text and type(value) == "string" and quoted(text) or text, problem and "an element " .. problem
end

local function custom_text(serialize, value, pg)
  local number, text = serialize(value, pg)
  if not number then
    return nil, text or "an element could not be serialized"
  end
  return text == nil and "NULL" or INNER_TYPES[number] and text or quoted(tostring(text))
end

local function list_text(list, pg, depth)
  if depth > MOST_DIMENSIONS then
    return nil, ("an array has at most %d dimensions"):format(MOST_DIMENSIONS)
  end
  local texts = {}
  for i = 1, #list do
    local value, problem = list[i], nil
    local serialize = type(value) == "table" and (getmetatable(value) or {}).pgmoon_serialize
    if is_null(value, pg) then
      texts[i] = "NULL"
    elseif serialize and serialize ~= marker.pgmoon_serialize then
      texts[i], problem = custom_text(serialize, value, pg)
    elseif type(value) ~= "table" then
      texts[i], problem = element_text(value)
    elseif value[1] ~= nil or next(value) == nil then
      texts[i], problem = list_text(value, pg, depth + 1)
    end
    if not texts[i] then
      return nil, problem or "table does not implement pgmoon_serialize, can't serialize"
    end
  end
  return "{" .. table.concat(texts, ",") .. "}"
end

-- Its type is that of its first element. For a list of tables, the server infers it.
function marker.pgmoon_serialize(list, pg)
  local text, problem = list_text(list, pg, 1)
  if not text then
    return nil, problem
  end
  for _, value in ipairs(list) do
    if not is_null(value, pg) then
      return ARRAY_TYPES[type(value)] or 0, text
    end
  end
  return 0, text
end

local function write_list(list, escape)
  local items = {}
  for i = 1, #list do
    local value = list[i]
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

local function null_of(pg)
  local null = pg and pg.NULL
  if not pg or null == nil then
    return sql.NULL
  end
  return null
end

---The plan for a column that gives what `read` does.
---@param element any the plan of its elements
---@param pg { NULL: any }
---@return table
function arrays.plan(element, pg)
  return { element, ",", null_of(pg), marker }
end

---An array that the server wrote, as a list.
---@param text string
---@param convert? fun(element: string): any
---@param pg? { NULL: any }
---@return table
function arrays.read(text, convert, pg)
  return setmetatable(finish(assert(core.decode(OF_TEXT, text)), convert, null_of(pg)), marker)
end

---The same for any text. Raises if it is not as the server would write it.
---@param text string
---@param convert? fun(element: string): any
---@param pg? { NULL: any }
---@return table
function arrays.decode_array(text, convert, pg)
  if text:gsub("\\.", "_"):gsub('"[^"]*"', "_"):find "[{,]%s" then
    error("got unexpected whitespace", 2)
  end
  return arrays.read(text, convert, pg)
end

return arrays
