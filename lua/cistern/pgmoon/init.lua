-- pgmoon's API on top of shared cistern pools.
local arguments = require "cistern.base.arguments"
local fail = require "cistern.base.fail"
local postgres = require "cistern.pgmoon.postgres"

local SUBMODULES = { "arrays", "hstore", "json", "pool" }

local pgmoon = {
  ---The release of pgmoon whose behaviour this follows.
  VERSION = "1.17.0",
  NULL = postgres.methods.NULL,
  Postgres = postgres.Postgres,
  new = postgres.Postgres,
  last_error = postgres.last_error,
}

---Has `require "pgmoon"` and its submodules give this adapter. Call it before anything requires them.
---@param options? { pool?: cistern.Pool|string, client?: string|fun(): string? }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function pgmoon.install(options)
  options = options or {}
  arguments.expect(options, "table", "the options")
  local ok, message, code, details = arguments.known(options, { "pool", "client" }, "install")
  if not ok then
    return nil, message, code, details
  end
  local pool, client = options.pool, options.client
  if pool ~= nil and type(pool) ~= "string" and not (type(pool) == "table" and pool.handle) then
    return fail("invalid", "pool must be a cistern pool, a view of one, or a pool's name")
  elseif client ~= nil and type(client) ~= "string" and type(client) ~= "function" then
    return fail("invalid", "client must be a name, or a function that returns one")
  elseif (package.loaded.pgmoon or pgmoon) ~= pgmoon then
    return fail("invalid", "pgmoon itself is loaded already: call install before anything requires it")
  end
  postgres.defaults = { pool = pool, client = client }
  package.loaded.pgmoon = pgmoon
  for _, name in ipairs(SUBMODULES) do
    package.loaded["pgmoon." .. name] = require("cistern.pgmoon." .. name)
  end
  return true
end

return pgmoon
