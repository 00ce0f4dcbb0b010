-- In place of pgmoon.pool: one object for many coroutines, each with its own transaction.
local class = require "cistern.pgmoon.class"
local loops = require "cistern.loops"
local postgres = require "cistern.pgmoon.postgres"
local session = require "cistern.pgmoon.session"

local nginx = loops.in_nginx and require "cistern.loops.nginx"

local WEAK_KEYS = { __mode = "k" }

-- By session: the coroutine that used it last with no transaction open, and its place in loops.nesting. As its fields
-- they would keep that coroutine from being collected, on LuaJIT.
local openers, places = setmetatable({}, { __mode = "kv" }), setmetatable({}, { __mode = "kv" })

---@class cistern.pgmoon.PostgresPool: cistern.pgmoon.Postgres
---@field sessions? table<any, cistern.pgmoon.Session> outside nginx, by coroutine
local PostgresPool =
  setmetatable({ is_pool = true, __tostring = postgres.methods.__tostring }, postgres.methods)
PostgresPool.__index = PostgresPool

local function own_session(sessions, thread)
  sessions[thread] = sessions[thread] or { loose = true, of_coroutine = true }
  return sessions[thread]
end

local function is_held(state)
  return state.lost or state.conn and state.exclusive
end

-- Whether a coroutine that runs under this session's must use it too: not if another has left a transaction in it.
local function is_inherited(state)
  local opener = session.is_in_transaction(state) and openers[state]
  local is_anothers = type(opener) == "thread" and coroutine.status(opener) == "suspended"
  return is_held(state) and not is_anothers
end

-- nginx lends its coroutines to one request after another, and a request's handlers have one each.
local function find_in_request(self)
  local handlers, lineage, in_handler = session.of(self), nginx.lineage()
  handlers.others = handlers.others or setmetatable({}, WEAK_KEYS)
  local own
  for i, thread in ipairs(lineage) do
    local state = in_handler and i == #lineage and handlers or own_session(handlers.others, thread)
    own = own or state
    if state == own and is_held(own) or is_inherited(state) then
      return state
    end
  end
  return own
end

local function find_in_process(self, running)
  self.sessions = self.sessions or setmetatable({}, WEAK_KEYS)
  local own, place, holds_up = own_session(self.sessions, running), loops.nesting()
  places[own] = place
  for thread, state in pairs(holds_up and not is_held(own) and self.sessions or {}) do
    local status = thread == self.state and "normal" or coroutine.status(thread)
    if status == "normal" and places[state] == place and is_inherited(state) then
      return state
    elseif status == "dead" and not state.conn then
      self.sessions[thread] = nil
    end
  end
  return own
end

---The running coroutine's, or that of one which it runs under and which has a transaction or settings.
---@return cistern.pgmoon.Session
function PostgresPool:session()
  local running = coroutine.running() or self.state
  local state = nginx and find_in_request(self) or find_in_process(self, running)
  openers[state] = session.is_in_transaction(state) and openers[state] or running
  return state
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
  for state in pairs(self.pinned or {}) do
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
