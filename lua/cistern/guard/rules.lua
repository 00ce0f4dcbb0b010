-- Reads and checks the guard's rules file.

local core = require "cistern.core"

---@class cistern.GuardRule
---@field name string
---@field address string? an address, a range, or "local" for Unix sockets
---@field user string? these three are Lua patterns, made from the file's wildcards
---@field application string?
---@field database string?
---@field deny boolean?
---@field max integer?
---@field per ("address"|"user"|"application"|"database")? counts `max` for each value of that field
---@field max_idle number?
---@field max_idle_in_transaction number?
---@field reclaim_after number?
---@field on_violation ("log"|"terminate")?
---@field log boolean?

---@class cistern.GuardRules
---@field warn_at number a share of the server's connections
---@field [integer] cistern.GuardRule

local rules = {}

local function text(key, value)
  if type(value) ~= "string" then
    return nil, key .. " must be a string"
  end
  return value
end

local function wildcard(key, value)
  if type(value) ~= "string" then
    return text(key, value)
  end
  return "^" .. value:gsub("%*+", "*"):gsub("%p", "%%%0"):gsub("%%%*", ".*") .. "$"
end

local function flag(key, value)
  if type(value) ~= "boolean" then
    return nil, key .. " must be true or false"
  end
  return value
end

local function count(key, value)
  if type(value) ~= "number" or value < 0 or value % 1 ~= 0 then
    return nil, key .. " must be a whole number, 0 or more"
  end
  return value
end

local function share(key, value)
  if type(value) ~= "number" or not (value >= 0 and value <= 1) then
    return nil, key .. " must be a share of the server's connections, from 0 to 1"
  end
  return value
end

local function duration(key, value)
  if type(value) ~= "number" and type(value) ~= "string" then
    return nil, key .. ' must be a duration, such as 30 or "5m"'
  end
  return core.duration(key, value)
end

local function one_of(...)
  local choices = { ... }
  return function(key, value)
    for _, choice in ipairs(choices) do
      if value == choice then
        return value
      end
    end
    return nil, ("%s must be one of: %s"):format(key, table.concat(choices, ", "))
  end
end

local FILE_KEYS = { warn_at = share }
local RULE_KEYS = {
  name = text,
  address = text,
  user = wildcard,
  application = wildcard,
  database = wildcard,
  deny = flag,
  max = count,
  per = one_of("address", "user", "application", "database"),
  max_idle = duration,
  max_idle_in_transaction = duration,
  reclaim_after = duration,
  on_violation = one_of("log", "terminate"),
  log = flag,
}

local function read_key(readers, key, value)
  if readers[key] then
    return readers[key](key, value)
  end
  local names = {}
  for name in pairs(readers) do
    names[#names + 1] = name
  end
  table.sort(names)
  return nil,
    ('unknown key "%s"; did you mean "%s"?'):format(tostring(key), core.nearest(tostring(key), names))
end

local function read_rule(written, position)
  if type(written) ~= "table" then
    return nil, "it must be a table"
  end
  local rule = { name = "rule " .. position }
  for key, value in pairs(written) do
    local parsed, problem = read_key(RULE_KEYS, key, value)
    if parsed == nil then
      return nil, problem
    end
    rule[key] = parsed
  end
  if rule.per and not rule.max then
    return nil, "per needs a max"
  elseif rule.address and not (rule.address == "local" or rule.address:find "^[%x.:]+/?%d*$") then
    return nil, ('"%s" is not an address, a range or "local"'):format(rule.address)
  end
  return rule
end

local function read_all(written)
  local result, length = { warn_at = 0.8 }, 0
  for position, entry in ipairs(written) do
    local rule, problem = read_rule(entry, position)
    if not rule then
      return nil, ("rule %d: %s"):format(position, problem)
    end
    result[position], length = rule, position
  end
  for key, value in pairs(written) do
    if type(key) == "number" and not result[key] then
      return nil, ("the list of rules has a gap after rule %d"):format(length)
    elseif type(key) ~= "number" and (RULE_KEYS[key] or type(value) == "table") then
      return nil,
        ('"%s" is out of place: rules are a list, as in return { { user = "cron", max = 2 } }'):format(
          tostring(key)
        )
    elseif type(key) ~= "number" then
      local parsed, problem = read_key(FILE_KEYS, key, value)
      if parsed == nil then
        return nil, problem
      end
      result[key] = parsed
    end
  end
  if length == 0 then
    return nil, "there are no rules"
  end
  return result
end

---The file is run with no globals, and returns a list of rules.
---@param path string
---@return cistern.GuardRules?
---@return string? message
function rules.load(path)
  local chunk, problem = loadfile(path, "t", {})
  if not chunk then
    return nil, problem
  end
  local ran, written = pcall(chunk)
  if not ran then
    return nil, tostring(written)
  elseif type(written) ~= "table" then
    return nil, path .. ": it must return a list of rules"
  end
  local result, cause = read_all(written)
  return result, cause and path .. ": " .. cause
end

return rules
