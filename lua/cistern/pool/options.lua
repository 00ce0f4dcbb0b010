-- A user's table of pool options, as the core takes it.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local policy = require "cistern.pool.policy"
local prefixed = require "cistern.base.prefixed"
local schema = require "cistern.base.schema"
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

local REPLICA = { url = schema.string, min = schema.any, max = schema.any }

local function is_list(list)
  local count = 0
  for _ in pairs(list) do
    count = count + 1
  end
  return count == #list
end

local function set_replicas(options, replicas)
  if replicas == core.null or not replicas then
    return try(options:unset "replicas")
  end
  local list, urls = type(replicas) == "string" and { replicas } or replicas, {}
  if type(list) ~= "table" or not is_list(list) then
    throw 'replicas must be a list of URLs, or of tables such as { url = "postgres://replica", max = 20 }'
  end
  for place, given in ipairs(list) do
    local replica = type(given) == "table" and try(schema.read(REPLICA, given, "replica " .. place))
      or { url = given }
    if type(replica.url) ~= "string" or not replica.url:find "^%s*%S[^\r\n]*%s*$" then
      throw("replica %d needs one URL, on one line", place)
    end
    urls[place] = replica.url
    for key, size in pairs(tables.pick(replica, { "min", "max" })) do
      try(options:set(("replicas.%d.%s"):format(place, key), size))
    end
  end
  set(options, "replicas", urls[1] and table.concat(urls, "\n") or core.null)
end

local SETTERS = { replicas = set_replicas, clients = set_clients, budget = set_budget, record = set_record }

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
