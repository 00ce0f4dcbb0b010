-- In place of pgmoon.pool: one object for many coroutines, each with its own transaction.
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
  self:session().loose = false
  return postgres.methods.connect(self)
end

---@return 1 ok
function PostgresPool:disconnect()
  postgres.methods.disconnect(self)
  for _, state in pairs(self.sessions) do
    session.evict(state)
  end
  return 1
end

---How many connections the shared pool has.
---@return integer
function PostgresPool:pool_size()
  return self.base and self.base:stats().total or 0
end

---How many of those are lent.
---@return integer
function PostgresPool:active_connections()
  return self.base and self.base:stats().busy or 0
end

local class = postgres.class("PostgresPool", PostgresPool)

return { PostgresPool = class, new = class }
