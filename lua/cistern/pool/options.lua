-- A user's table of pool options, as the core takes it.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local policy = require "cistern.pool.policy"
local prefixed = require "cistern.base.prefixed"
local tables = require "cistern.base.tables"

local throw, try = exceptions.throw, exceptions.try

-- Those that the Lua layer deals with itself.
local OWN = tables.merge(policy.OPTIONS, { types = true, loop = true, trace = true, credentials = true })

-- The core would take `false` for a host or a password of that name.
local TEXT = { url = true, host = true, port = true, database = true, user = true, password = true }

local function set(options, name, value)
  if value == core.null or value == false and TEXT[name] then
    return try(options:unset(name))
  end
  return try(options:set(name, value))
end

local function set_clients(options, clients)
  clients = clients ~= core.null and clients
  if clients and type(clients) ~= "table" then
    throw("clients must be a table of rules by name, not a %s", type(clients))
  end
  options:clear_clients()
  for client, rule in pairs(clients or {}) do
    if type(client) ~= "string" or type(rule) ~= "table" then
      throw("clients[%s] must be a rule under a name, such as reports = { max = 2 }", tostring(client))
    end
    try(options:set_client(client))
    for key, value in pairs(rule) do
      try(options:set_client(client, tostring(key), value))
    end
  end
end

local function set_budget(options, budget)
  if budget == core.null or not budget then
    return set(options, "budget", false)
  elseif type(budget) ~= "table" then
    throw("budget must be a table with a name and a total, not a %s", type(budget))
  end
  for key, value in pairs(budget) do
    set(options, "budget." .. tostring(key), value)
  end
end

local function set_record(options, folder)
  if folder and folder ~= core.null and type(folder) ~= "string" then
    throw("record must be the path of a folder, or false, not a %s", type(folder))
  end
  set(options, "record", type(folder) == "string" and folder ~= "" and prefixed(folder) or folder)
end

local SETTERS = { clients = set_clients, budget = set_budget, record = set_record }

local NAMES = tables.keys(tables.merge(core.pool_options(), tables.merge(SETTERS, OWN)))

-- The core puts a misspelling of its own names right, and hides a key that could hold a password.
local function set_plain(options, name, value)
  local nearest = core.nearest(name, NAMES)
  if OWN[nearest] and name:find "^[%w_ -]+$" then
    throw('unknown option "%.64s"; did you mean "%s"?', name, nearest)
  end
  set(options, name, value)
end

---Throws if one is wrong.
---@param given table
---@return cistern.core.Options
local function read(given)
  local options = core.options()
  for name, value in pairs(given) do
    if SETTERS[name] then
      SETTERS[name](options, value)
    elseif not OWN[name] then
      set_plain(options, tostring(name), value)
    end
  end
  return options
end

return { read = read, OWN = OWN }
