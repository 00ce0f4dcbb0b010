-- Writing values into SQL text the way pgmoon's users expect, and reading the few statements that the adapter
-- answers itself.
local core = require "cistern.core"

local sql = {}

---pgmoon's stand-in for NULL.
sql.NULL = { "NULL" }

---@param value any
---@param null? any another stand-in for NULL
---@return string
function sql.literal(value, null)
  local kind = type(value)
  if value == sql.NULL or null ~= nil and value == null then
    return "NULL"
  elseif kind == "string" then
    return "'" .. value:gsub("'", "''") .. "'"
  elseif kind == "boolean" then
    return value and "TRUE" or "FALSE"
  elseif kind ~= "number" then
    error("don't know how to escape value: " .. tostring(value), 3)
  elseif value ~= value or math.abs(value) == math.huge then
    return ("'%s'::float8"):format(core.param_text(value))
  end
  -- tostring keeps only 14 digits.
  local text = tostring(value)
  return tonumber(text) == value and text or core.param_text(value) --[[@as string]]
end

---What a text does to a transaction that has lost its connection: whether its first statement "begins" another,
---"commits" this one or "rolls_back"; and whether a transaction is open after the whole text, if none was before.
---@param text string
---@return "begins"|"commits"|"rolls_back"|nil first
---@return boolean opens
function sql.boundary(text)
  local statements, opens = core.scan_statements(text), false
  for _, statement in ipairs(statements) do
    opens = statement.begins or opens and not (statement.commits or statement.rolls_back)
  end
  local first = statements[1] or {}
  -- AND CHAIN would go on as part of what was lost.
  if first.begins and (first.commits or first.rolls_back) then
    return nil, true
  end
  return first.commits and "commits" or first.rolls_back and "rolls_back" or first.begins and "begins" or nil,
    opens
end

---@param text string
---@return boolean
function sql.asks_for_pid(text)
  return (text:find("_backend_pid", 1, true) or text:find("_BACKEND_PID", 1, true)) ~= nil
end

local function ends_statement(kind, value)
  return kind == "end" or kind == "symbol" and value == ";"
end

-- A LISTEN or an UNLISTEN that starts at this token, if it is one.
local function read_subscription(text, kind, verb, at)
  if kind ~= "word" or verb ~= "listen" and verb ~= "unlisten" then
    return nil
  end
  local channel
  kind, channel, at = core.scan(text, at)
  local named = kind == "word" or kind == "name"
  if (named or verb == "unlisten" and channel == "*") and ends_statement(core.scan(text, at)) then
    return { verb = verb, channel = named and channel or nil }
  end
end

local function may_subscribe(text)
  local kind, word = core.scan(text, 1)
  local later = text:find(";", 1, true)
  return kind == "word" and (word == "listen" or word == "unlisten")
    or later and text:find("[Ll][Ii][Ss][Tt][Ee][Nn]", later)
end

---The LISTEN and UNLISTEN statements of a text, if it has any. `UNLISTEN *` has no channel.
---@param text string
---@return { verb: "listen"|"unlisten", channel?: string }[]? changes
---@return boolean? has_others
function sql.subscriptions(text)
  if not may_subscribe(text) then
    return nil
  end
  local changes, has_others, starts = {}, false, true
  local kind, value, at = core.scan(text, 1)
  while kind ~= "end" do
    local ends = ends_statement(kind, value)
    if starts and not ends then
      local change = read_subscription(text, kind, value, at)
      changes[#changes + 1], has_others = change, has_others or not change
    end
    starts = ends
    kind, value, at = core.scan(text, at)
  end
  return changes[1] and changes, has_others
end

return sql
