-- pgmoon's API on top of shared cistern pools.
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local postgres = require "cistern.pgmoon.postgres"
local schema = require "cistern.base.schema"

local SUBMODULES = { "arrays", "hstore", "json", "pool" }

local OPTIONS = {
  pool = schema.where("a cistern pool, a view of one, or a pool's name", function(value)
    return type(value) == "string" or type(value) == "table" and value.handle
  end),
  client = schema.where("a name, or a function that returns one", function(value)
    return type(value) == "string" or type(value) == "function"
  end),
  key = schema.where("a function that returns a key, or nil", function(value)
    return type(value) == "function"
  end),
}

local pgmoon = {
  ---The release of pgmoon whose behaviour this follows.
  VERSION = "1.17.0",
  NULL = postgres.methods.NULL,
  Postgres = postgres.Postgres,
  new = postgres.Postgres,
  last_error = postgres.last_error,
}

---Has `require "pgmoon"` and its submodules give this adapter. Call it before anything requires them.
---@param given? { pool?: cistern.Pool|string, client?: (string|fun(): string?), key?: fun(): (string|number)? }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function pgmoon.install(given)
  expect(given or {}, "table", "the options")
  local options, message, code, details = schema.read(OPTIONS, given or {}, "install")
  if not options then
    return nil, message, code, details
  elseif (package.loaded.pgmoon or pgmoon) ~= pgmoon then
    return fail("invalid", "pgmoon itself is loaded already: call install before anything requires it")
  end
  postgres.defaults = options
  package.loaded.pgmoon = pgmoon
  for _, name in ipairs(SUBMODULES) do
    package.loaded["pgmoon." .. name] = require("cistern.pgmoon." .. name)
  end
  return true
end

return pgmoon
