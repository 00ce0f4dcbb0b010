-- A user's table of pool options, as the core takes it.
local core = require "cistern.core"
local fail = require "cistern.base.fail"
local policy = require "cistern.pool.policy"
local tables = require "cistern.base.tables"

-- Those that the Lua layer deals with itself.
local OWN = tables.merge(policy.OPTIONS, { types = true, loop = true })

-- The core would take `false` for a host or a password of that name.
local TEXT = { url = true, host = true, port = true, database = true, user = true, password = true }

local function set(options, name, value)
  if value == core.null or value == false and TEXT[name] then
    return options:unset(name)
  end
  return options:set(name, value)
end

local function set_clients(options, clients)
  clients = clients ~= core.null and clients
  if clients and type(clients) ~= "table" then
    return fail("invalid", "clients must be a table of rules by name, not a %s", type(clients))
  end
  options:clear_clients()
  for client, rule in pairs(clients or {}) do
    if type(client) ~= "string" or type(rule) ~= "table" then
      return fail(
        "invalid",
        "clients[%s] must be a rule under a name, such as reports = { max = 2 }",
        tostring(client)
      )
    end
    local ok, message, code, details = options:set_client(client)
    for key, value in pairs(rule) do
      if ok then
        ok, message, code, details = options:set_client(client, tostring(key), value)
      end
    end
    if not ok then
      return nil, message, code, details
    end
  end
  return true
end

local function set_budget(options, budget)
  budget = budget ~= core.null and budget
  if budget and type(budget) ~= "table" then
    return fail("invalid", "budget must be a table with a name and a total, not a %s", type(budget))
  elseif not budget then
    return options:set("budget", false)
  end
  for key, value in pairs(budget) do
    local ok, message, code, details = set(options, "budget." .. tostring(key), value)
    if not ok then
      return nil, message, code, details
    end
  end
  return true
end

local SETTERS = { clients = set_clients, budget = set_budget }

local NAMES = tables.keys(tables.merge(core.pool_options(), tables.merge(SETTERS, OWN)))

-- The core puts a misspelling of its own names right, and hides a key that could hold a password.
local function set_plain(options, name, value)
  local nearest = core.nearest(name, NAMES)
  if OWN[nearest] and name:find "^[%w_ -]+$" then
    return fail("invalid", 'unknown option "%.64s"; did you mean "%s"?', name, nearest)
  end
  return set(options, name, value)
end

---@param given table
---@return cistern.core.Options? options
---@return string? message
---@return string? code
---@return table? details
return function(given)
  local options = core.options()
  for name, value in pairs(given) do
    ---@type true?, string?, string?, table?
    local ok, message, code, details = true, nil, nil, nil
    if SETTERS[name] then
      ok, message, code, details = SETTERS[name](options, value)
    elseif not OWN[name] then
      ok, message, code, details = set_plain(options, tostring(name), value)
    end
    if not ok then
      return nil, message, code, details
    end
  end
  return options
end
