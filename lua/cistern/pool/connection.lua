-- A leased connection.
local core = require "cistern.core"
local deadlocks = require "cistern.query.deadlocks"
local loops = require "cistern.loops"
local methods = require "cistern.query.methods"
local request = require "cistern.query.request"
local resending = require "cistern.query.resending"
local tables = require "cistern.base.tables"
local tracing = require "cistern.query.tracing"

-- Leak reports name the first caller outside the library, whose folder is the one above this.
local LIBRARY = debug.getinfo(1, "S").source:match "^(.*/)pool/" or "\n"
local WEAK_KEYS = { __mode = "k" }
local CONFLICTS = { ["40001"] = true, ["40P01"] = true }

---@class cistern.Connection: cistern.Statements
---@field depth integer how many calls of `transaction` are under way
---@field transient? boolean leased for one call of a pool's method
---@field bound? boolean a function has it, and its transaction ends if that function's coroutine does
---@field runner? thread|true the coroutine of the innermost call of `transaction`
---@field failures? table<table, true> the details of those that were its own
---@field doomed? boolean a statement failed in a way that the server's transaction may not show
---@field conflicted? boolean a statement met a serialization failure or a deadlock
---@field next_view? cistern.core.View a replica has failed it, and `reconnect` should use this
---@field stream_open? cistern.Stream
local Connection = tables.copy(methods)
Connection.__index = Connection

local connection = {}

---Gives the connection back, and never waits. An open transaction is rolled back. A second call does nothing.
---@return true
function Connection:release()
  core.release(self.target)
  return loops.leave(true)
end

Connection.__close = Connection.release

---@return "idle"|"transaction"|"failed"|"busy"|"gone"|"released"
function Connection:state()
  return core.lease_state(self.target)
end

---False only while the session is known to hold nothing that its statements left.
---@return boolean
function Connection:has_session_state()
  return core.has_session_state(self.target)
end

-- After a timeout the state is known only once the cancel is over, which an empty statement waits for.
function Connection:await_state()
  if self:state() == "busy" and not self.stream_open then
    request.run(self, core.verbs.query, core.shapes.one, "")
  end
  return self:state()
end

function Connection:note_failure(code, details)
  self.failures = self.failures or setmetatable({}, WEAK_KEYS)
  self.failures[details] = true
  self.next_view = self.next_view or self.transient and resending.view_after(self, code) or nil
  self.conflicted = self.conflicted or CONFLICTS[details.sqlstate or code] or self.next_view ~= nil
  self.doomed = self.doomed or not details.sqlstate
end

-- A function's use of a connection. Lua 5.4 closes it if coroutine.close skips the code after the pcall; in nginx,
-- the binding finds that the coroutine has ended.
local Use = {}

function Use:__close()
  local conn = self.conn
  if conn and self.borrowed then
    conn:release()
  elseif conn then
    core.take_back(conn.target)
  end
end

local function finish(use, returned, ...)
  local conn = use.conn
  use.conn = nil
  if use.borrowed and not (returned and conn.stream_open) then
    conn:release()
  else
    conn.expires, conn.bound = use.expires, use.nested
    if not use.nested then
      core.bind(conn.target, false)
    end
  end
  if not returned then
    error(..., 0)
  end
  return ...
end

local function run_bound(conn, borrowed, expires, work, ...)
  local use =
    setmetatable({ conn = conn, borrowed = borrowed, expires = conn.expires, nested = conn.bound }, Use)
  if not conn.bound then
    core.bind(conn.target, true)
  end
  conn.expires, conn.bound = expires, true
  -- One round. Lua 5.4 closes a loop's fourth value, and LuaJIT, which cannot parse <close>, ignores it.
  for _ in rawget, use, "conn", use do -- luacheck: ignore 512
    return finish(use, pcall(work, conn, ...))
  end
end

---Runs `work(self, ...)` under one deadline.
function Connection:on_connection(work, ...)
  return run_bound(self, false, request.expiry(self), work, ...)
end

local function acquire(source, expires, purpose)
  local loop, message, code, details = loops.check(source.pool)
  local call, lease
  if loop then
    call, message, code, details = core.acquire(source.target, source.view, expires, LIBRARY, purpose)
    if call then
      deadlocks.wait(loop, call, source.pool)
      lease, message, code, details = core.take_lease(call)
    end
  end
  if not lease then
    return loops.leave(nil, message, code, details)
  end
  return loops.leave(setmetatable({
    target = lease,
    pool = source.pool,
    view = source.view,
    deadline = source.deadline,
    form = source.form,
    decoding = source.decoding,
    depth = 0,
  }, Connection))
end

-- The wait belongs to the call that needs the connection. A bare `acquire` has a span only if it fails.
local function acquire_traced(source, expires, purpose)
  local span = source.span
  local own, asked = not span and tracing.begin(source, "acquire"), core.now()
  local conn, message, code, details = acquire(source, expires, purpose)
  local waited = core.now() - asked
  if span then
    span.wait = span.wait + waited
  elseif conn then
    conn.waited = waited
  elseif own then
    own.span.wait = waited
    tracing.finish(own, code)
  end
  if conn then
    return conn
  end
  return nil, message, code, details
end

---@param source cistern.Source
---@param expires? number
---@param purpose? string|function the one statement that it is for, or the function that will use it
---@return cistern.Connection? conn
---@return string? message
---@return string? code
---@return table? details
function connection.acquire(source, expires, purpose)
  return (source.pool.trace and acquire_traced or acquire)(source, expires, purpose)
end

---Gives a borrowed connection another session.
---@return boolean
function Connection:reconnect()
  self.view, self.next_view = self.next_view or self.view, nil
  local source = { target = self.pool.handle, pool = self.pool, view = self.view, span = self.span }
  local fresh = connection.acquire(source --[[@as cistern.Source]], self.expires)
  if fresh then
    self:release()
    self.target = fresh.target
    core.bind(self.target, true)
  end
  return fresh ~= nil
end

---Runs `work(conn, ...)` on a connection of its own, which an open stream keeps until it ends.
---@param source cistern.Source
---@param purpose? string|function as for `acquire`
---@param work function
---@param ... any
---@return any ...
function connection.borrow_for(source, purpose, work, ...)
  local expires = request.expiry(source)
  local conn, message, code, details = connection.acquire(source, expires, purpose)
  if not conn then
    return nil, message, code, details
  end
  conn.transient, conn.span = true, source.span
  return run_bound(conn, true, expires, work, ...)
end

---The same, for the function that is the second argument of `work`, if that is one.
---@param source cistern.Source
---@param work function
---@param ... any
---@return any ...
function connection.borrow(source, work, ...)
  local _, body = ...
  return connection.borrow_for(source, type(body) == "function" and body or nil, work, ...)
end

return connection
