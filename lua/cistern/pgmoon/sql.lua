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

---@param name any
---@return string
function sql.identifier(name)
  return '"' .. tostring(name):gsub('"', '""') .. '"'
end

local BOUNDARIES = {
  begin = "begin",
  start = "begin",
  commit = "commit",
  ["end"] = "commit",
  rollback = "rollback",
  abort = "rollback",
}
local FILLERS = { [""] = true, work = true, transaction = true }

local function ending(statement)
  local word, rest = statement:match "^%s*(%a+)%s*(%a*)[%s;]*$"
  return word and FILLERS[rest] and BOUNDARIES[word] ~= "begin" and BOUNDARIES[word] or nil
end

---Whether a text starts with BEGIN ("whole" if it also ends that transaction), or is only a COMMIT or a ROLLBACK.
---@param text string
---@return "begin"|"whole"|"commit"|"rollback"|nil
function sql.boundary(text)
  text = text:lower()
  if BOUNDARIES[text:match "^%s*(%a*)"] ~= "begin" then
    return ending(text)
  end
  return ending(text:reverse():match("^[%s;]*([^;]*)"):reverse()) and "whole" or "begin"
end

local function read_name(text, at)
  local name, after = text:match("^([%a_\128-\255][%w_$\128-\255]*)()", at)
  if name then
    return name:gsub("[A-Z]", string.lower), after
  end
  local pieces = {}
  repeat
    local piece
    piece, after = text:match('^"([^"]*)"()', at)
    pieces[#pieces + 1], at = piece, after or at
  until not piece
  return pieces[1] and table.concat(pieces, '"'), at
end

---The statements of a text that has only LISTEN and UNLISTEN. `UNLISTEN *` has no channel.
---@param text string
---@return { verb: "listen"|"unlisten", channel?: string }[]?
function sql.subscriptions(text)
  local found, at = nil, 1
  repeat
    local verb, after = text:match("^%s*([uU]?[nN]?[lL][iI][sS][tT][eE][nN])%f[^%w_]%s*()", at)
    verb = verb and verb:lower()
    if verb ~= "listen" and verb ~= "unlisten" then
      return nil
    end
    local channel, past = read_name(text, after)
    past = channel and past or verb == "unlisten" and text:match("^%*()", after)
    at = past and (text:match("^%s*;[%s;]*()", past) or text:match("^%s*()$", past))
    if not at then
      return nil
    end
    found = found or {}
    found[#found + 1] = { verb = verb, channel = channel }
  until at > #text
  return found
end

return sql
