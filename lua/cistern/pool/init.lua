-- Pools, and the views of them that `with` gives.
local connection = require "cistern.pool.connection"
local control = require "cistern.pool.control"
local core = require "cistern.core"
local credentials = require "cistern.pool.credentials"
local default_log = require "cistern.pool.default_log"
local exceptions = require "cistern.base.exceptions"
local expect = require "cistern.base.expect"
local hooks = require "cistern.loops.hooks"
local json_plans = require "cistern.values.json_plans"
local listener = require "cistern.pool.listener"
local loops = require "cistern.loops"
local methods = require "cistern.query.methods"
local new_view = require "cistern.pool.view"
local policy = require "cistern.pool.policy"
local read_options = require("cistern.pool.options").read
local replicas = require "cistern.pool.replicas"
local request = require "cistern.query.request"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local types = require "cistern.values.types"

local protect, throw, try = exceptions.protect, exceptions.throw, exceptions.try

local CLOSE, CLOSE_TIMEOUT = { timeout = schema.unless(false, schema.duration) }, 5

---@class cistern.Pool: cistern.Statements
---@field name string
---@field handle userdata
---@field options? table a view's, with those of its parent
---@field root_decoding cistern.Decoding
---@field json_plans table<integer, string>
---@field cleared? { expires: number, keys: table<string, true> } see query/param_checks.lua
---@field ask_at? number see query/deadlocks.lua
---@field made_here? true in this Lua state
---@field replica_pools? cistern.ReplicaPool[]
---@field hooks? cistern.HookSet
---@field trace fun(span: cistern.Span)|false never nil, which each query would look for in the metatable too
local Pool = tables.merge(methods, control)
Pool.__index = Pool
Pool.on_connection = connection.borrow
Pool.borrow_for = connection.borrow_for
Pool.listen = listener.open
Pool.replicas = replicas.list

local pools = {}

---The open pools of this Lua state, by name.
---@type table<string, cistern.Pool>
pools.open = {}

---The open pools, each followed by those of its replicas.
---@return (cistern.Pool|cistern.ReplicaPool)[]
function pools.of_all_servers()
  local list = {}
  for _, pool in pairs(pools.open) do
    list[#list + 1] = pool
    for _, replica in ipairs(replicas.pools(pool)) do
      list[#list + 1] = replica
    end
  end
  return list
end

---The object for a pool's handle, which may have come from another Lua state.
---@param handle userdata
---@return cistern.Pool
function pools.adopt(handle)
  local pool =
    { handle = handle, target = handle, name = core.pool_name(handle), root_decoding = types.new {} }
  pool.pool, pool.trace, pool.json_plans = pool, false, json_plans.new()
  return setmetatable(pool, Pool)
end

local function unless_off(value)
  return value ~= core.null and value or nil
end

-- Checks everything that can be checked without changing anything.
local function prepare(handle, given)
  try(loops.enter())
  if unless_off(given.trace) and type(given.trace) ~= "function" then
    throw("trace must be a function or false, not a %s", type(given.trace))
  end
  local options, has_credentials = read_options(given), credentials.is_new(handle, given.credentials)
  if has_credentials then
    credentials.prepare(options, unless_off(given.credentials))
  end
  return {
    options = options,
    has_credentials = has_credentials,
    decoding = given.types ~= nil and try(types.new(unless_off(given.types) or {})),
    policy = policy.prepare(handle, given),
    choose_loop = given.loop ~= nil and try(loops.prepare(unless_off(given.loop) or "auto")),
  }
end

---Makes the changes on the Lua side, none of which can fail.
local function commit(pool, changes, given)
  if changes.decoding then
    pool.root_decoding:replace(changes.decoding)
  end
  if changes.choose_loop then
    changes.choose_loop(pool.name)
  end
  if given.trace ~= nil then
    pool.trace = unless_off(given.trace) or false
  end
  if changes.has_credentials then
    credentials.commit(pool.handle, unless_off(given.credentials))
  end
  default_log.attach_if_asked(pool, unless_off(given.clients), given.record ~= core.null and given.record)
end

local function create(given)
  local changes = prepare(nil, given)
  if given.name == nil then
    changes.options:set("name", tables.free_key(pools.open, "default"))
  end
  local name = changes.options:get "name"
  if pools.open[name] then
    throw("a pool named '%s' is already open: use cistern.get, or another name", name)
  end
  local handle = try(core.pool(changes.options))
  local pool = pools.adopt(handle)
  local applied, message, code = policy.apply(handle, changes.policy)
  if not applied then
    core.close(handle, 0)
    return nil, message, code, {}
  end
  pools.open[pool.name], pool.made_here = pool, true
  commit(pool, changes, given)
  return pool
end

---@param given? table
---@return cistern.Pool? pool
---@return string? message
---@return string? code
---@return table? details
function pools.new(given)
  expect(given or {}, "table", "the pool's options")
  return protect(create, given or {})
end

local function reconfigure(pool, given)
  if given.credentials ~= nil and not pool.made_here then
    throw "credentials can be changed only where the pool was made, and not in a task that was handed it"
  end
  local changes = prepare(pool.handle, given)
  try(policy.reserve(pool.handle, changes.policy))
  try(core.configure(pool.handle, changes.options))
  commit(pool, changes, given)
  return loops.leave(policy.apply(pool.handle, changes.policy))
end

---Changes options while the pool runs: all of them, or none. `cistern.null` gives one its default back.
---@param given table
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:configure(given)
  expect(given, "table", "the options")
  return protect(reconfigure, self.pool, given)
end

---A cheap view of the pool, whose calls have these options.
---@param given { client?: string, key?: string|number|false, acquire_timeout?: number|string, query_timeout?: number|string|false, deadline?: number|string|false, max_hold?: number|string|false, rows?: "named"|"array"|"json", types?: table, settings?: table<string, string|number|boolean>, cache?: boolean, read_only?: boolean, trace?: boolean }
---@return cistern.Pool? view
---@return string? message
---@return string? code
---@return table? details
function Pool:with(given)
  expect(given, "table", "the options")
  return new_view(self, given)
end

---Leases a connection until `release`.
---@return cistern.Connection? conn
---@return string? message
---@return string? code
---@return table? details
function Pool:acquire()
  return connection.acquire(self, request.expiry(self))
end

---The same as `conn:release()`.
---@param conn cistern.Connection
---@return true
function Pool.release(_, conn)
  return conn:release()
end

---Waits until `min` connections are open.
---@param timeout? number|string by default, connect_timeout
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:wait_ready(timeout)
  local seconds, message, code, details =
    core.duration("timeout", timeout or core.configured(self.handle):get "connect_timeout")
  if not seconds then
    return nil, message, code, details
  end
  return loops.run(self, core.ready, self.handle, seconds)
end

---Refuses new callers, and lets those it has accepted finish for `timeout`. Where waiting is impossible, it
---only starts the close.
---@param given? { timeout?: number|string }
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:close(given)
  expect(given or {}, "table", "the options")
  local options, message, code, details = schema.read(CLOSE, given or {}, "close")
  if not options then
    return nil, message, code, details
  end
  local pool, seconds = self.pool, options.timeout or CLOSE_TIMEOUT
  local ok
  if pools.open[pool.name] == pool then
    pools.open[pool.name] = nil
  end
  credentials.close(pool.handle)
  if loops.check() then
    ok, message, code, details = loops.run(nil, core.close, pool.handle, seconds)
  else
    local call = core.close(pool.handle, seconds)
    ok = call and core.finish(call) or true
  end
  if pool.hooks then
    pool.hooks:close()
  end
  return ok, message, code, details
end

---Calls `handler` with a table for each such event.
---@param event string
---@param handler fun(event: table)
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:on(event, handler)
  local pool = self.pool
  pool.hooks = pool.hooks or hooks.new(core.event_names, core.subscribe(pool.handle), pool.name)
  return pool.hooks:on(event, handler)
end

---@param event string
---@param handler function
function Pool:off(event, handler)
  if self.pool.hooks then
    self.pool.hooks:off(event, handler)
  end
end

return pools
