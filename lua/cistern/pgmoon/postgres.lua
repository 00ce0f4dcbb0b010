-- The object that pgmoon.new gives.
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local params = require "cistern.values.params"
local pools = require "cistern.pgmoon.pools"
local session = require "cistern.pgmoon.session"
local sql = require "cistern.pgmoon.sql"
local values = require "cistern.pgmoon.values"

local unpack = table.unpack or unpack

---@class cistern.pgmoon.Postgres
---@field config table
---@field NULL any
---@field convert_null boolean
---@field PG_TYPES table<integer, string>
---@field type_deserializers table<string, function>
---@field plans table<integer, any> made from those two, as types turn up
---@field state cistern.pgmoon.Session outside nginx
---@field pinned? table<cistern.pgmoon.Session, true> in nginx, the requests' sessions that may have a connection
---@field base? cistern.Pool while it is connected
---@field source? cistern.Pool a view of that, with the timeout
---@field client? string of that view
---@field key? string|number of that view
---@field timeout? number seconds
---@field listener? cistern.Listener
---@field failure? { message: string, code: string, details: table }
local Postgres = {
  NULL = sql.NULL,
  convert_null = false,
  PG_TYPES = values.types,
  type_deserializers = values.deserializers,
  plans = {},
}
Postgres.__index = Postgres

local postgres = { methods = Postgres }

---What `install` was given.
---@type { pool?: cistern.Pool|string, client?: (string|fun(): string?), key?: fun(): (string|number)? }
postgres.defaults = {}

local reached = setmetatable({}, { __mode = "k" })

-- Where the last failure is kept for code that never sees the object, such as a Lapis error handler.
local context = session.context

local function failed(self, message, code, details)
  self.failure = { message = values.message(message, details), code = code, details = details or {} }
  context().cistern_pgmoon_failure = self.failure
  return nil, self.failure.message
end

local function succeeded(self)
  self.failure, context().cistern_pgmoon_failure = nil, nil
end

local function describe(failure)
  if failure then
    return failure.code, failure.message, failure.details
  end
  return nil
end

---The same as the method, for whichever object failed last in this nginx request, or else in this Lua state.
---@return string? code
---@return string? message
---@return table? details
function postgres.last_error()
  return describe(context().cistern_pgmoon_failure)
end

---Why the last call failed, if it did. A ROLLBACK does not clear it.
---@return string? code
---@return string? message
---@return table? details
function Postgres:last_error()
  return describe(self.failure)
end

---A table that makes objects when it is called, as pgmoon's classes do.
---@param name string
---@param methods table
---@return table
function postgres.class(name, methods)
  return setmetatable({ __base = methods, __name = name }, {
    __index = methods,
    __call = function(_, config)
      config = config or {}
      expect(config, "table", "the configuration")
      local self = { config = config, state = {}, convert_null = config.convert_null, sock_type = "cistern" }
      return setmetatable(self, methods)
    end,
  })
end

postgres.Postgres = postgres.class("Postgres", Postgres)

function Postgres:__tostring()
  return ("<Postgres socket: %s>"):format(self.base and "cistern pool " .. self.base.name or "not connected")
end

---@return cistern.pgmoon.Session
function Postgres:session()
  return session.of(self)
end

local function find_source(self)
  if not self.base then
    return nil, "not connected: call connect first", "closed"
  end
  local client = self.config.client or postgres.defaults.client
  if type(client) == "function" then
    client = client()
  end
  -- In an object's own configuration, `key` is pgmoon's name for a TLS key.
  local key = postgres.defaults.key and postgres.defaults.key()
  if self.source and client == self.client and key == self.key then
    return self.source
  elseif not client and not key and not self.timeout then
    return self.base
  end
  local view, message, code, details = self.base:with {
    client = client,
    key = key,
    acquire_timeout = self.timeout,
    query_timeout = self.timeout,
  }
  self.source, self.client, self.key = view, client, key
  return view, message, code, details
end

---Reaches the database only until its pool has been seen to work.
---@return true? ok
---@return string? message
function Postgres:connect()
  Postgres.disconnect(self)
  local found, message, code, details = exceptions.protect(pools.find, self.config, postgres.defaults.pool)
  self.base = found
  if found and not reached[found.pool] then
    local source, conn
    source, message, code, details = find_source(self)
    if source then
      conn, message, code, details = source:acquire()
    end
    reached[found.pool] = conn and conn:release()
  end
  if message then
    Postgres.disconnect(self)
    return failed(self, message, code, details)
  end
  return true
end

---Gives back whatever the object holds. It never waits, and the pool's connections stay open.
---@return 1 ok
function Postgres:disconnect()
  session.unpin(self:session())
  if self.listener then
    self.listener:close()
  end
  self.base, self.source, self.listener = nil, nil, nil
  return 1
end

---The same as `disconnect`. Its arguments are ignored.
---@return 1 ok
function Postgres:keepalive()
  return self:disconnect()
end

---Bounds the wait for a connection, each statement, and each wait for a notification.
---@param milliseconds? number
function Postgres:settimeout(milliseconds)
  self.timeout, self.source = milliseconds and milliseconds > 0 and milliseconds / 1000 or nil, nil
end

local function subscribe(self, source, change)
  if change.verb == "listen" and self.listener then
    return self.listener:listen(change.channel)
  elseif change.verb == "listen" then
    local listener, message, code, details = source:listen(change.channel)
    self.listener = listener
    return listener, message, code, details
  elseif self.listener then
    self.listener:unlisten(unpack { change.channel })
  end
  return true
end

local function change_subscriptions(self, source, changes)
  local results = {}
  for i, change in ipairs(changes) do
    local ok, message, code, details = subscribe(self, source, change)
    if not ok then
      return failed(self, message, code, details)
    end
    results[i] = true
  end
  succeeded(self)
  return #results > 1 and results or true, #results
end

local function run(self, verb, text, ...)
  if type(text) ~= "string" then
    expect(text, "string", "the SQL")
  end
  local source, message, code, details = find_source(self)
  if not source then
    session.note_unsent(self:session(), text, message, code)
    return failed(self, message, code, details)
  end
  local changes = sql.subscriptions(text)
  if changes then
    return change_subscriptions(self, source, changes)
  end
  local reply = session.run(self, self:session(), source, verb, text, ...)
  local result, count, tag = values.result(self, reply.parts or {})
  if reply.code == "rolled_back" and reply.details.outcome == "rolled_back" then
    return true, 1, nil, reply.notices -- pgmoon's answer to a COMMIT of a failed transaction
  elseif reply.message then
    return nil,
      select(2, failed(self, reply.message, reply.code, reply.details)),
      result,
      count,
      nil,
      reply.notices
  elseif tag == "LISTEN" or tag == "UNLISTEN" then
    local advice = "the statements ran, but %s has no effect beside other statements: send it alone"
    return failed(self, advice:format(tag), "invalid")
  elseif tag ~= "ROLLBACK" then
    succeeded(self)
  end
  return result, count, nil, reply.notices
end

---Runs any number of statements, with no parameters.
---@param text string
---@return any result
---@return any ... the number of statements, nil and the notices; or a message, the results before the failure, and those three
function Postgres:simple_query(text)
  return run(self, core.verbs.script, text)
end

---Runs one statement.
---@param text string
---@param ... any the parameters $1, $2...
---@return any result
---@return any ...
function Postgres:extended_query(text, ...)
  local count, parameters = select("#", ...), { ... }
  for i = 1, count do
    local problem
    parameters[i], problem = values.parameter(self, parameters[i])
    if problem then
      return failed(self, ("pgmoon: param %d: %s"):format(i, problem), "invalid")
    end
  end
  return run(self, core.verbs.query, text, unpack(parameters, 1, count))
end

---@param text string
---@param ... any
---@return any result
---@return any ...
function Postgres:query(text, ...)
  if select("#", ...) == 0 then
    return self:simple_query(text)
  end
  return self:extended_query(text, ...)
end

---After a gap it fails once, with the code "connection_lost", and goes on listening.
---@return { operation: string, channel: string, payload: string, pid: integer }? notification
---@return string? message
function Postgres:wait_for_notification()
  if not self.listener then
    return failed(self, "no notification can come: send LISTEN first", "invalid")
  end
  local found, message, code, details = self.listener:wait(self.timeout)
  if not found then
    return failed(self, code == "pending" and message .. ": timeout" or message, code, details)
  elseif found.gap then
    return failed(self, "notifications may have been missed: " .. found.reason, "connection_lost")
  end
  succeeded(self)
  return { operation = "notification", channel = found.channel, payload = found.payload, pid = found.pid }
end

---@param number integer the type's OID
---@param name string of a deserializer
---@param deserialize? function registers one under that name
function Postgres:set_type_deserializer(number, name, deserialize)
  if not rawget(self, "plans") then
    self.PG_TYPES = setmetatable({}, { __index = self.PG_TYPES })
    self.type_deserializers = setmetatable({}, { __index = self.type_deserializers })
  end
  self.PG_TYPES[assert(tonumber(number), "the OID must be a number")] = name
  self.type_deserializers[name] = deserialize or self.type_deserializers[name]
  self.plans = {}
end

Postgres.set_type_oid = Postgres.set_type_deserializer

---Has hstore values decoded. Raises if the database has no such type.
function Postgres:setup_hstore()
  local rows = assert(self:query "select oid from pg_catalog.pg_type where typname = 'hstore'")
  self:set_type_deserializer(assert(rows[1], "the database has no hstore type").oid, "hstore")
end

---@param value any
---@return string
function Postgres:escape_literal(value)
  return (sql.literal(value, (self or Postgres).NULL))
end

---@param name string
---@return string
function Postgres.escape_identifier(_, name)
  return '"' .. tostring(name):gsub('"', '""') .. '"'
end

---Bytes as an SQL expression.
---@param bytes string
---@return string
function Postgres.encode_bytea(_, bytes)
  return "E'\\" .. params.bytea_text(bytes) .. "'"
end

---@param text string
---@return string
function Postgres.decode_bytea(_, text)
  return (core.decode(core.kinds.bytea, text))
end

return postgres
