-- Reads and checks the guard's rules file.

local exceptions = require "cistern.base.exceptions"
local schema = require "cistern.base.schema"

local throw, try = exceptions.throw, exceptions.try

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

local wildcard = schema.of_type("string", "a string", function(text)
  return "^" .. text:gsub("%*+", "*"):gsub("%p", "%%%0"):gsub("%%%*", ".*") .. "$"
end)

local FILE_KEYS = { warn_at = schema.number(0, 1, "a share of the server's connections, from 0 to 1") }
local RULE_KEYS = {
  name = schema.string,
  address = schema.string,
  user = wildcard,
  application = wildcard,
  database = wildcard,
  deny = schema.boolean,
  max = schema.whole(0),
  per = schema.one_of { "address", "user", "application", "database" },
  max_idle = schema.duration,
  max_idle_in_transaction = schema.duration,
  reclaim_after = schema.duration,
  on_violation = schema.one_of({ "log", "terminate" }, "one of: log, terminate"),
  log = schema.boolean,
}

local function read_rule(written)
  if type(written) ~= "table" then
    return nil, "it must be a table"
  end
  local rule, problem = schema.read(RULE_KEYS, written)
  if rule and rule.per and not rule.max then
    return nil, "per needs a max"
  elseif rule and rule.address and not (rule.address == "local" or rule.address:find "^[%x.:]+/?%d*$") then
    return nil, ('"%s" is not an address, a range or "local"'):format(rule.address)
  end
  return rule, problem
end

local function read_all(written)
  if type(written) ~= "table" then
    throw "it must return a list of rules"
  end
  local list, named = {}, {}
  for position, entry in ipairs(written) do
    local rule, problem = read_rule(entry)
    list[position] = rule or throw("rule %d: %s", position, problem)
    list[position].name = list[position].name or ("rule " .. position)
  end
  for key, value in pairs(written) do
    if type(key) == "number" and not list[key] then
      throw("the list of rules has a gap after rule %d", #list)
    elseif type(key) ~= "number" and (RULE_KEYS[key] or type(value) == "table") then
      local message = '"%s" is out of place: rules are a list, as in return { { user = "cron", max = 2 } }'
      throw(message, tostring(key))
    elseif type(key) ~= "number" then
      named[key] = value
    end
  end
  list.warn_at = try(schema.read(FILE_KEYS, named)).warn_at or 0.8
  return list[1] and list or throw "there are no rules"
end

---The file is run with no globals, and returns a list of rules. Throws if anything in it is wrong.
---@param path string
---@return cistern.GuardRules
return function(path)
  local ran, written = pcall(try(loadfile(path, "t", {})))
  try(ran, tostring(written))
  local rules, cause = exceptions.protect(read_all, written)
  return rules or throw("%s: %s", path, cause)
end
