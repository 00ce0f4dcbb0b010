-- In place of pgmoon.hstore.
local quoted = require("cistern.values.params").quoted
local sql = require "cistern.pgmoon.sql"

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
    error("the hstore's text is malformed", 3)
  end
  return text:sub(at + 1, stop - 1):gsub("\\(.)", "%1"), stop + 1
end

---The server's text for an hstore, as a table. Raises if it is malformed.
---@param text string
---@param _? any
---@param pg? { NULL: any, convert_null?: boolean } with `convert_null`, a key whose value is NULL stays
---@return table
function hstore.decode_hstore(text, _, pg)
  local map, at = {}, 1
  while at <= #text do
    local key
    key, at = read_string(text, at)
    at = text:match("^%s*=>%s*()", at) or error("the hstore's text is malformed", 2)
    if text:sub(at, at + 3) == "NULL" then
      map[key], at = pg and pg.convert_null and pg.NULL or nil, at + 4
    else
      map[key], at = read_string(text, at)
    end
    at = text:match("^[%s,]*()", at)
  end
  return setmetatable(map, marker)
end

return hstore
