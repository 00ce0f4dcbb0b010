-- In place of pgmoon.json. It uses the application's own lua-cjson, so that its settings hold.
local cjson = require "cjson"
local sql = require "cistern.pgmoon.sql"

local json = {}

---A value as an SQL literal.
---@param value any
---@param escape_literal? fun(value: any): string
---@return string
function json.encode_json(value, escape_literal)
  return (escape_literal or sql.literal)(cjson.encode(value))
end

---@param text string
---@return any
function json.decode_json(text)
  return cjson.decode(text)
end

return json
