-- In place of pgmoon.json, on cistern's own codec.
local cjson = require "cjson"
local codec = require "cistern.values.json"
local core = require "cistern.core"
local sql = require "cistern.pgmoon.sql"

local json = {}

-- Whether the application's lua-cjson would write an unmarked table with so many positive keys as an array.
local function is_array(count, last)
  if count == 0 then
    -- Only OpenResty's has this setting.
    return cjson.encode_empty_table_as_object ~= nil and not cjson.encode_empty_table_as_object()
  end
  local _, ratio, safe = cjson.encode_sparse_array()
  return ratio == 0 or last <= safe or last <= count * ratio
end

---A value as an SQL literal. Raises if JSON cannot hold it.
---@param value any
---@param escape_literal? fun(value: any): string
---@return string
function json.encode_json(value, escape_literal)
  local text, problem = codec.encode(value, is_array)
  return (escape_literal or sql.literal)(text or error("the value " .. problem, 2))
end

local function decoder()
  local marks = cjson.decode_array_with_array_mt and cjson.decode_array_with_array_mt()
  return marks and codec.decode or core.decode_json_loosely
end

---Raises if the text is malformed. As with pgmoon, a program may add keys to an array, unless its lua-cjson is set to
---mark arrays.
---@param text string
---@return any
function json.decode_json(text)
  return decoder()(text)
end

local OWN = json.decode_json

---What does the work of `decode_json` at present, as a plan. The binding can pause in cistern's own.
---@return fun(text: string): any
function json.plan()
  return json.decode_json == OWN and decoder() or json.decode_json
end

return json
