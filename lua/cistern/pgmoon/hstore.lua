-- In place of pgmoon.hstore.
local core = require "cistern.core"
local quoted = require("cistern.values.params").quoted
local sql = require "cistern.pgmoon.sql"

local ENTRIES_AT_ONCE = 64

local hstore = {}

local marker = {}
marker.__index = marker

---Called with a table, it marks that table as an hstore.
hstore.PostgresHstore = setmetatable({ __base = marker, __name = "PostgresHstore" }, {
  __call = function(_, map)
    return setmetatable(map or {}, marker)
  end,
})

local function write(map, null)
  local entries = {}
  for key, value in pairs(map) do
    entries[#entries + 1] = quoted(tostring(key))
      .. "=>"
      .. (value == null and "NULL" or quoted(tostring(value)))
  end
  return table.concat(entries, ", ")
end

function marker.pgmoon_serialize(map, pg)
  return 0, write(map, pg.NULL)
end

---A table as an SQL literal.
---@param map table
---@param escape_literal? fun(value: any): string
---@return string
function hstore.encode_hstore(map, escape_literal)
  return (escape_literal or sql.literal)(write(map, sql.NULL))
end

local function read_string(text, at)
  local stop = text:sub(at, at) == '"' and text:find('["\\]', at + 1)
  while stop and text:sub(stop, stop) == "\\" do
    stop = text:find('["\\]', stop + 2)
  end
  if not stop then
    error("the hstore's text is malformed", 0)
  end
  return text:sub(at + 1, stop - 1):gsub("\\(.)", "%1"), stop + 1
end

-- Reads up to `most` entries into `map`, and gives the place of the next.
local function read_entries(map, text, at, null, most)
  while at <= #text and most > 0 do
    local key
    key, at = read_string(text, at)
    at = text:match("^%s*=>%s*()", at) or error("the hstore's text is malformed", 0)
    if text:sub(at, at + 3) == "NULL" then
      map[key], at = null, at + 4
    else
      map[key], at = read_string(text, at)
    end
    at, most = text:match("^[%s,]*()", at), most - 1
  end
  return at
end

local function null_of(pg)
  return pg and pg.convert_null and pg.NULL or nil
end

---The server's text for an hstore, as a table. Raises if it is malformed.
---@param text string
---@param _? any
---@param pg? { NULL: any, convert_null?: boolean } with `convert_null`, a key whose value is NULL stays
---@return table
function hstore.decode_hstore(text, _, pg)
  local map = {}
  read_entries(map, text, 1, null_of(pg), math.huge)
  return setmetatable(map, marker)
end

local OWN = hstore.decode_hstore

---The same as a column's decoder, which lets the binding pause in a long one.
---@param text string
---@param pg { NULL: any, convert_null?: boolean }
---@return any map or `core.unfinished`
---@return function? rest
function hstore.decode_in_steps(text, pg)
  if hstore.decode_hstore ~= OWN then
    return (hstore.decode_hstore(text, nil, pg))
  end
  local map, at, null = {}, 1, null_of(pg)
  local function step()
    at = read_entries(map, text, at, null, ENTRIES_AT_ONCE)
    if at <= #text then
      return core.unfinished, step
    end
    return (setmetatable(map, marker))
  end
  return step()
end

return hstore
