-- A leased connection.
local core = require "cistern.core"
local loops = require "cistern.loops"
local request = require "cistern.request"
local statements = require "cistern.statements"

-- Leak reports name the first caller outside this folder.
local LIBRARY = debug.getinfo(1, "S").source:match "^(.*[/\\])" or "\n"
local CONFLICTS = { ["40001"] = true, ["40P01"] = true }

---@class cistern.Connection: cistern.Statements
---@field depth integer how many calls of `transaction` are under way
---@field transient? boolean leased for one call of a pool's method
---@field doomed? boolean a statement failed in a way that the server's transaction may not show
---@field conflicted? boolean a statement met a serialization failure or a deadlock
---@field stream_open? cistern.Stream
local Connection = {}
for name, method in pairs(statements) do
  Connection[name] = method
end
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
function Connection:settled_state()
  if self:state() == "busy" and not self.stream_open then
    self:query ""
  end
  return self:state()
end

function Connection:note_failure(code, details)
  self.conflicted = self.conflicted or CONFLICTS[code]
  self.doomed = self.doomed or not details.sqlstate
end

local function restore(conn, expires, returned, ...)
  conn.expires = expires
  if not returned then
    error(..., 0)
  end
  return ...
end

---Runs `work(self, ...)` under one deadline.
function Connection:on_connection(work, ...)
  local outer = self.expires
  self.expires = request.expiry(self)
  return restore(self, outer, pcall(work, self, ...))
end

---@param source cistern.Source
---@param expires? number
---@return cistern.Connection? conn
---@return string? message
---@return string? code
---@return table? details
function connection.acquire(source, expires)
  local loop, message, code, details = loops.check()
  local call, lease
  if loop then
    call, message, code, details = core.acquire(source.target, source.view, expires, LIBRARY)
    if call then
      loop.wait(call)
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
    arrays = source.arrays,
    decoding = source.decoding,
    depth = 0,
  }, Connection))
end

local Loan = {}

-- coroutine.close skips the code after a pcall.
function Loan:__close()
  if self.conn then
    self.conn:release()
  end
end

local function give_back(loan, returned, ...)
  local conn = loan.conn
  loan.conn = nil
  if not (returned and conn.stream_open) then
    conn:release()
  end
  if not returned then
    error(..., 0)
  end
  return ...
end

---Runs `work(conn, ...)` on a connection of its own, which an open stream keeps until it ends.
---@param source cistern.Source
---@param work function
---@param ... any
---@return any ...
function connection.borrow(source, work, ...)
  local expires = request.expiry(source)
  local conn, message, code, details = connection.acquire(source, expires)
  if not conn then
    return nil, message, code, details
  end
  conn.expires, conn.transient = expires, true
  local loan = setmetatable({ conn = conn }, Loan)
  -- One round. Lua 5.4 closes a loop's fourth value, and LuaJIT, which cannot parse <close>, ignores it.
  for _ in rawget, loan, "conn", loan do -- luacheck: ignore 512
    return give_back(loan, pcall(work, conn, ...))
  end
end

return connection
