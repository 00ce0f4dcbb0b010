-- What a pgmoon user takes for one connection: a lease for each statement, kept for as long as the server
-- holds a transaction or other state for it.
local core = require "cistern.core"
local loops = require "cistern.loops"
local request = require "cistern.request"
local values = require "cistern.pgmoon.values"

---@class cistern.pgmoon.Session
---@field conn? cistern.Connection while it is pinned
---@field stateful? boolean it is pinned for more than a transaction

---@class cistern.pgmoon.Reply
---@field parts? cistern.Result[] of the statements that succeeded
---@field message? string
---@field code? string
---@field details? table
---@field notices? string[]

local session = {}

---Gives back any pinned connection, which the pool rolls back and resets.
---@param state cistern.pgmoon.Session
function session.unpin(state)
  if state.conn then
    state.conn:release()
  end
  state.conn, state.stateful = nil, nil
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
    state.conn, state.stateful = conn, stateful
  elseif settled then
    session.unpin(state)
  end
  return true
end

local function is_rollback(text)
  local words = text:lower()
  return words:find "^%s*rollback[%s;]*$" or words:find "^%s*abort[%s;]*$"
end

---@param pg cistern.pgmoon.Postgres
---@param state cistern.pgmoon.Session
---@param source cistern.Pool
---@param verb integer
---@param text string
---@param ... any parameters
---@return cistern.pgmoon.Reply
function session.run(pg, state, source, verb, text, ...)
  local status = state.conn and state.conn:state()
  if status == "released" or status == "gone" and not state.stateful and is_rollback(text) then
    session.unpin(state)
  end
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

return session
