-- The pools that the adapter opens itself. Objects with the same connection settings share one.
local cistern = require "cistern"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local loops = require "cistern.loops"
local open_pools = require("cistern.pool").open
local tables = require "cistern.base.tables"

local directives = loops.in_nginx and require "cistern.pgmoon.directives"
local throw, try = exceptions.throw, exceptions.try

local SETTINGS = ("%s\0"):rep(10)
-- Either can give libpq an address, which outranks a host.
local OVERRULING = { "PGHOSTADDR", "PGSERVICE" }
-- nginx's lua_socket_pool_size, which bounds pgmoon's idle connections.
local DEFAULT_SIZE = 30
local USUAL_READ_TIMEOUT = 60
-- Beyond this many, as with a password that changes or a database for each tenant, unused ones are closed.
local FEW = 16
-- A pool that is down fails its callers fast for this long after the last of them, and then stops connecting.
local SECONDS_DOWN = 5
-- A change may have its COMMIT still to come, and a login that began before it may end after it.
local SECONDS_TO_SETTLE = 1

local own_pools = {}

---The options in `config.cistern` that decide what a statement reaches, and as whom.
own_pools.IDENTITY = { "url", "host", "port", "database", "user", "password", "init_sql" }

---@class cistern.pgmoon.OwnPool
---@field pool cistern.Pool
---@field options table what `config.cistern` gave
---@field package users table<cistern.pgmoon.Postgres, true> the objects that are connected
---@field private parked integer how many connections pgmoon would have idle, after `keepalive`
---@field keeps_alive? boolean an object has called `keepalive`
---@field private has_dismissed? boolean
local OwnPool = {}
OwnPool.__index = OwnPool

---@type table<string, cistern.pgmoon.OwnPool>
local by_settings = {}
local has_grown = false
local logins_changed_at

---A statement has changed what a new session gets. No `connect` may now be given one that `disconnect` let linger.
function own_pools.note_changed_logins()
  logins_changed_at = core.now() + SECONDS_TO_SETTLE
end

---A cosocket also takes one as its host, after "unix:".
---@param config table
---@return string?
function own_pools.socket_path(config)
  return config.socket_path or tostring(config.host):match "^unix:(.*)"
end

---@param config table
---@return string? host
---@return string|integer? port
function own_pools.address(config)
  local host, path = tostring(config.host), own_pools.socket_path(config)
  if path then
    return path:match "^(.*)/%.s%.PGSQL%.(%d+)$"
  end
  return host:match "^%[(.*)%]$" or host, config.port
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

-- nginx's master has read the file, perhaps as root. libpq would pass over one that it cannot read.
local function check_revocations(security)
  local path = directives and security.keywords.sslmode:find "^verify" and directives.file "lua_ssl_crl"
  if path then
    local file, problem = io.open(path)
    if not file then
      throw("ssl_verify needs a lua_ssl_crl that the workers' user can read: %s", problem)
    else
      file:close()
    end
  end
end

local function open(config, security)
  local host, port = own_pools.address(config)
  if not host then
    throw("socket_path must end in /.s.PGSQL. and a port")
  end
  check_revocations(security)
  -- libpq would take an empty one from the environment.
  for _, name in ipairs { "database", "user", "host", "port" } do
    if config[name] == "" then
      throw("missing %s for connect", name)
    end
  end
  local pool_name = tostring(config.pool_name or ""):gsub("[^%w_.-]", "_"):sub(1, 48)
  local options = {
    name = tables.free_key(open_pools, pool_name ~= "" and pool_name or "pgmoon"),
    url = conninfo(config, security),
    tls_optional = security.optional,
    host = host,
    port = tostring(port),
    database = config.database,
    user = config.user,
    password = config.password or nil,
    min = 0,
    max = config.max_pool_size or config.pool_size or DEFAULT_SIZE,
    max_waiting = config.backlog or nil,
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
  local added = config.cistern
  -- stylua: ignore
  local key = SETTINGS:format(
    config.host, config.port, config.socket_path, config.database, config.user, config.password,
    config.application_name, config.pool_name, config.ssl and conninfo(config, security) or "", security.optional
  )
  if added then
    for _, name in ipairs(own_pools.IDENTITY) do
      key = added[name] and ("%s%s\0%s\0"):format(key, name, added[name]) or key
    end
  end
  local own = by_settings[key]
  if not own or open_pools[own.pool.name] ~= own.pool then
    own = open(config, security)
    by_settings[key], has_grown = own, true
  end
  -- Two functions may log in as two users. Or they may be one that is made anew for each request, with a pool each.
  local credentials = added and added.credentials or nil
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
---@return boolean must_log_in whatever is still open is about to close
function OwnPool:join(pg)
  local must_log_in = self.has_dismissed
    and logins_changed_at
    and core.close_dismissed(self.pool.handle, core.now() - logins_changed_at)
  self.users[pg] = true
  self.parked = self.parked > 0 and core.is_connected(self.pool.handle) and self.parked - 1 or 0
  if has_grown then
    has_grown = false
    close_unused()
  end
  return must_log_in or false
end

---Unless it `parks` its connection, the pool is left with no more sessions than pgmoon would have idle.
---@param pg cistern.pgmoon.Postgres
---@param parks? boolean
function OwnPool:leave(pg, parks)
  self.users[pg] = nil
  if parks then
    self.parked, self.keeps_alive = self.parked + 1, true
  else
    self.has_dismissed = true
    core.dismiss(self.pool.handle, self.parked)
    core.give_up(self.pool.handle, self.keeps_alive and SECONDS_DOWN or 0)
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
