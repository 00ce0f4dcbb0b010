-- Keeps an object's subscriber in step with the statements that it sends, and waits on it as its socket would.
local cistern = require "cistern"
local exceptions = require "cistern.base.exceptions"
local loops = require "cistern.loops"
local new_subscriber = require "cistern.pgmoon.subscriber"
local session = require "cistern.pgmoon.session"

local directives = loops.in_nginx and require "cistern.pgmoon.directives"
local throw, try = exceptions.throw, exceptions.try

local CHANNELS = "select pg_catalog.pg_listening_channels() as channel"

local listening = {}

-- It leaves the object's timeout out: one that suits a wait may be too short for opening the listener.
local function subscribe(pg, changes)
  for _, change in ipairs(changes) do
    if pg.subscriber then
      try(pg.subscriber:change(change))
    elseif change.verb == "listen" then
      pg.subscriber = try(new_subscriber(pg.base, change.channel))
    end
  end
end

---Before a statement: throws for a gap, and makes its changes. A gap waits for the end of a transaction, whose
---other statements would otherwise commit without this one.
---@param pg cistern.pgmoon.Postgres
---@param changes? { verb: "listen"|"unlisten", channel?: string }[]
---@return true
function listening.update(pg, changes)
  if pg.subscriber and not session.is_in_transaction(pg:session()) then
    try(pg.subscriber:check())
  end
  subscribe(pg, changes or {})
  return true
end

-- A LISTEN that ran on the pinned connection, as in a function, moves to the listener. Nothing reads that connection
-- while it is idle, so it would also hold up the server's queue.
local function adopt_channels(pg)
  local state = pg:session()
  local conn = state.conn
  if not (state.may_listen and conn and conn:state() == "idle") then
    return
  end
  state.may_listen, conn.view = nil, pg.base.view
  local changes = {}
  for i, row in ipairs(try(session.send_own(conn, CHANNELS))) do
    changes[i] = { verb = "listen", channel = row.channel or row[1] }
  end
  if changes[1] then
    subscribe(pg, changes)
    try(session.send_own(conn, "unlisten *"))
  end
end

---It may also throw its failure.
---@param pg cistern.pgmoon.Postgres
---@return cistern.pgmoon.Notification? notification
---@return string? message
---@return string? code
---@return table? details
function listening.wait(pg)
  try(pg.base, "not connected", "closed")
  adopt_channels(pg)
  local timeout = pg.polls and 0 or pg.timeout
  local usual = directives and pg.sock_type == "nginx" and directives.seconds "lua_socket_read_timeout"
  if pg.subscriber and usual and not timeout then
    return pg.subscriber:wait_unless_exiting(usual)
  elseif pg.subscriber then
    return pg.subscriber:wait(timeout)
  end
  -- A program that has no channel yet may count on the wait to pace its loop.
  try(cistern.sleep(timeout or usual or throw "no notification can come: send LISTEN first"))
  return nil, "no notification came, and none can before a LISTEN", "pending"
end

return listening
