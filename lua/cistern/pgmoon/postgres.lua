-- The object that pgmoon.new gives.
local class = require "cistern.pgmoon.class"
local core = require "cistern.core"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local listening = require "cistern.pgmoon.listening"
local messages = require "cistern.pgmoon.messages"
local own_pools = require "cistern.pgmoon.own_pools"
local params = require "cistern.values.params"
local pools = require "cistern.pgmoon.pools"
local session = require "cistern.pgmoon.session"
local sql = require "cistern.pgmoon.sql"
local tables = require "cistern.base.tables"
local tracing = require "cistern.query.tracing"
local values = require "cistern.pgmoon.values"

local unpack = table.unpack or unpack
local try = exceptions.try

local CHANGES_LOGINS =
  { ["ALTER DATABASE"] = true, ["ALTER ROLE"] = true, ["DROP ROLE"] = true, REVOKE = true }

---@class cistern.pgmoon.Postgres
---@field config table
---@field default_config table
---@field sock cistern.pgmoon.Socket
---@field sock_type string the one that pgmoon would use
---@field busy boolean
---@field is_pool? boolean
---@field NULL any
---@field convert_null boolean
---@field PG_TYPES table<integer, string>
---@field type_serializers table<string, function>
---@field type_deserializers table<string, function>
---@field state cistern.pgmoon.Session outside nginx
---@field pinned? table<cistern.pgmoon.Session, true> in nginx, the requests' sessions that may have a connection
---@field base? cistern.Pool while it is connected
---@field own? cistern.pgmoon.OwnPool if the adapter opened that
---@field source? cistern.Pool a view of that, with the timeout
---@field client? string of that view
---@field key? string|number of that view
---@field timeout? number seconds
---@field acquire_timeout? number seconds
---@field polls? boolean its timeout is 0, with which LuaSocket and cqueues do not wait
---@field read_timeout? number seconds, from nginx's configuration
---@field stranded? cistern.pgmoon.Session in nginx, the last that showed state, if LuaSocket would outlast its request
---@field subscriber? cistern.pgmoon.Subscriber
---@field failure? { message: string, code: string, details: table }
local Postgres = {
  NULL = sql.NULL,
  convert_null = false,
  default_config = class.default_config,
  PG_TYPES = values.types,
  type_serializers = values.serializers,
  type_deserializers = values.deserializers,
}
Postgres.__index = Postgres

local postgres = { methods = Postgres }

---What `install` was given.
---@type { pool?: cistern.Pool|string, client?: (string|fun(): string?), key?: fun(): (string|number)? }
postgres.defaults = {}

-- Where the last failure is kept for code that never sees the object, such as a Lapis error handler.
local context = session.context

local function failed(self, word, message, code, details)
  details = details or {}
  self.failure = {
    message = details.severity and messages.of_server(message, details) or message,
    code = code,
    details = details,
  }
  context().failure = self.failure
  return nil, word(message, code, details)
end

local function succeeded(self)
  self.failure, context().failure = nil, nil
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
  return describe(context().failure)
end

---Why the last call failed, if it did. A ROLLBACK does not clear it.
---@return string? code
---@return string? message
---@return table? details
function Postgres:last_error()
  return describe(self.failure)
end

postgres.Postgres = class.new("Postgres", Postgres)

function Postgres:__tostring()
  return ("<Postgres socket: %s>"):format(self.base and "cistern pool " .. self.base.name or "not connected")
end

---@return cistern.pgmoon.Session
function Postgres:session()
  return session.of(self)
end

local function find_source(self)
  if not self.base then
    return nil, "not connected", "closed"
  end
  local client = self.config.client or postgres.defaults.client
  if type(client) == "function" then
    client = client()
  end
  -- In an object's own configuration, `key` is pgmoon's name for a TLS key.
  local key = postgres.defaults.key and postgres.defaults.key()
  if self.source and client == self.client and key == self.key then
    return self.source
  elseif not client and not key and not (self.timeout or self.acquire_timeout or self.read_timeout) then
    return self.base
  end
  local view, message, code, details = self.base:with {
    client = client,
    key = key,
    acquire_timeout = self.acquire_timeout,
    query_timeout = self.timeout or self.read_timeout,
  }
  self.source, self.client, self.key = view, client, key
  return view, message, code, details
end

-- For a query that ends before it reaches the session.
local function refuse(self, text, message, code, details)
  if self.base and self.base.pool.trace then
    tracing.refused(find_source(self) or self.base, text, code)
  end
  return failed(self, messages.of_query, message, code, details)
end

local function leave(self, parks)
  session.leave(self)
  if self.subscriber then
    self.subscriber:close()
  end
  if self.own then
    self.own:leave(self, parks)
  end
  self.base, self.own, self.source, self.subscriber = nil, nil, nil, nil
  return 1
end

-- A server's callers are best served by the queue, which waits out a restart and fails fast in an outage. Any other
-- program expects the outcome of an attempt of its own.
local function reach(self)
  if self.own and not self.own.keeps_alive then
    core.try_once(self.base.handle)
  end
  try(try(find_source(self)):acquire()):release()
end

-- As in pgmoon, a named server that cannot be reached is the first thing to tell.
local function refuse_missing_database(self)
  local _, message, code, details
  if class.asked_for(self.config, "host") then
    _, message, code, details = exceptions.protect(reach, self)
  end
  try(not message or message:find "FATAL", message, code, details)
  exceptions.throw "missing database for connect"
end

local function connect(self)
  local pool, own = pools.find(self.config, postgres.defaults.pool)
  self.base, self.own = pool, own
  self.read_timeout = own and self.sock_type == "nginx" and own:longer_timeout() or nil
  local must_log_in = own and own:join(self)
  if own and not (self.config.database or own.options.database) then
    refuse_missing_database(self)
  elseif must_log_in or not core.is_connected(pool.handle) then
    reach(self)
  end
  return true
end

---Begins a clean session. It waits only if the pool has no connection open.
---@return true? ok
---@return string? message
function Postgres:connect()
  leave(self, false)
  local ok, message, code, details = exceptions.protect(connect, self)
  if not ok then
    leave(self, false)
    return failed(self, messages.of_connect, message, code, details)
  end
  self:session().connected = not self.is_pool
  succeeded(self)
  return true
end

---Gives back whatever the object holds, and has the adapter's own pool close what is then surplus. It never waits.
---@return 1|true ok
function Postgres:disconnect()
  return leave(self, false)
end

---Gives back whatever the object holds. It never waits, and its arguments are ignored.
---@return 1|true ok
function Postgres:keepalive()
  return leave(self, true)
end

---Bounds the wait for a connection, each silence of a statement's reply, and each wait for a notification.
---@param milliseconds? number
function Postgres:settimeout(milliseconds)
  self.timeout, self.source = class.seconds(milliseconds), nil
  self.acquire_timeout, self.polls = self.timeout, milliseconds == 0 and self.sock_type ~= "nginx"
end

local function all_true(count)
  local results = {}
  for i = 1, count do
    results[i] = true
  end
  return count > 1 and results or true
end

local function note_tag(self, tag)
  if CHANGES_LOGINS[tag] then
    own_pools.note_changed_logins()
  elseif tag == "DISCARD ALL" and self.subscriber then
    self.subscriber:change { verb = "unlisten" }
  end
end

local function run(self, verb, text, ...)
  if type(text) ~= "string" then
    expect(text, "string", "the SQL")
  end
  if not self.base and self:session().connected then -- another request that shares the object has left it
    exceptions.protect(connect, self)
  end
  local source, message, code, details = find_source(self)
  local changes, has_others = sql.subscriptions(text)
  if source and (changes or self.subscriber) then
    message, code, details = select(2, exceptions.protect(listening.update, self, changes))
  end
  if message or not source then
    session.note_unsent(self:session(), text, message, code)
    return refuse(self, text, message, code, details)
  elseif changes and not has_others then
    succeeded(self)
    return all_true(#changes), #changes, nil, nil
  end
  -- A socket's timeout is for each read, so a long reply that keeps coming does not meet it.
  if self.timeout or self.own and self.own.options.query_timeout == nil then
    verb = verb + core.verbs.patient
  end
  local state = self:session()
  self.busy = true
  local reply = session.run(self, state, source, verb, text, ...)
  self.busy, state.may_listen = false, true
  if changes and state.conn and not reply.message then
    session.send_own(state.conn, "unlisten *")
  end
  local result, count, tag = values.result(self, reply.parts or {}, note_tag)
  local notifications = self.subscriber and self.subscriber:poll()
  if reply.code == "rolled_back" and reply.details.outcome == "rolled_back" then
    return true, 1, notifications, reply.notices -- pgmoon's answer to a COMMIT of a failed transaction
  elseif reply.message then
    message = select(2, failed(self, messages.of_query, reply.message, reply.code, reply.details))
    return nil, message, result, count, notifications, reply.notices
  elseif tag ~= "ROLLBACK" then
    succeeded(self)
  end
  return result, count, notifications, reply.notices
end

---Runs any number of statements, with no parameters.
---@param text string
---@return any result
---@return any ... the number of statements, the notifications and the notices; or a message, the results before the failure, and those three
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
      return refuse(self, text, ("pgmoon: param %d: %s"):format(i, problem), "invalid")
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
---@return cistern.pgmoon.Notification? notification
---@return string? message
function Postgres:wait_for_notification()
  local found, message, code, details = exceptions.protect(listening.wait, self)
  if not found then
    return failed(self, messages.of_query, message, code, details)
  end
  succeeded(self)
  return found
end

---@param number integer the type's OID
---@param name string of a deserializer
---@param deserialize? function registers one under that name
function Postgres:set_type_deserializer(number, name, deserialize)
  for _, field in ipairs { "PG_TYPES", "type_deserializers" } do
    self[field] = rawget(self, field) or tables.copy(self[field])
  end
  self.PG_TYPES[assert(tonumber(number), "the OID must be a number")] = name
  self.type_deserializers[name] = deserialize or self.type_deserializers[name]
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
