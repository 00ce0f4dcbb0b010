-- In place of pgmoon.json, on cistern's own codec.
local codec = require "cistern.values.json"
local sql = require "cistern.pgmoon.sql"

local json = {}

---A value as an SQL literal. Raises if JSON cannot hold it.
---@param value any
---@param escape_literal? fun(value: any): string
---@return string
function json.encode_json(value, escape_literal)
  local text, problem = codec.encode(value)
  return (escape_literal or sql.literal)(text or error("the value " .. problem, 2))
end

json.decode_json = codec.decode

return json
