-- What a pgmoon user takes for one connection: a lease for each statement, kept for as long as the server
-- holds a transaction or other state for it.
local core = require "cistern.core"
local loops = require "cistern.loops"
local request = require "cistern.request"
local sql = require "cistern.pgmoon.sql"
local values = require "cistern.pgmoon.values"

---@class cistern.pgmoon.Session
---@field conn? cistern.Connection while it is pinned
---@field stateful? boolean it is pinned for more than a transaction
---@field lost? cistern.pgmoon.Reply the answer to each statement of a transaction that has no connection
---@field request? table the surroundings of the last pin or loss

---@class cistern.pgmoon.Reply
---@field parts? cistern.Result[] of the statements that succeeded
---@field message? string
---@field code? string
---@field details? table
---@field notices? string[]

local ngx = rawget(_G, "ngx")

local session = {}

local outside_requests = {}

---A table that belongs to the present nginx request, or else to the Lua state.
---@return table
function session.surroundings()
  return loops.in_nginx and ngx.get_phase() ~= "init" and ngx.ctx or outside_requests
end

---Gives back any pinned connection, which the pool rolls back and resets.
---@param state cistern.pgmoon.Session
function session.unpin(state)
  if state.conn then
    state.conn:release()
  end
  state.conn, state.stateful, state.lost = nil, nil, nil
end

local function lose(state, cause, code)
  local message = ("the transaction is lost, because %s: send ROLLBACK"):format(cause)
  state.lost = { message = message, code = code, details = { outcome = "not_sent" } }
end

---Unpins another coroutine's session. The rest of its transaction, if it has one, will fail.
---@param state cistern.pgmoon.Session
function session.evict(state)
  local status = state.conn and state.conn:state()
  if status then
    session.unpin(state)
  end
  if status and status ~= "idle" and status ~= "released" then
    lose(state, "another coroutine disconnected the pool", "closed")
  end
end

local function take_notices(conn)
  local notices
  while true do
    local _, message, _, details = core.take_notice(conn.target)
    if not message then
      return notices
    end
    notices = notices or {}
    notices[#notices + 1] = values.message(message, details)
  end
end

local function exchange(pg, conn, expires, verb, ...)
  local loop, message, code, details = loops.check()
  local call
  if loop then
    call, message, code, details = core.send(conn.target, conn.view, expires, verb, ...)
  end
  if not (loop and call) then
    return { message = message, code = code, details = details }
  end
  loop.wait(call)
  local reply = {}
  reply.message, reply.code, reply.details = select(2, core.take_error(call))
  reply.parts, message, code, details = values.take_parts(pg, call)
  if not reply.parts and not reply.message then
    reply.message, reply.code, reply.details = message, code, details
  end
  reply.notices = take_notices(conn)
  return reply
end

-- A pinned connection that was lost stays pinned. Otherwise the rest of its transaction would run on another,
-- and commit statement by statement.
local function settle(state, conn)
  local status = conn:state()
  local settled = status == "idle" or status == "transaction" or status == "failed"
  local stateful = settled and conn:has_session_state()
  local needed = settled and (stateful or status ~= "idle")
  if conn ~= state.conn and (state.conn or not needed) then
    conn:release()
    return not needed
  elseif needed then
    state.conn, state.stateful, state.request = conn, stateful, session.surroundings()
  elseif settled then
    session.unpin(state)
  end
  return true
end

-- The end of a lost transaction, or the start of another, lets the session go on.
local function refusal(state, text)
  local lost = state.lost
  if not lost or state.request ~= session.surroundings() then
    return nil
  end
  local boundary = sql.boundary(text)
  state.lost = not boundary and lost or nil
  return (not boundary or boundary == "commit") and lost or nil
end

local function is_over(state, text)
  local status = state.conn and state.conn:state()
  return status == "released" or status == "gone" and not state.stateful and sql.boundary(text) == "rollback"
end

local function is_from_server(reply)
  return reply.details and reply.details.sqlstate == reply.code
end

local function lease_and_run(pg, state, source, verb, text, ...)
  local expires = request.expiry(source)
  local conn, message, code, details = state.conn, nil, nil, nil
  if conn then
    conn.view = source.view
  else
    conn, message, code, details = source:acquire()
  end
  if not conn then
    return { message = message, code = code, details = details }
  end
  local reply = exchange(pg, conn, expires, verb, text, ...)
  if not settle(state, conn) then
    return {
      message = "two coroutines opened a transaction or changed the session at once, on one pgmoon object",
      code = "invalid",
    }
  end
  return reply
end

---@param pg cistern.pgmoon.Postgres
---@param state cistern.pgmoon.Session
---@param source cistern.Pool
---@param verb integer
---@param text string
---@param ... any parameters
---@return cistern.pgmoon.Reply
function session.run(pg, state, source, verb, text, ...)
  if is_over(state, text) then
    session.unpin(state)
  end
  local reply = refusal(state, text) or lease_and_run(pg, state, source, verb, text, ...)
  if not reply.message then
    return reply
  elseif is_over(state, text) then
    session.unpin(state)
  elseif not state.conn and not is_from_server(reply) and sql.boundary(text) == "begin" then
    -- In pgmoon only a dead socket fails a BEGIN, so callers rely on the statements after it failing too.
    lose(state, ("its BEGIN failed (%s)"):format(reply.message), reply.code)
    state.request = session.surroundings()
  end
  return reply
end

return session
