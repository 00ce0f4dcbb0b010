-- The pool behind a pgmoon configuration. Objects with the same connection settings share one.
local cistern = require "cistern"
local loops = require "cistern.loops"

local SETTINGS = {
  "host",
  "port",
  "socket_path",
  "database",
  "user",
  "password",
  "ssl",
  "ssl_required",
  "ssl_verify",
  "cafile",
  "cert",
  "key",
  "application_name",
  "pool_name",
}
-- nginx's lua_socket_pool_size, which bounds pgmoon's idle connections.
local DEFAULT_SIZE = 30

local pools = {}

local shared = {}

local function ssl_mode(config)
  if not config.ssl then
    return "disable"
  end
  return config.ssl_verify and "verify-full" or config.ssl_required and "require" or "prefer"
end

local function conninfo(config)
  local pieces = {}
  for keyword, value in pairs {
    sslmode = ssl_mode(config),
    sslrootcert = config.cafile,
    sslcert = config.cert,
    sslkey = config.key,
    application_name = config.application_name or "pgmoon",
  } do
    pieces[#pieces + 1] = ("%s='%s'"):format(keyword, (tostring(value):gsub("['\\]", "\\%0")))
  end
  return table.concat(pieces, " ")
end

local function free_name(wanted)
  local name, number = wanted, 1
  while cistern.get(name) do
    number = number + 1
    name = wanted .. "-" .. number
  end
  return name
end

local function open(config)
  local host, port = config.host or "127.0.0.1", config.port or 5432
  if config.socket_path then
    host, port = config.socket_path:match "^(.*)/%.s%.PGSQL%.(%d+)$"
    if not host then
      return nil, "socket_path must end in /.s.PGSQL. and a port", "invalid", {}
    end
  end
  if not config.database then
    return nil, "missing database for connect", "invalid", {}
  end
  local options = {
    name = free_name(config.pool_name and config.pool_name:gsub("[^%w_.-]", "_"):sub(1, 48) or "pgmoon"),
    url = conninfo(config),
    host = host,
    port = tostring(port),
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
  for name, value in pairs(config.cistern or {}) do
    options[name] = value
  end
  return cistern.pool(options)
end

---@param config table
---@return cistern.Pool? pool
---@return string? message
---@return string? code
---@return table? details
function pools.find(config)
  local parts = {}
  for i, name in ipairs(SETTINGS) do
    parts[i] = tostring(config[name])
  end
  local key = table.concat(parts, "\0")
  local pool, message, code, details = shared[key], nil, nil, nil
  if not pool or cistern.get(pool.name) ~= pool then
    pool, message, code, details = open(config)
    shared[key] = pool
  end
  return pool, message, code, details
end

return pools
