-- What a pgmoon user takes for one connection: a lease for each statement, which is kept unless the session is
-- known to hold no transaction and no other state.
local connection = require "cistern.pool.connection"
local core = require "cistern.core"
local deadlocks = require "cistern.query.deadlocks"
local loops = require "cistern.loops"
local messages = require "cistern.pgmoon.messages"
local request = require "cistern.query.request"
local resending = require "cistern.query.resending"
local sql = require "cistern.pgmoon.sql"
local tracing = require "cistern.query.tracing"
local values = require "cistern.pgmoon.values"

---@class cistern.pgmoon.Session
---@field conn? cistern.Connection while it is pinned
---@field stateful? boolean it is pinned for more than a transaction
---@field exclusive? boolean it is pinned by a transaction, or by state that a statement's text showed
---@field knows_pid? boolean it has asked for its backend's, which must then stay its own
---@field turn? cistern.core.Signal raised as each statement ends
---@field loose? boolean it is pinned only for state that a statement's text shows
---@field may_listen? boolean a statement has run since its channels were last read
---@field lost? cistern.pgmoon.Reply the answer to each statement of a transaction that has no connection
---@field request? table the context of the last pin or loss
---@field connected? boolean its request has called `connect`, and has yet to leave
---@field of_coroutine? boolean it is a PostgresPool's, for another coroutine than a request's handlers
---@field others? table<any, cistern.pgmoon.Session> those of this request, by coroutine

---@class cistern.pgmoon.Reply
---@field parts? cistern.Result[] of the statements that succeeded
---@field message? string
---@field code? string
---@field details? table
---@field notices? string[]

local ngx = rawget(_G, "ngx")

local TURN_PATIENCE = 0.1

local session = {}

local WEAK_KEYS = { __mode = "k" }

local outside_requests = {}
-- By ngx.ctx, which is the application's to encode or copy.
local contexts = setmetatable({}, WEAK_KEYS)

---A table that belongs to the present nginx request, or else to the Lua state.
---@return table
function session.context()
  if not loops.in_nginx or ngx.get_phase() == "init" then
    return outside_requests
  end
  local ctx = ngx.ctx
  local found = contexts[ctx]
  if not found then
    found = {}
    contexts[ctx] = found
  end
  return found
end

-- A redirect and a subrequest each have a new ngx.ctx, and must not split a transaction. A PostgresPool's subrequests
-- may run side by side, so they keep their own.
local function carried_over(pg)
  for state in pairs(pg.pinned or {}) do
    local conn = state.conn
    if conn and conn:state() ~= "released" then
      local ours, same_request = core.is_this_requests(conn.target)
      if ours and not state.of_coroutine and (same_request or state.exclusive and not pg.is_pool) then
        return state
      end
    else
      pg.pinned[state] = nil
    end
  end
end

---An object's session. In nginx it has one for each request, so that requests which share it share no state.
---@param pg cistern.pgmoon.Postgres
---@return cistern.pgmoon.Session
function session.of(pg)
  if not loops.in_nginx then
    return pg.state
  end
  local place = session.context()
  local sessions = place.sessions or setmetatable({}, WEAK_KEYS)
  if not sessions[pg] then
    place.sessions, sessions[pg] = sessions, carried_over(pg) or { loose = pg.is_pool }
  end
  return sessions[pg]
end

---Gives back any pinned connection, which the pool rolls back and resets.
---@param state cistern.pgmoon.Session
function session.unpin(state)
  if state.conn then
    state.conn:release()
  end
  state.conn, state.stateful, state.lost, state.knows_pid = nil, nil, nil, nil
end

---Ends an object's session.
---@param pg cistern.pgmoon.Postgres
function session.leave(pg)
  local state = pg:session()
  session.unpin(state)
  state.connected, pg.stranded = nil, nil
end

---@param state cistern.pgmoon.Session
---@return boolean
function session.is_in_transaction(state)
  return state.conn ~= nil and state.conn:state() ~= "idle"
end

---Runs a statement of the adapter's own, which gives no span.
---@param conn cistern.Connection
---@param text string
---@return cistern.Result? rows
---@return string? message
---@return string? code
---@return table? details
function session.send_own(conn, text)
  return request.run(conn, core.verbs.query, core.shapes.one, text)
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
    notices[#notices + 1] = messages.of_server(message, details or {})
  end
end

local function take_reply(pg, call)
  local _, message, code, details = core.take_error(call)
  local parts, late_message, late_code, late_details = values.take_parts(pg, call)
  if not (parts or message) then
    message, code, details = late_message, late_code, late_details
  end
  return { parts = parts, message = message, code = code, details = details }
end

-- A read that the pool knows to be plain needs no lease, and can travel with others. Nothing if it does not.
local function read_plainly(pg, source, expires, verb, text, ...)
  local loop = text:find "^%s*[Ss][Ee][Ll]" and loops.check(source.pool)
  local call = loop
    and core.send(source.target, source.view, expires, verb + core.verbs.only_plain, text, ...)
  if not (loop and call) then
    return nil
  end
  deadlocks.wait(loop, call, source.pool)
  if source.span then
    source.span.wait = source.span.wait + core.delays(call)
  end
  local reply = take_reply(pg, call)
  return loops.leave(reply.code ~= "pending" and reply or nil)
end

local function exchange(pg, conn, expires, verb, ...)
  local loop, message, code, details = loops.check()
  local call
  if loop and select("#", ...) == 1 and core.defer_begin(conn.target, ...) then
    return { parts = { request.summary { tag = "BEGIN", affected = 0 } } }
  elseif loop then
    call, message, code, details = request.start(conn, loop, expires, verb + core.verbs.all_notices, ...)
  end
  if not (loop and call) then
    return { message = message, code = code, details = details }
  end
  deadlocks.wait(loop, call, conn.pool)
  -- First, since a coroutine that shares the connection may use it while a large result is read.
  local notices = take_notices(conn)
  local reply = take_reply(pg, call)
  reply.notices = notices
  return reply
end

-- A pinned connection that was lost stays pinned. Otherwise the rest of its transaction would run on another,
-- and commit statement by statement.
local function pin_or_release(pg, state, conn)
  local status = conn:state()
  local open = status == "transaction" or status == "failed"
  local is_known = open or status == "idle"
  local shown = is_known and core.shows_session_state(conn.target)
  local stateful = shown
    or status == "idle" and not state.loose and (state.knows_pid or conn:has_session_state())
  if conn ~= state.conn and (state.conn or not (open or stateful)) then
    conn:release()
    return not (open or shown)
  elseif open or stateful then
    if not state.conn then
      core.keep(conn.target, pg.own and pg.own.options.max_hold == nil)
    end
    state.conn, state.stateful, state.request = conn, state.stateful or stateful, session.context()
    state.exclusive = open or shown
  elseif is_known then
    session.unpin(state)
  end
  return true
end

-- The end of a lost transaction, or the start of another, lets the session go on.
local function refusal(state, text)
  local lost = state.lost
  if not lost or state.request ~= session.context() then
    return nil
  end
  local first, opens = sql.boundary(text)
  if not first or first == "commits" and opens then
    return lost
  end
  state.lost = nil
  -- A BEGIN that timed out may have run all the same.
  if state.conn and state.conn:await_state() ~= "idle" then
    session.send_own(state.conn, "rollback")
  end
  return first == "commits" and lost or nil
end

local function is_over(state, text)
  local status = state.conn and state.conn:state()
  return status == "released"
    or status == "gone" and not state.stateful and sql.boundary(text) == "rolls_back"
end

local function was_refused_by_server(reply)
  local details = reply.details or {}
  return details.sqlstate == reply.code and details.outcome ~= "not_sent"
    or reply.code == "rolled_back" and details.outcome == "rolled_back"
end

-- Coroutines that share an object take turns on a connection that is pinned only in case it has state.
local function await_turn(state, expires)
  while state.conn and not state.exclusive and state.conn:state() == "busy" do
    if expires and core.now() >= expires then
      return
    end
    state.turn = state.turn or core.signal()
    state.turn:lower()
    -- A coroutine can vanish without passing its turn on.
    if select(3, loops.wait_signal(state.turn, TURN_PATIENCE)) == "invalid" then
      return
    end
  end
end

-- pgmoon would have sent it, and the server would have failed the transaction. Otherwise the rest could commit.
local function fail_transaction(state, reply)
  if reply.message == messages.ZERO_IN_SQL or state.conn:state() ~= "transaction" then
    return
  end
  session.send_own(state.conn, "select 'the statement before this was refused unsent'::pg_catalog.int4")
  if state.conn and state.conn:state() == "transaction" then
    lose(state, ("a statement was refused (%s)"):format(reply.message), reply.code)
  end
end

-- On LuaSocket, a pgmoon object would keep what it shows from one request to the next. One that has that socket only
-- because it was made in init counts on it for what it sets at start-up.
local function is_meant_to_last(pg)
  return pg.config.socket_type == "luasocket" or pg.sock_type ~= "nginx" and ngx.get_phase():find "^init"
end

local function lease_and_run(pg, state, source, verb, text, ...)
  local expires = request.expiry(source)
  local read = not state.conn and read_plainly(pg, source, expires, verb, text, ...)
  if read then
    return read
  end
  await_turn(state, expires)
  local conn, message, code, details = state.conn, nil, nil, nil
  if conn then
    conn.view = source.view
  else
    -- It may be kept to the end of the request, and must show what that writes meanwhile.
    conn, message, code, details = connection.acquire(resending.on_primary(source), expires, text)
  end
  if not conn then
    return { message = message, code = code, details = details }
  end
  local reply = exchange(pg, conn, expires, verb, text, ...)
  if conn == state.conn and reply.details and reply.details.outcome == "not_sent" then
    fail_transaction(state, reply)
  end
  if state.turn then
    state.turn:raise()
  end
  state.knows_pid = state.knows_pid or sql.asks_for_pid(text)
  if not pin_or_release(pg, state, conn) then
    return {
      message = "two coroutines opened a transaction or changed the session at once, on one pgmoon object",
      code = "invalid",
    }
  elseif state.conn and loops.in_nginx then
    pg.pinned = pg.pinned or setmetatable({}, WEAK_KEYS)
    pg.pinned[state] = true
    pg.stranded = state.exclusive and is_meant_to_last(pg) and state or pg.stranded
  end
  return reply
end

---In pgmoon only a dead socket fails a BEGIN, so callers rely on the statements after it failing too.
---@param state cistern.pgmoon.Session
---@param text string which failed without the server's refusing it
---@param message? string
---@param code? string
function session.note_unsent(state, text, message, code)
  if select(2, sql.boundary(text)) and not (state.conn and state.conn:state() == "gone") then
    lose(state, ("its BEGIN failed (%s)"):format(message), code)
    state.request = session.context()
  end
end

-- What the master had is gone in a worker.
local function is_stranded(pg, present)
  local state = pg.stranded
  local status = state and state.exclusive and state.conn and state.conn:state()
  return status == "released" or status == "gone" and state ~= present
end

local function answer(pg, state, source, verb, text, ...)
  if is_stranded(pg, state) then
    local message = "the object's transaction or settings ended with the request that made them: call connect"
    return { message = message, code = "closed", details = { outcome = "not_sent" } }
  end
  if is_over(state, text) then
    session.unpin(state)
  end
  local reply = refusal(state, text)
  if reply then
    return reply
  end
  reply = lease_and_run(pg, state, source, verb, text, ...)
  if reply.message and is_over(state, text) then
    session.unpin(state)
  end
  if reply.message and not was_refused_by_server(reply) then
    session.note_unsent(state, text, reply.message, reply.code)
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
  local traced = source.pool.trace and tracing.begin(source, "query", text)
  if not traced then
    return answer(pg, state, source, verb, text, ...)
  end
  local reply = answer(pg, state, traced, verb, text, ...)
  tracing.count_each(traced.span, reply.parts or {})
  tracing.finish(traced, reply.code)
  return reply
end

return session
