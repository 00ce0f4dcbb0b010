-- Chooses the pool behind a pgmoon configuration: one that the application gave, or else one of the adapter's own.
local asked_for = require("cistern.pgmoon.class").asked_for
local cistern = require "cistern"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local own_pools = require "cistern.pgmoon.own_pools"
local tls = require "cistern.pgmoon.tls"

local throw, try = exceptions.throw, exceptions.try

local LOOPBACK = { ["127.0.0.1"] = "localhost", ["::1"] = "localhost", [""] = "localhost" }

local pools = {}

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
  local host, port, user = asked_for(config, "host"), asked_for(config, "port"), asked_for(config, "user")
  local path = (host or config.socket_path) and own_pools.socket_path(config)
  if path then
    host, port = own_pools.address(config)
  elseif host then
    host = own_pools.address(config)
  end
  local added = config.cistern
  for _, name in ipairs(added and own_pools.IDENTITY or {}) do
    if added[name] then
      return "its own", "cistern." .. name
    end
  end
  if added and added.credentials then
    return "its own", "cistern.credentials"
  elseif path and not host then
    return "socket_path", path
  elseif config.database and config.database ~= has "dbname" then
    return "database", config.database
  elseif user and user ~= has "user" then
    return "user", user
  elseif host and not is_listed(has "host", host, same_host) then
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

local function choose(config, installed)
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
end

---Throws if the configuration cannot be served as it asks.
---@param config table
---@param installed? cistern.Pool|string serves every configuration that asks for nothing else
---@return cistern.Pool pool
---@return cistern.pgmoon.OwnPool? own
function pools.find(config, installed)
  local security = tls.read(config)
  local pool, own = choose(config, installed), nil
  if not pool then
    own = own_pools.find(config, security)
    pool = own.pool
  end
  if config.ssl then
    local name, value = tls.shortfall(security, keywords_of(pool))
    if name then
      refuse(pool, name, value)
    end
  end
  return pool, own
end

return pools
