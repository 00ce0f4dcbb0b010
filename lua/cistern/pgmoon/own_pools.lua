-- The pools that the adapter opens itself. Objects with the same connection settings share one.
local cistern = require "cistern"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local loops = require "cistern.loops"
local open_pools = require("cistern.pool").open
local tables = require "cistern.base.tables"

local directives = loops.in_nginx and require "cistern.pgmoon.directives"
local throw, try = exceptions.throw, exceptions.try

local SETTINGS =
  { "host", "port", "socket_path", "database", "user", "password", "application_name", "pool_name" }
-- Either can give libpq an address, which outranks a host.
local OVERRULING = { "PGHOSTADDR", "PGSERVICE" }
-- nginx's lua_socket_pool_size, which bounds pgmoon's idle connections.
local DEFAULT_SIZE = 30
local USUAL_READ_TIMEOUT = 60
-- Beyond this many, as with a password that changes or a database for each tenant, unused ones are closed.
local FEW = 16

local own_pools = {}

---The options in `config.cistern` that decide what a statement reaches, and as whom.
own_pools.IDENTITY = { "url", "host", "port", "database", "user", "password", "init_sql" }

---@class cistern.pgmoon.OwnPool
---@field pool cistern.Pool
---@field options table what `config.cistern` gave
---@field package users table<cistern.pgmoon.Postgres, true> the objects that are connected
---@field private parked integer how many connections pgmoon would have idle, after `keepalive`
---@field keeps_alive? boolean an object has called `keepalive`
local OwnPool = {}
OwnPool.__index = OwnPool

---@type table<string, cistern.pgmoon.OwnPool>
local by_settings = {}
local has_grown = false

---@param config table
---@return string? host
---@return string|integer? port
function own_pools.address(config)
  if config.socket_path then
    return config.socket_path:match "^(.*)/%.s%.PGSQL%.(%d+)$"
  end
  return config.host, config.port
end

-- pgmoon asks for no client_encoding, so the server converts nothing.
local function conninfo(config, security)
  local keywords =
    tables.merge(security.keywords, { application_name = config.application_name, client_encoding = "" })
  if directives and keywords.sslmode:find "^verify" then
    keywords.sslrootcert = keywords.sslrootcert or directives.file "lua_ssl_trusted_certificate"
    keywords.sslcrl = directives.file "lua_ssl_crl"
  end
  local pieces = tables.map(tables.keys(keywords), function(keyword)
    return ("%s='%s'"):format(keyword, (tostring(keywords[keyword]):gsub("['\\]", "\\%0")))
  end)
  return table.concat(pieces, " ")
end

local function open(config, security)
  local host, port = own_pools.address(config)
  if config.socket_path and not host then
    throw("socket_path must end in /.s.PGSQL. and a port")
  end
  -- libpq would take an empty one from the environment.
  for _, name in ipairs { "database", "user", "host", "port" } do
    if config[name] == "" then
      throw("missing %s for connect", name)
    end
  end
  local pool_name = config.pool_name and config.pool_name:gsub("[^%w_.-]", "_"):sub(1, 48) or "pgmoon"
  local options = {
    name = tables.free_key(open_pools, pool_name),
    url = conninfo(config, security),
    tls_optional = security.optional,
    host = host,
    port = tostring(port),
    database = config.database,
    user = config.user,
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
  local pool, users = try(cistern.pool(options)), setmetatable({}, { __mode = "k" })
  return setmetatable({ pool = pool, options = config.cistern or {}, users = users, parked = 0 }, OwnPool)
end

---Throws if the configuration is wrong.
---@param config table
---@param security cistern.pgmoon.Tls
---@return cistern.pgmoon.OwnPool
function own_pools.find(config, security)
  local parts = { config.ssl and conninfo(config, security) or "", tostring(security.optional) }
  for _, name in ipairs(SETTINGS) do
    parts[#parts + 1] = tostring(config[name])
  end
  for _, name in ipairs(config.cistern and own_pools.IDENTITY or {}) do
    parts[#parts + 1] = tostring(config.cistern[name])
  end
  local key = table.concat(parts, "\0")
  local own = by_settings[key]
  if not own or open_pools[own.pool.name] ~= own.pool then
    own = open(config, security)
    by_settings[key], has_grown = own, true
  end
  -- Two functions may log in as two users. Or they may be one that is made anew for each request, with a pool each.
  local credentials = config.cistern and config.cistern.credentials or nil
  if credentials ~= own.options.credentials and not config.pool_name then
    throw(
      "pool '%s' has these settings and other credentials: use one function for both, or give each a pool_name",
      own.pool.name
    )
  end
  return own
end

local function close_unused()
  local keys = tables.keys(by_settings)
  for _, key in ipairs(#keys > FEW and keys or {}) do
    local own = by_settings[key]
    if own and not next(own.users) and not core.is_connected(own.pool.handle) then
      by_settings[key] = nil
      own.pool:close { timeout = 0 }
    end
  end
end

---An object is about to connect.
---@param pg cistern.pgmoon.Postgres
function OwnPool:join(pg)
  self.users[pg] = true
  self.parked = self.parked > 0 and core.is_connected(self.pool.handle) and self.parked - 1 or 0
  if has_grown then
    has_grown = false
    close_unused()
  end
end

---Unless it `parks` its connection, the pool is left with no more sessions than pgmoon would have idle.
---@param pg cistern.pgmoon.Postgres
---@param parks? boolean
function OwnPool:leave(pg, parks)
  self.users[pg] = nil
  if parks then
    self.parked, self.keeps_alive = self.parked + 1, true
  else
    core.dismiss(self.pool.handle, self.parked)
  end
end

---What lua_socket_read_timeout allows a statement here, if that is more than the pool's default.
---@return number? seconds
function OwnPool:longer_timeout()
  local seconds = directives
    and self.options.query_timeout == nil
    and directives.seconds "lua_socket_read_timeout"
  return seconds and seconds > USUAL_READ_TIMEOUT and seconds or nil
end

return own_pools
