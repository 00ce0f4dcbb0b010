-- The pool behind a pgmoon configuration. Objects with the same connection settings share one.
local cistern = require "cistern"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local loops = require "cistern.loops"
local tables = require "cistern.base.tables"
local open_pools = require("cistern.pool").open
local tls = require "cistern.pgmoon.tls"

local throw, try = exceptions.throw, exceptions.try

local SETTINGS =
  { "host", "port", "socket_path", "database", "user", "password", "application_name", "pool_name" }
-- Those in `config.cistern` that decide what a statement reaches, and as whom.
local IDENTITY = { "url", "host", "port", "database", "user", "password", "init_sql" }
-- Either can give libpq an address, which outranks a host.
local OVERRULING = { "PGHOSTADDR", "PGSERVICE" }
local LOOPBACK = { ["127.0.0.1"] = "localhost", ["::1"] = "localhost", [""] = "localhost" }
-- nginx's lua_socket_pool_size, which bounds pgmoon's idle connections.
local DEFAULT_SIZE = 30

local pools = {}

local shared = {}

local function conninfo(config, security)
  local keywords = tables.merge(security.keywords, { application_name = config.application_name or "pgmoon" })
  local pieces = tables.map(tables.keys(keywords), function(keyword)
    return ("%s='%s'"):format(keyword, (tostring(keywords[keyword]):gsub("['\\]", "\\%0")))
  end)
  return table.concat(pieces, " ")
end

local function address(config)
  if config.socket_path then
    return config.socket_path:match "^(.*)/%.s%.PGSQL%.(%d+)$"
  end
  return config.host, config.port
end

local function open(config, security)
  local host, port = address(config)
  if config.socket_path and not host then
    throw("socket_path must end in /.s.PGSQL. and a port")
  end
  -- libpq would take an empty one from the environment.
  for _, name in ipairs { "database", "user", "host", "port" } do
    if config[name] == "" or name == "database" and not config.database then
      throw("missing %s for connect", name)
    end
  end
  local pool_name = config.pool_name and config.pool_name:gsub("[^%w_.-]", "_"):sub(1, 48) or "pgmoon"
  local options = {
    name = tables.free_key(open_pools, pool_name),
    url = conninfo(config, security),
    tls_optional = security.optional,
    host = host or "127.0.0.1",
    port = tostring(port or 5432),
    database = config.database,
    user = config.user or "postgres",
    password = config.password,
    min = 0,
    max = config.max_pool_size or config.pool_size or DEFAULT_SIZE,
    max_waiting = config.backlog,
  }
  -- pgmoon has no timeout in a script, where migrations run.
  if not loops.in_nginx then
    options.query_timeout = false
  end
  options = tables.merge(options, config.cistern or {})
  -- Another URL has none of the keywords that were asked for, and must not connect without them.
  if config.ssl and config.cistern and config.cistern.url then
    throw("cistern.url would replace the TLS options: put them in the URL, and leave ssl out")
  end
  for _, name in ipairs(OVERRULING) do
    if (os.getenv(name) or "") ~= "" then
      if not (options.host:find "^[%d.]+$" or options.host:find ":") then
        throw("%s is set, and may overrule the host: unset it, or give an IP address", name)
      end
      options.url = ("%s hostaddr=%s"):format(options.url, options.host:match "^[%x.:]*")
    end
  end
  return try(cistern.pool(options))
end

local function find_shared(config, security)
  local parts = { config.ssl and conninfo(config, security) or "", tostring(security.optional) }
  for _, name in ipairs(SETTINGS) do
    parts[#parts + 1] = tostring(config[name])
  end
  for _, name in ipairs(config.cistern and IDENTITY or {}) do
    parts[#parts + 1] = tostring(config.cistern[name])
  end
  local key = table.concat(parts, "\0")
  if not shared[key] or open_pools[shared[key].name] ~= shared[key] then
    shared[key] = open(config, security)
  end
  return shared[key]
end

local function same_host(a, b)
  return (LOOPBACK[a] or a:lower()) == (LOOPBACK[b] or b:lower())
end

local function is_listed(list, wanted, same)
  for item in (list .. ","):gmatch "([^,]*)," do
    if same(item, tostring(wanted)) then
      return true
    end
  end
  return false
end

local function same_port(a, b)
  return tonumber(a == "" and "5432" or a) == tonumber(b)
end

-- The first thing that the configuration asks for and the pool does not lead to. What it leaves out is free.
local function difference(config, has)
  local host, port = address(config)
  for _, name in ipairs(config.cistern and IDENTITY or {}) do
    if config.cistern[name] then
      return "its own", "cistern." .. name
    end
  end
  if config.socket_path and not host then
    return "socket_path", config.socket_path
  elseif config.database and config.database ~= (has "dbname" ~= "" and has "dbname" or has "user") then
    return "database", config.database
  elseif config.user and config.user ~= has "user" then
    return "user", config.user
  elseif host and not is_listed(has "host" ~= "" and has "host" or has "hostaddr", host, same_host) then
    return "host", host
  elseif port and not is_listed(has "port", port, same_port) then
    return "port", port
  end
end

local function keywords_of(pool)
  return function(keyword)
    return core.connects_with(pool.handle, keyword)
  end
end

local function refuse(pool, name, value)
  throw("the configuration asks for %s %s, which pool '%s' does not have", name, value, pool.name)
end

local function choose(config, security, installed)
  local pool = type(config.pool) == "table" and config.pool or installed
  pool = type(pool) == "string" and try(cistern.get(pool)) or pool
  if pool then
    local name, value = difference(config, keywords_of(pool))
    if not name then
      return pool
    elseif pool == config.pool then
      refuse(pool, name, value)
    end
  end
  return find_shared(config, security)
end

---Throws if the configuration cannot be served as it asks.
---@param config table
---@param installed? cistern.Pool|string serves every configuration that asks for nothing else
---@return cistern.Pool
function pools.find(config, installed)
  local security = tls.read(config)
  local pool = choose(config, security, installed)
  if config.ssl then
    local name, value = tls.shortfall(security, keywords_of(pool))
    if name then
      refuse(pool, name, value)
    end
  end
  return pool
end

return pools
