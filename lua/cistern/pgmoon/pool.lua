-- In place of pgmoon.pool: one object for many coroutines, each with its own transaction.
local class = require "cistern.pgmoon.class"
local postgres = require "cistern.pgmoon.postgres"
local session = require "cistern.pgmoon.session"

---@class cistern.pgmoon.PostgresPool: cistern.pgmoon.Postgres
---@field sessions? table<any, cistern.pgmoon.Session> by coroutine
local PostgresPool = setmetatable({ __tostring = postgres.methods.__tostring }, postgres.methods)
PostgresPool.__index = PostgresPool

---@return cistern.pgmoon.Session
function PostgresPool:session()
  local running = coroutine.running() or self.state
  self.sessions = self.sessions or setmetatable({}, { __mode = "k" })
  self.sessions[running] = self.sessions[running] or { loose = true }
  return self.sessions[running]
end

---Nothing tells of a coroutine's end, so only the one that connects is pinned for state that may not be there.
---pgmoon's own pool keeps one connection for a caller only while that is alone.
---@return true? ok
---@return string? message
function PostgresPool:connect()
  if self.base then
    return nil, "already connected"
  end
  self:session().loose = false
  return postgres.methods.connect(self)
end

local function leave(self, how)
  for _, state in pairs(self.sessions or {}) do
    session.evict(state)
  end
  how(self)
  return true
end

---@return true ok
function PostgresPool:disconnect()
  return leave(self, postgres.methods.disconnect)
end

---@return true ok
function PostgresPool:keepalive()
  return leave(self, postgres.methods.keepalive)
end

---Raises, as pgmoon's does.
function PostgresPool.wait_for_notification()
  error("can't use wait for notification with pool", 2)
end

---How many connections the shared pool has open. As in pgmoon, it is 0 only while `connect` is needed.
---@return integer
function PostgresPool:pool_size()
  local stats = self.base and self.base:stats()
  return stats and math.max(stats.total - stats.connecting - stats.closing, 1) or 0
end

---How many of those are lent.
---@return integer
function PostgresPool:active_connections()
  return self.base and self.base:stats().busy or 0
end

local made = class.new("PostgresPool", PostgresPool)

return { PostgresPool = made, new = made }
