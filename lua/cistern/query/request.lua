-- Sending one request and reading its result, for pools, views and leased connections alike.
local core = require "cistern.core"
local deadlocks = require "cistern.query.deadlocks"
local exceptions = require "cistern.base.exceptions"
local json_plans = require "cistern.values.json_plans"
local loops = require "cistern.loops"
local param_checks = require "cistern.query.param_checks"
local resending = require "cistern.query.resending"
local slices = require "cistern.query.slices"
local tracing = require "cistern.query.tracing"
local types = require "cistern.values.types"

local unpack = table.unpack or rawget(_G, "unpack")
local check, leave, now = loops.check, loops.leave, core.now
local send, take_rows, wait = core.send, core.take_rows, deadlocks.wait
local protect, try = exceptions.protect, exceptions.try
local QUERY, ONE, EACH = core.verbs.query, core.shapes.one, core.shapes.each
local STREAM = core.shapes.stream
local AS_JSON = { [core.shapes.query] = true, [core.shapes.script] = true, [STREAM] = true, [EACH] = true }
local BATCH, CHECKED = core.verbs.batch, core.verbs.checked
local HOUSEKEEPING = core.view { internal = true, past_max = true }
local ON_REPLICA = core.view { internal = true, past_max = true, read_only = true }

---What pools, views and connections have in common.
---@class cistern.Source
---@field target userdata a pool's handle, or a lease
---@field pool cistern.Pool
---@field view? cistern.core.View
---@field deadline? number seconds allowed to each call
---@field expires? number on the clock, while one call of several statements is under way
---@field form? "array"|"json" of its rows, unless they are tables by name
---@field stream_plans? { plans?: table<integer, string> } a stream's, which can look up no type once it has begun
---@field decoding? cistern.Decoding a view's own; otherwise the pool's
---@field depth? integer only a connection has one
---@field span? cistern.Span of the traced call that it serves
---@field began? number only the stand-in of tracing.begin has it
---@field transaction_span? cistern.Span a connection's, during a traced `transaction`
---@field waited? number how long a connection's `acquire` took, until a span has shown that
---@field on_connection fun(self: cistern.Source, work: function, ...): any, any, any, any
---@field borrow_for? fun(self: cistern.Source, sql: string, work: function, ...): any, any, any, any a pool's
---@field note_failure? fun(self: cistern.Source, code: string, details: table)

local request = {}

---When a call that starts now must end, if ever.
---@param source cistern.Source
---@return number?
function request.expiry(source)
  local deadline = source.deadline
  return source.expires or deadline and now() + deadline
end

local function send_and_wait(source, loop, view, expires, verb, ...)
  local call = try(send(source.target, view, expires, verb, ...))
  wait(loop, call, source.pool)
  return call
end

-- Asks the server about the types that `known` lacks, with the LOOK_UP of a module.
local function look_up(source, loop, expires, module, known, numbers)
  local unknown, base = types.unknown(known, numbers)
  if not unknown then
    return {}
  end
  local needs_replica = source.view and source.view.read_only and core.stats(source.pool.handle).down
  local call = send_and_wait(
    source,
    loop,
    needs_replica and ON_REPLICA or HOUSEKEEPING,
    expires,
    QUERY,
    module.LOOK_UP,
    unknown
  )
  local answered_from = core.type_base(call)
  local rows = try(slices.finish(loop, call, take_rows(call, module.LOOK_UP_PLANS, true, ONE)))
  try(not base or answered_from == base, "the pool has moved to another database", "unavailable")
  return rows, answered_from
end

local function learn_types(source, loop, decoding, numbers, expires)
  decoding:learn(numbers, look_up(source, loop, expires, types, decoding.catalog, numbers))
  return decoding.plans
end

local function learn_json_types(source, loop, lasting, numbers, expires)
  return json_plans.learn(lasting, numbers, (look_up(source, loop, expires, json_plans, lasting, numbers)))
end

local function unlearnt(call, message, code)
  core.finish(call)
  message = "the statement ran, but its columns' types could not be looked up: " .. message
  return nil, message, code, { outcome = "unknown" }
end

-- Goes on after a take_rows that paused, or lacked a plan.
local function take_the_rest(source, loop, shape, expires, call, decoding, ...)
  local rows, extra, code, details = slices.finish(loop, call, false, ...)
  if rows ~= false then
    return rows, extra, code, details
  end
  local plans, message, cause = protect(learn_types, source, loop, decoding, extra, expires)
  if not plans then
    return unlearnt(call, message, cause)
  end
  return slices.finish(loop, call, take_rows(call, plans, source.form == "array", shape))
end

local function take_json(source, loop, shape, expires, call)
  local lasting, kept = source.pool.json_plans, shape == STREAM and source.stream_plans
  local text, extra, code, details =
    slices.finish(loop, call, core.take_json(call, kept and kept.plans or lasting, shape))
  if text ~= false then
    return text, extra, code, details
  end
  local plans, message, cause = protect(learn_json_types, source, loop, lasting, extra, expires)
  if not plans then
    return unlearnt(call, message, cause)
  elseif kept then
    kept.plans = plans
  end
  return slices.finish(loop, call, core.take_json(call, plans, shape))
end

-- A text does not tell how many rows it has.
local function take_traced_json(span, source, loop, shape, expires, call)
  local returned, rows, tag = core.count_rows(call)
  local text, message, code, details = take_json(source, loop, shape, expires, call)
  if text then
    tracing.add(span, returned, rows, tag)
  end
  return text, message, code, details
end

local function failed(source, message, code, details)
  if source.note_failure then
    source:note_failure(code, details)
  end
  return leave(nil, message, code, details)
end

---Gives a failure as the outcome of a call on `source`.
---@type fun(source: cistern.Source, message: string?, code: string?, details: table?): nil, string, string, table
request.fail = failed

local function complete(source, loop, shape, expires, call, message, code, details)
  if not call then
    return failed(source, message, code, details)
  end
  local pool = source.pool
  wait(loop, call, pool)
  local span = pool.trace and source.span
  if span then
    local waited, retries = core.delays(call)
    span.wait, span.retries = span.wait + waited, span.retries + retries
  end
  local form = source.form
  local rows, extra
  if form ~= "json" or not AS_JSON[shape] then
    local decoding = source.decoding or pool.root_decoding
    rows, extra, code, details = take_rows(call, decoding.plans, form == "array", shape)
    if rows == false then
      rows, extra, code, details = take_the_rest(source, loop, shape, expires, call, decoding, extra, code)
    end
  elseif span and shape ~= STREAM then
    rows, extra, code, details = take_traced_json(span, source, loop, shape, expires, call)
  else
    rows, extra, code, details = take_json(source, loop, shape, expires, call)
  end
  if not rows then
    return failed(source, extra, code, details)
  elseif extra then
    return leave(rows, extra)
  end
  return leave(rows)
end

local function check_suspects(conn, loop, expires, list, sql, ...)
  local decoding = conn.decoding or conn.pool.root_decoding
  local call = send_and_wait(conn, loop, conn.view, expires, core.verbs.describe, sql, ...)
  local found, numbers = try(take_rows(call, decoding.plans, false, core.shapes.parameters)), {}
  for _, number in ipairs(found) do
    numbers[number] = true
  end
  -- The details of a failed look-up are not the statement's.
  local learnt, message, code = protect(learn_types, conn, loop, decoding, numbers, expires)
  try(learnt, message, code)
  local problem = param_checks.judge(list, found, decoding)
  try(not problem, problem, "invalid")
end

-- One row of a batch shows the types of all.
local function first_row(verb, ...)
  if verb ~= BATCH then
    return ...
  end
  local values, _, count = ...
  return unpack(values, 1, count)
end

local function clear_suspects(conn, loop, expires, list, sql, ...)
  if not param_checks.were_cleared(list, conn, sql) then
    local _, message, code, details = protect(check_suspects, conn, loop, expires, list, sql, ...)
    if message then
      details.outcome = details.sqlstate and details.outcome or "not_sent"
      return nil, message, code, details
    end
    param_checks.clear(list, conn, sql)
  end
  return true
end

local function send_suspects(conn, loop, expires, list, verb, sql, ...)
  local cleared, message, code, details = clear_suspects(conn, loop, expires, list, sql, first_row(verb, ...))
  if not cleared then
    return nil, message, code, details
  end
  return send(conn.target, conn.view, expires, verb + CHECKED, sql, ...)
end

---Starts a call on a connection.
---@param conn cistern.Source
---@param loop cistern.Loop
---@param expires? number
---@param verb integer
---@param ... any the SQL and its parameters
---@return userdata? call
---@return string? message
---@return string? code
---@return table? details
function request.start(conn, loop, expires, verb, ...)
  local call, message, code, details = send(conn.target, conn.view, expires, verb, ...)
  if call == false then
    return send_suspects(conn, loop, expires, message, verb, ...)
  end
  return call, message, code, details
end

---@param source cistern.Source
---@param verb integer one of core.verbs
---@param shape integer one of core.shapes
---@param sql? string
---@param ... any parameters; for a batch, all rows' values in one list, the number of rows, and their width
---@return any result
---@return any message or the second value of the shape
---@return string? code
---@return table? details
function request.run(source, verb, shape, sql, ...)
  local loop, message, code, details = check(source.pool)
  if not loop then
    return failed(source, message, code, details)
  end
  local expires = source.expires or source.deadline and request.expiry(source)
  local call
  call, message, code, details = send(source.target, source.view, expires, verb, sql, ...)
  if call == false then
    ---@cast sql string
    if not source.depth and not param_checks.were_cleared(message, source, sql) then
      return resending.run(source, source.borrow_for, sql, request.run, verb, shape, sql, ...)
    end
    call, message, code, details = send_suspects(source, loop, expires, message, verb, sql, ...)
  end
  return complete(source, loop, shape, expires, call, message, code, details)
end

local function were_all_cleared(source, plan, suspects)
  for i, list in pairs(suspects) do
    if not param_checks.were_cleared(list, source, plan[i].sql) then
      return false
    end
  end
  return true
end

local function send_suspect_steps(conn, loop, expires, plan, suspects)
  for i, step in ipairs(plan) do
    if suspects[i] then
      local cleared, message, code, details =
        clear_suspects(conn, loop, expires, suspects[i], step.sql, unpack(step.values, 2, step.count + 1))
      if not cleared then
        ---@cast details table
        details.step = i
        return nil, details.sqlstate and message or ("step %d: %s"):format(i, message), code, details
      end
    end
  end
  return core.send_atomic(conn.target, conn.view, expires, plan, true)
end

---@param source cistern.Source
---@param plan cistern.AtomicPlan
---@return cistern.Result[]? results
---@return string? message
---@return string? code
---@return table? details
function request.run_atomic(source, plan)
  local loop, message, code, details = check(source.pool)
  if not loop then
    return failed(source, message, code, details)
  end
  local expires = request.expiry(source)
  local call, suspects
  call, suspects, code, details = core.send_atomic(source.target, source.view, expires, plan, false)
  if call == false and not source.depth and not were_all_cleared(source, plan, suspects) then
    return resending.run(source, source.borrow_for, plan[1].sql, request.run_atomic, plan)
  elseif call == false then
    return complete(source, loop, EACH, expires, send_suspect_steps(source, loop, expires, plan, suspects))
  end
  return complete(source, loop, EACH, expires, call, suspects, code, details)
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

---After a part of a stream or COPY TO: whether the server has yet to end it. A released lease never saw that end.
---@param conn cistern.Source
---@return boolean
function request.has_more(conn)
  local state = core.lease_state(conn.target)
  return state == "busy" or state == "released"
end

---A result with no rows.
---@param fields table `affected`, and any others
---@return cistern.Result
function request.summary(fields)
  fields.columns = {}
  return core.as_result({}, fields)
end

return request
