-- Rows one at a time, in constant memory.
local core = require "cistern.core"
local request = require "cistern.query.request"
local tracing = require "cistern.query.tracing"

local verbs, shapes = core.verbs, core.shapes

---@class cistern.Stream
---@field columns string[]
---@field conn? cistern.Connection until the last row has arrived
---@field source cistern.Source the connection, under the stream's own deadline
---@field rows table[]
---@field index integer
---@field reader? thread|true the coroutine that last asked for rows
---@field fetching? boolean
---@field traced? cistern.Traced until its span has ended
---@field failure? { [1]: string, [2]: string, [3]: table } which each later call gives too
---@overload fun(): table?
local Stream = {}
Stream.__index = Stream

function Stream:detach()
  local conn = self.conn
  if conn then
    self.conn, conn.stream_open = nil, nil
    if conn.transient and conn.depth == 0 then
      conn:release()
    end
  end
end

-- Once the stream has let go of its connection, its span ends.
function Stream:report(rows, code)
  local traced = self.traced
  if traced and rows then
    -- The last part's `affected` is that of the whole statement.
    local span = traced.span
    tracing.count(span, rows)
    span.rows = math.max(span.returned, rows.affected or 0)
  end
  if traced and not self.conn then
    self.traced = nil
    tracing.finish(traced, code or self.failure and self.failure[2])
  end
end

function Stream:take(rows, message, code, details)
  if code == "invalid" then
    self:stop() -- a row that cannot be decoded leaves the rest on their way
  elseif not rows or not request.has_more(self.conn) then
    self:detach()
  end
  self.rows, self.index = rows or {}, 0
  self.failure = not rows and { message, code, details } or nil
  self:report(rows)
  return rows, message, code, details
end

local function cut_off(cause)
  return { cause, "cancelled", { outcome = "unknown" } }
end

function Stream:fetch()
  -- The rows that another coroutine asked for went to it, even if it was killed meanwhile.
  if self.fetching then
    self:cut_short "another coroutine was reading it"
    return
  end
  self.fetching = true
  local rows, message, code, details = request.fetch(self.source, shapes.stream)
  self.fetching = false
  if self.conn then
    self:take(rows, message, code, details)
  end
end

---The next row, or nothing after the last, or a failure.
---@return table? row
---@return string? message
---@return string? code
---@return table? details
function Stream:next()
  if self.index == 0 then
    self.reader = coroutine.running() or true
  end
  while not self.rows[self.index + 1] do
    local failure = self.failure
    if failure then
      return nil, failure[1], failure[2], failure[3]
    elseif not self.conn then
      return nil
    end
    self:fetch()
  end
  self.index = self.index + 1
  return self.rows[self.index]
end

-- A for loop would take a failure for the end of the rows, so there it raises.
function Stream:__call()
  local row, message = self:next()
  if message then
    error("the stream failed: " .. message, 2)
  end
  return row
end

-- Gives the code of a failure among the rows that it skipped.
function Stream:stop()
  local conn, code = self.conn, nil
  if (conn or self.rows[self.index + 1]) and self.reader and self.reader ~= (coroutine.running() or true) then
    self.failure = self.failure or cut_off "another coroutine closed it"
  end
  self.rows = {}
  if conn and not (conn.transient and conn.depth == 0) then
    local reading, _ = true, nil
    while reading and core.lease_state(conn.target) == "busy" do
      reading, _, code = request.fetch(self.source, shapes.total)
    end
  end
  self:detach()
  return code
end

---Stops early. A pool's stream is cancelled in the background. A connection's is read to its end, because a
---cancel would abort the transaction around it.
function Stream:close()
  self:report(nil, self:stop())
end

Stream.__close = Stream.close

---Stops a stream that its reader did not. What it has not yet given must not pass for the end of the rows.
---@param cause string
function Stream:cut_short(cause)
  self.failure = cut_off(cause)
  self:close()
end

local streams = {}

---Passes on what opening a stream gave. Lua 5.4's `for` closes its fourth value, so the details of a failure can
---replace the loop's "attempt to call a nil value" with the cause.
---@param stream? cistern.Stream
---@param message? string
---@param code? string
---@param details? table
---@return cistern.Stream? stream
---@return string? message
---@return string? code
---@return table? details
function streams.explain(stream, message, code, details)
  if not stream and details then
    setmetatable(details, {
      __close = function(_, problem)
        error((tostring(problem):match "^.-:%d+: " or "") .. "the stream failed: " .. message, 0)
      end,
    })
  end
  return stream, message, code, details
end

---Has the span of a stream that has opened last until the stream ends.
---@param stream cistern.Stream
---@param traced cistern.Traced
---@return "later"
function streams.follow(_, stream, traced)
  stream.traced = traced
  stream:report(stream.rows)
  return "later"
end

---@param conn cistern.Connection
---@param sql string
---@param ... any
---@return cistern.Stream? stream
---@return string? message
---@return string? code
---@return table? details or the stream again, which Lua 5.4's `for` closes
function streams.open(conn, sql, ...)
  local source = setmetatable({ expires = request.expiry(conn), stream_plans = {} }, { __index = conn })
  function source.note_failure(_, code, details)
    conn:note_failure(code, details)
  end
  -- Types cannot be looked up while rows are arriving, so the columns are asked for first.
  local described, message, code, details = request.run(source, verbs.describe, shapes.stream, sql, ...)
  if not described then
    return nil, message, code, details
  end
  local stream =
    setmetatable({ conn = conn, source = source, columns = described.columns }, Stream --[[@as table]])
  conn.stream_open = stream
  described, message, code, details = stream:take(request.run(source, verbs.stream, shapes.stream, sql, ...))
  if not described then
    return nil, message, code, details
  end
  return stream, nil, nil, stream
end

return streams
