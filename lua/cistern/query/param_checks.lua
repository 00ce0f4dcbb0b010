-- Parameters that the server would take without complaint, and misread. Whether it would depends on the types
-- that it gives them, so the binding names the suspects, and the statement is described before it is sent.
local core = require "cistern.core"

local TRUST = 1

---@class cistern.Suspect
---@field index integer
---@field array boolean it is a cistern.array
---@field list boolean it is one of those, or a JSON list, in a place that may take a single value
---@field in_list boolean it is a member of IN (...)
---@field backslash boolean it has one, in a place that may take a bytea

local param_checks = {}

---@param suspect cistern.Suspect
---@param found cistern.Type
---@param decoding cistern.Decoding
local function problem_with(suspect, found, decoding)
  local index, element = suspect.index, found.element and decoding:base_type(found.element)
  if suspect.list and not (suspect.array and element or not suspect.array and found.name:find "^jsonb?$") then
    local advice = "write `= any($%d)` for IN, or `<> all($%d)` for NOT IN, with cistern.array"
    if not suspect.in_list then
      advice = "write `= any($%d)`, or cast it, as in $%d::text[]; for JSON, use cistern.json"
    end
    return ("is a list, which the server would read as one %s value: " .. advice):format(
      found.name,
      index,
      index
    )
  elseif suspect.backslash and (suspect.array and element or found).name == "bytea" then
    return "has a backslash, which the server would read as an escape in a bytea: "
      .. "mark the bytes with cistern.bytea"
  end
end

---Why the statement must not be sent, if it must not.
---@param list cistern.Suspect[]
---@param types integer[] of all the parameters
---@param decoding cistern.Decoding which has learnt them
---@return string?
function param_checks.judge(list, types, decoding)
  for _, suspect in ipairs(list) do
    local found = decoding:base_type(types[suspect.index])
    local problem = found and problem_with(suspect, found, decoding)
    if problem then
      return ("parameter %d %s"):format(suspect.index, problem)
    end
  end
end

-- A column that stops being an array turns its own values into the same text, so that finding can be kept for a
-- moment. One about a backslash cannot.
local function key_of(list, source, sql)
  sql = sql:find("traceparent", 1, true) and core.untraced(sql) or sql
  local parts = { sql, table.concat(source.view and source.view.settings or {}, "\0") }
  for _, suspect in ipairs(list) do
    if suspect.backslash or not suspect.array then
      return nil
    end
    parts[#parts + 1] = suspect.index
  end
  return table.concat(parts, "\0")
end

local function cleared_lately(pool)
  local now = core.now()
  if not pool.cleared or now >= pool.cleared.expires then
    pool.cleared = { expires = now + TRUST, keys = {} }
  end
  return pool.cleared.keys
end

---@param list cistern.Suspect[]
---@param source cistern.Source
---@param sql string
---@return boolean
function param_checks.were_cleared(list, source, sql)
  return cleared_lately(source.pool)[key_of(list, source, sql) or false] or false
end

---@param list cistern.Suspect[]
---@param source cistern.Source
---@param sql string
function param_checks.clear(list, source, sql)
  local key = key_of(list, source, sql)
  if key then
    cleared_lately(source.pool)[key] = true
  end
end

return param_checks
