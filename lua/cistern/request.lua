-- Sending one request and reading its result, for pools, views and leased connections alike.
local core = require "cistern.core"
local loops = require "cistern.loops"
local types = require "cistern.types"

local check, leave, now = loops.check, loops.leave, core.now
local send, take_rows = core.send, core.take_rows
local QUERY, ONE = core.verbs.query, core.shapes.one
local HOUSEKEEPING = { false, false, false, true }

---What pools, views and connections have in common.
---@class cistern.Source
---@field target userdata a pool's handle, or a lease
---@field pool cistern.Pool
---@field view? table the C module's form: client, acquire_timeout, query_timeout
---@field deadline? number seconds allowed to each call
---@field expires? number on the clock, while one call of several statements is under way
---@field arrays? boolean whether rows are lists
---@field decoding? cistern.Decoding a view's own; otherwise the pool's
---@field note_failure? fun(self: cistern.Source, code: string, details: table)

local request = {}

---When a call that starts now must end, if ever.
---@param source cistern.Source
---@return number?
function request.expiry(source)
  local deadline = source.deadline
  return source.expires or deadline and now() + deadline
end

local function learn_types(source, loop, decoding, numbers, expires)
  local unknown = decoding:unknown(numbers)
  if not unknown then
    decoding:learn(numbers)
    return true
  end
  local call, message, code = send(source.target, HOUSEKEEPING, expires, QUERY, types.LOOK_UP, unknown)
  local rows
  if call then
    loop.wait(call)
    rows, message, code = take_rows(call, types.LOOK_UP_PLANS, true, ONE)
  end
  if rows then
    decoding:learn(numbers, rows)
    return true
  end
  return nil, "the statement ran, but its columns' types could not be looked up: " .. message, code
end

local function failed(source, message, code, details)
  if source.note_failure then
    source:note_failure(code, details)
  end
  return leave(nil, message, code, details)
end

local function complete(source, loop, shape, expires, call, message, code, details)
  if not call then
    return failed(source, message, code, details)
  end
  loop.wait(call)
  local decoding = source.decoding or source.pool.root_decoding
  local rows, extra
  rows, extra, code, details = take_rows(call, decoding.plans, source.arrays, shape)
  if rows == false then
    rows, extra, code = learn_types(source, loop, decoding, extra, expires)
    if not rows then
      core.finish(call)
      return failed(source, extra, code, { outcome = "unknown" })
    end
    rows, extra, code, details = take_rows(call, decoding.plans, source.arrays, shape)
  end
  if not rows then
    return failed(source, extra, code, details)
  elseif extra then
    return leave(rows, extra)
  end
  return leave(rows)
end

---@param source cistern.Source
---@param verb integer one of core.verbs
---@param shape integer one of core.shapes
---@param sql? string
---@param ... any parameters
---@return any result
---@return any message or the second value of the shape
---@return string? code
---@return table? details
function request.run(source, verb, shape, sql, ...)
  local loop, message, code, details = check()
  if not loop then
    return failed(source, message, code, details)
  end
  local expires = request.expiry(source)
  return complete(source, loop, shape, expires, send(source.target, source.view, expires, verb, sql, ...))
end

---The next part of an open stream or COPY TO.
---@param conn cistern.Source
---@param shape integer
---@return any result
---@return any message or the shape's second value
---@return string? code
---@return table? details
function request.fetch(conn, shape)
  local result, message, code, details = request.run(conn, core.verbs.fetch, shape)
  -- Even if this request was refused, the statement has been running.
  if details and details.outcome == "not_sent" then
    details.outcome = "unknown"
  end
  return result, message, code, details
end

---Runs one statement over `rows` sets of `count` parameters, laid end to end in `values`.
---@param conn cistern.Source
---@param sql string
---@param values any[]
---@param rows integer
---@param count integer
---@return integer? affected
---@return string? message
---@return string? code
---@return table? details
function request.run_batch(conn, sql, values, rows, count)
  local loop, message, code, details = check()
  if not loop then
    return failed(conn, message, code, details)
  end
  local expires = request.expiry(conn)
  local total = core.shapes.total
  return complete(
    conn,
    loop,
    total,
    expires,
    core.send_batch(conn.target, conn.view, expires, sql, values, rows, count)
  )
end

---A result with no rows.
---@param fields table `affected`, and any others
---@return cistern.Result
function request.summary(fields)
  fields.columns = {}
  return setmetatable({}, { __index = fields })
end

return request
