local expect = require "cistern.base.expect"

-- The server cuts a longer name, so that two of them can come to mean one object.
local LONGEST = 63

---Quotes a name for SQL. Several are joined with dots, as in `identifier(schema, table)`. A name that PostgreSQL
---cannot have raises, since the result is always joined to other text.
---@param ... string
---@return string
return function(...)
  local parts = {}
  for i = 1, math.max(select("#", ...), 1) do
    local name = select(i, ...)
    expect(name, "string", "an identifier")
    if #name == 0 or #name > LONGEST or name:find("\0", 1, true) then
      error(("an identifier must have 1 to %d bytes, and no zero byte"):format(LONGEST), 2)
    end
    parts[i] = '"' .. name:gsub('"', '""') .. '"'
  end
  return table.concat(parts, ".")
end
