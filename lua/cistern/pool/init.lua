-- Pools, and the views of them that `with` gives.
local connection = require "cistern.pool.connection"
local control = require "cistern.pool.control"
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local hooks = require "cistern.loops.hooks"
local listener = require "cistern.pool.listener"
local loops = require "cistern.loops"
local methods = require "cistern.query.methods"
local policy = require "cistern.pool.policy"
local read_options = require "cistern.pool.options"
local read_view = require "cistern.pool.view"
local request = require "cistern.query.request"
local schema = require "cistern.base.schema"
local tables = require "cistern.base.tables"
local types = require "cistern.values.types"
local violation_log = require "cistern.pool.violation_log"

local CLOSE, CLOSE_TIMEOUT = { timeout = schema.unless(false, schema.duration) }, 5

---@class cistern.Pool: cistern.Statements
---@field name string
---@field handle userdata
---@field options? table a view's, with those of its parent
---@field root_decoding cistern.Decoding
---@field cleared? { expires: number, keys: table<string, true> } see query/param_checks.lua
---@field ask_at? number see query/deadlocks.lua
---@field hooks? cistern.HookSet
local Pool = tables.merge(methods, control)
Pool.__index = Pool
Pool.on_connection = connection.borrow
Pool.listen = listener.open

local pools = {}

---The open pools of this Lua state, by name.
---@type table<string, cistern.Pool>
pools.open = {}

---The object for a pool's handle, which may have come from another Lua state.
---@param handle userdata
---@return cistern.Pool
function pools.adopt(handle)
  local pool =
    { handle = handle, target = handle, name = core.pool_name(handle), root_decoding = types.new {} }
  pool.pool = pool
  return setmetatable(pool, Pool)
end

local function unless_off(value)
  return value ~= core.null and value or nil
end

---Checks everything that can be checked without changing anything.
---@return table? changes
---@return string? message
---@return string? code
---@return table? details
local function prepare(handle, given)
  local changes = {}
  ---@type any, string?, string?, table?
  local ok, message, code, details = loops.enter()
  if ok then
    ok, message, code, details = read_options(given)
    changes.options = ok
  end
  if ok and given.types ~= nil then
    ok, message, code, details = types.new(unless_off(given.types) or {})
    changes.decoding = ok
  end
  if ok then
    ok, message, code, details = policy.prepare(handle, given)
    changes.policy = ok
  end
  if ok and given.loop ~= nil then
    ok, message, code, details = loops.prepare(unless_off(given.loop) or "auto")
    changes.choose_loop = ok
  end
  return ok and changes, message, code, not ok and (details or {}) or nil
end

---Makes the changes on the Lua side, none of which can fail.
local function commit(pool, changes, given)
  if changes.decoding then
    pool.root_decoding:replace(changes.decoding)
  end
  if changes.choose_loop then
    changes.choose_loop(pool.name)
  end
  violation_log.attach_if_asked(pool, unless_off(given.clients))
end

---@param given? table
---@return cistern.Pool? pool
---@return string? message
---@return string? code
---@return table? details
function pools.new(given)
  given = given or {}
  expect(given, "table", "the pool's options")
  local changes, message, code, details = prepare(nil, given)
  if not changes then
    return nil, message, code, details
  end
  if given.name == nil then
    changes.options:set("name", tables.free_key(pools.open, "default"))
  end
  local name = changes.options:get "name"
  if pools.open[name] then
    return fail("invalid", "a pool named '%s' is already open: use cistern.get, or another name", name)
  end
  local handle
  handle, message, code, details = core.pool(changes.options)
  if not handle then
    return nil, message, code, details
  end
  local pool = pools.adopt(handle)
  local applied
  applied, message, code = policy.apply(handle, changes.policy)
  if not applied then
    core.close(handle, 0)
    return nil, message, code, {}
  end
  pools.open[pool.name] = pool
  commit(pool, changes, given)
  return pool
end

---Changes options while the pool runs: all of them, or none. `cistern.null` gives one its default back.
---@param given table
---@return true? ok
---@return string? message
---@return string? code
---@return table? details
function Pool:configure(given)
  expect(given, "table", "the options")
  local changes, message, code, details = prepare(self.handle, given)
  local ok
  if changes then
    ok, message, code = policy.reserve(self.handle, changes.policy)
  end
  if changes and ok then
    ok, message, code, details = core.configure(self.handle, changes.options)
  end
  if not changes or not ok then
    return nil, message, code, details or {}
  end
  commit(self.pool, changes, given)
  return loops.leave(policy.apply(self.handle, changes.policy))
end

---A cheap view of the pool, whose calls have these options.
---@param given { client?: string, acquire_timeout?: number|string, query_timeout?: number|string|false, deadline?: number|string|false, max_hold?: number|string|false, rows?: "named"|"array", types?: table, settings?: table<string, string|number|boolean>, cache?: boolean }
---@return cistern.Pool? view
---@return string? message
---@return string? code
---@return table? details
function Pool:with(given)
  expect(given, "table", "the options")
  local fields, message, code, details = read_view(self, given)
  if not fields then
    return nil, message, code, details
  end
  return (setmetatable(fields, Pool))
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
  return loops.run(core.ready, self.handle, seconds)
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
  if loops.check() then
    ok, message, code, details = loops.run(core.close, pool.handle, seconds)
  else
    local call = core.close(pool.handle, seconds)
    ok = call and core.finish(call) or true
  end
  if pool.hooks then
    pool.hooks:close()
  end
  return ok, message, code, details
end

local function subscribe(pool)
  local events, selected = core.subscribe(pool.handle), {}
  return hooks.new(core.event_names, function(name, wanted)
    selected[name] = wanted
    local mask = 0
    for index, known in ipairs(core.event_names) do
      mask = mask + (selected[known] and 2 ^ (index - 1) or 0)
    end
    events:select(mask)
  end, function()
    local name, event = events:next()
    if event then
      event.pool = pool.name
    end
    return name, event
  end)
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
  pool.hooks = pool.hooks or subscribe(pool)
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
