-- JSON that survives: what is decoded, edited and encoded again changes only where it was edited.
-- The decoder is in C (common/json.c), which also describes the memos that are read here.
local cjson = require "cjson"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local tables = require "cistern.base.tables"

local throw = exceptions.throw

local ARRAY, memory, null = core.json_array, core.json_memory, core.null
local EMPTY_ARRAY_MARK, EMPTY_ARRAY = core.empty_array, cjson.empty_array
local MARKERS = { [core.markers.array] = true, [core.markers.bytea] = true, [core.markers.json] = true }
-- With the second, a table that is no list is an object.
local ARRAYS = { [ARRAY] = true, [core.loose_array] = true }
local NONE = {}
-- An array's holes are written as null, but not out of all proportion to what it holds.
local MOST_HOLES = 1024

local json = { MARKERS = MARKERS }

---More metatables that make an empty table an array.
---@type table<table, true>
json.list_marks = {}

---Raises if the text is malformed.
---@type fun(text: string): any
json.decode = core.decode_json

---Marks a table as a JSON array, even when it is empty.
---@param list? table
---@return table
function json.array(list)
  list = list == nil and {} or list
  expect(list, "table", "cistern.json_array's argument")
  return setmetatable(list --[[@as table]], ARRAY)
end

local ESCAPES = {
  ['"'] = '\\"',
  ["\\"] = "\\\\",
  ["\b"] = "\\b",
  ["\f"] = "\\f",
  ["\n"] = "\\n",
  ["\r"] = "\\r",
  ["\t"] = "\\t",
}
for byte = 0, 31 do
  ESCAPES[string.char(byte)] = ESCAPES[string.char(byte)] or ("\\u%04x"):format(byte)
end

local function escape_surrogate(second, third)
  return ("\\u%04x"):format(0xD000 + second:byte() % 64 * 64 + third:byte() % 64)
end

local function quote(text)
  if text:find '[%c"\\\237]' then
    text = text:gsub('[%c"\\]', ESCAPES):gsub("\237([\160-\191])([\128-\191])", escape_surrogate)
  end
  return '"' .. text .. '"'
end

---@return string
local function number_text(value)
  if type(value) == "number" and (value ~= value or math.abs(value) == math.huge) then
    throw("it holds %s, which JSON has no number for", (core.param_text(value)))
  end
  local kind = type(value)
  return (kind == "number" or kind == "cdata") and core.param_text(value) or throw("it holds a %s", kind) --[[@as string]]
end

-- A table whose memo has a `literal` stands for that text. As a memo, it survives a trip to a task.
local function literal_of(value)
  return (memory[value] or NONE).literal
end

local function scalar_text(value)
  if type(value) == "string" then
    return quote(value)
  elseif type(value) == "boolean" then
    return tostring(value)
  elseif value == nil or value == null then
    return "null"
  end
  return EMPTY_ARRAY and value == EMPTY_ARRAY and "[]" or number_text(value)
end

-- How many elements it has as an array, or nil for an object. Unmarked, only a list from 1 is an array.
local function array_length(value, is_array)
  local mark = getmetatable(value)
  if MARKERS[mark or false] then
    throw "it holds a value marked with cistern.array, bytea or json: use plain values, or cistern.json_array"
  end
  local count, last = 0, 0
  for key in pairs(value) do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then
      return mark == ARRAY and throw("an array has the key %s", tostring(key)) or nil
    end
    count, last = count + 1, math.max(last, key)
  end
  if ARRAYS[mark or false] and last - count > math.max(count, MOST_HOLES) then
    return mark == ARRAY and throw("an array of %d elements has one at %s", count, number_text(last)) or nil
  elseif
    ARRAYS[mark or false] or count == 0 and (mark == EMPTY_ARRAY_MARK or json.list_marks[mark or false])
  then
    return last
  end
  return (count > 0 and count == last or is_array and not memory[value] and is_array(count, last)) and last
    or nil
end

local function shorter_first(a, b)
  return #a < #b or #a == #b and a < b
end

-- The names in the order that they were read in, then the rest as jsonb orders them; and the key for each.
local function object_names(value, memo)
  local keys, names, rest, placed = {}, {}, {}, {}
  for key in pairs(value) do
    local name = type(key) == "string" and key or number_text(key)
    if keys[name] ~= nil then
      throw("an object has the key %s twice, as a string or a number", name)
    end
    keys[name] = key
  end
  for _, name in ipairs(memo.order or NONE) do
    if keys[name] ~= nil and not placed[name] then
      names[#names + 1], placed[name] = name, true
    end
  end
  for name in pairs(keys) do
    rest[#rest + 1] = not placed[name] and name or nil
  end
  table.sort(rest, shorter_first)
  for _, name in ipairs(rest) do
    names[#names + 1] = name
  end
  return names, keys
end

local function is_same(a, b)
  return type(a) == type(b) and a == b
end

local function places_by_value(list, length)
  local places = {}
  for index = 1, length do
    local value = list[index]
    if type(value) == "number" or type(value) == "string" then
      local found = places[value] or {}
      found[#found + 1] = index
      places[value == value and value] = found
    end
  end
  return places
end

-- The text of each number that has not been edited, by key. In an array it may have moved: a value that occurs
-- as often as it did has its spellings in their old order.
local function spellings(value, memo, length)
  local texts = {}
  for key, text in pairs(memo.texts) do
    texts[key] = is_same(memo.values[key], value[key]) and text or nil
  end
  if not (length and ARRAYS[getmetatable(value) or false]) then
    return texts
  end
  local before = places_by_value(memo.values, tables.last_index(memo.values))
  for element, places in pairs(places_by_value(value, length)) do
    local old = before[element] or NONE
    for turn, index in ipairs(old[1] and places or NONE) do
      if #old == #places or not is_same(memo.values[index], element) then
        texts[index] = memo.texts[old[math.min(turn, #old)]]
      end
    end
  end
  return texts
end

local function open(value, is_array, parent)
  local memo, length = memory[value] or NONE, array_length(value, is_array)
  local level = { table = value, parent = parent, done = 0, length = length }
  level.texts = memo.texts and spellings(value, memo, length) or NONE
  if not length then
    level.names, level.keys = object_names(value, memo)
    level.length = #level.names
  end
  return level
end

-- A loop, not a recursion, so that whatever depth was read can be written.
local function write(document, is_array)
  local out, count, inside = {}, 0, { [document] = true }
  local level = open(document, is_array)
  while level do
    local index, piece = level.done + 1, level.done == 0 and (level.names and "{" or "[")
    if index > level.length then
      piece = (piece or "") .. (level.names and "}" or "]")
      inside[level.table], level = nil, level.parent
    else
      local name = level.names and level.names[index]
      local key = name and level.keys[name] or index
      local value = level.table[key]
      level.done, piece = index, name and (piece or ",") .. quote(name) .. ":" or piece or ","
      if type(value) ~= "table" then
        piece = piece .. (level.texts[key] or scalar_text(value))
      elseif literal_of(value) then
        piece = piece .. literal_of(value)
      elseif inside[value] then
        throw "a table contains itself"
      else
        inside[value], level = true, open(value, is_array, level)
      end
    end
    count = count + 1
    out[count] = piece
  end
  return table.concat(out)
end

---@param value any
---@param is_array? fun(count: integer, last: integer): boolean for a new, unmarked table that is empty or has holes
---@return string? text
---@return string? problem to follow "parameter N"
function json.encode(value, is_array)
  local writer = type(value) ~= "table" and scalar_text or literal_of(value) and literal_of or write
  local text, problem = exceptions.protect(writer, value, is_array)
  return text, problem and "cannot be written as JSON: " .. problem
end

---@param value any
---@param text string what to write in its place
---@return table
function json.literal(value, text)
  local literal = { value }
  memory[literal] = { literal = text }
  return literal
end

---What a table is written as. Throws if it is malformed.
---@param value table
---@return "object"|"array"|"string"|"number"
function json.table_type(value)
  local literal = literal_of(value)
  if literal then
    return literal:sub(1, 1) == '"' and "string" or "number"
  end
  return array_length(value) and "array" or "object"
end

local SEVERAL = {}
local by_value = setmetatable({}, { __mode = "k" })
local by_place = setmetatable({}, { __mode = "k" })

-- By value, how an array's elements were spelled: a text, false for Lua's own way, or SEVERAL.
local function spellings_by_value(memo)
  local texts = {}
  for index, element in pairs(memo.values) do
    local text = memo.texts[index] or false
    texts[element] = texts[element] ~= nil and texts[element] ~= text and SEVERAL or text
  end
  return texts
end

-- Equal numbers are told apart by their order in the whole array. That is found again only once the array's length
-- or this element has changed.
local function spelling_by_place(list, memo, index)
  local found = by_place[memo]
  if not (found and found.length == #list and found.values[index] == list[index]) then
    local last = tables.last_index(list)
    found = { length = #list, values = {}, texts = spellings(list, memo, last) }
    for key, element in pairs(list) do
      found.values[key] = type(element) ~= "table" and element or nil
    end
    by_place[memo] = found
  end
  return found.texts[index]
end

---The text that a member was read as, if it is a number that Lua would write otherwise and has not been edited.
---@param parent table
---@param key any
---@return string?
function json.spelling(parent, key)
  local memo, value = memory[parent] or NONE, parent[key]
  if not memo.texts then
    return nil
  elseif not ARRAYS[getmetatable(parent) or false] or type(key) ~= "number" then
    return is_same(memo.values[key], value) and memo.texts[key] or nil
  end
  -- Kept, so that a walk over the array does not search it at each step.
  by_value[memo] = by_value[memo] or spellings_by_value(memo)
  local text = by_value[memo][value]
  if text == SEVERAL then
    return spelling_by_place(parent, memo, key)
  end
  return text or nil
end

return json
