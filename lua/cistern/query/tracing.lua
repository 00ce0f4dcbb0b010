-- Spans for a pool's `trace` function. Nothing here runs while the pool has none.
local core = require "cistern.core"
local pool_log = require "cistern.output.pool_log"

local now, connects_with = core.now, core.connects_with

local LOG_INTERVAL = 60
local MOST_SHAPES, LONGEST_REMEMBERED = 256, 4096

---What `trace` is given. It is plain data, and has no parameter, setting, key or error message.
---@class cistern.Span
---@field call string the method's name
---@field sql string
---@field shape string the SQL without its literals and comments
---@field command? string the server's name for it, if it was one statement and gave a result
---@field client? string
---@field pool string
---@field database string
---@field host string
---@field port string
---@field started_at number Unix time
---@field wait number for a connection
---@field duration number with that wait
---@field rows integer given or affected
---@field returned integer given
---@field retries integer
---@field count? integer of an atomic's steps, or of a batch's rows
---@field code? string
---@field parent? cistern.Span of the transaction around it, which has yet to end

---Stands in for a call's source while the call lasts, so that whatever waits for a connection finds its span.
---@class cistern.Traced: cistern.Source
---@field span cistern.Span
---@field began number on the clock
---@field __index cistern.Source

local tracing = {}

-- ---- Calling the function ----

---The coroutines that are running a trace function.
---@type table<thread|true, true>
local inside = setmetatable({}, { __mode = "k" })
---@type table<cistern.Pool, { at: number, hidden: integer }>
local logged = setmetatable({}, { __mode = "k" })

local function log_failure(pool, problem)
  local last = logged[pool]
  if last and now() < last.at + LOG_INTERVAL then
    last.hidden = last.hidden + 1
    return
  end
  logged[pool] = { at = now(), hidden = 0 }
  local readable, text = pcall(tostring, problem)
  local line = ("the trace function failed: %s (%d more not shown)"):format(
    readable and text or "an error with no text",
    last and last.hidden or 0
  )
  pool_log(pool.name, line, "error")
end

local function deliver(pool, span)
  local thread = coroutine.running() or true
  local was_inside = inside[thread]
  inside[thread] = true
  local returned, problem = pcall(pool.trace, span)
  inside[thread] = was_inside
  if not returned then
    log_failure(pool, problem)
  end
end

-- nginx can drop a handler in the middle of a wait, and gives its coroutine to a later request.
local function is_delivering(thread)
  for level = 0, inside[thread] and math.huge or -1 do
    local frame = debug.getinfo(thread, level, "f")
    if not frame then
      break
    elseif frame.func == deliver then
      return true
    end
  end
  inside[thread] = nil
  return false
end

local function is_any_delivering(thread, ...)
  return thread and (is_delivering(thread) or is_any_delivering(...))
end

-- Lua's own. nginx's reads the record that a coroutine's request keeps, even if that has been freed.
local status = rawget(coroutine, "_status") or coroutine.status

-- Whether a trace function is making the call, itself or through a coroutine that it has resumed.
local function is_tracers_call()
  for thread in pairs(inside) do
    if thread == true or status(thread) == "normal" then
      return true
    end
  end
  -- nginx resumes each coroutine from its own loop, so only it knows which asked for that.
  return is_any_delivering(coroutine.running(), core.nginx_resumers())
end

-- ---- A span's life ----

local function forward(method)
  return function(traced, ...)
    return traced.__index[method](traced.__index, ...)
  end
end

-- These two change a connection's own fields.
local note_failure, on_connection = forward "note_failure", forward "on_connection"

---Starts a call's span. The call must then use the result in place of `source`.
---@param source cistern.Source whose pool has a trace function
---@param call string
---@param sql? string
---@return cistern.Traced? traced nothing if this call gives no span
function tracing.begin(source, call, sql)
  local view = source.view
  if view and (view.internal or view.untraced) or next(inside) and is_tracers_call() then
    return nil
  end
  -- The first call on a lease answers for the wait of `acquire`.
  local wait = source.waited or 0
  local span = {
    call = call,
    sql = sql or call,
    shape = false,
    client = view and view.client,
    pool = source.pool.name,
    database = false,
    host = false,
    port = false,
    started_at = core.unix_time() - wait,
    wait = wait,
    duration = 0,
    rows = 0,
    returned = 0,
    retries = 0,
    parent = source.transaction_span,
  }
  local traced = { __index = source, span = span, began = now() - wait }
  if source.depth then
    source.waited, traced.note_failure, traced.on_connection = nil, note_failure, on_connection
  end
  return setmetatable(traced, traced) --[[@as cistern.Traced]]
end

---Adds a reply's counts to a span.
---@param span cistern.Span
---@param returned integer
---@param rows integer given or affected
---@param tag? string
function tracing.add(span, returned, rows, tag)
  span.returned, span.rows = span.returned + returned, span.rows + rows
  span.command = tag and tag:match "^%D*%u"
end

---Adds a result's rows to a span. Those of a JSON text were added as it was written.
---@param span cistern.Span
---@param result cistern.Result|string
function tracing.count(span, result)
  if type(result) ~= "string" then
    local returned, affected = #result, result.affected or 0
    tracing.add(span, returned, affected > returned and affected or returned, result.tag)
  end
end

---The same for a list of results.
---@param span cistern.Span
---@param results cistern.Result[]|string[]|string
function tracing.count_each(span, results)
  if type(results) == "string" then
    return
  end
  for _, result in ipairs(results) do
    tracing.count(span, result)
  end
  span.command = #results == 1 and span.command or nil
end

local shapes, shape_count = {}, 0

-- Reading the text would be the dearest part of a span.
local function shape_of(sql)
  local shape = shapes[sql]
  if not shape then
    shape = core.shape(sql)
    if shape_count == MOST_SHAPES then
      shapes, shape_count = {}, 0
    end
    if #sql <= LONGEST_REMEMBERED then
      shapes[sql], shape_count = shape, shape_count + 1
    end
  end
  return shape
end

---Ends a span, and gives it to the trace function, which may wait. It never raises.
---@param traced cistern.Traced
---@param code? string of the call's failure
function tracing.finish(traced, code)
  local span, pool = traced.span, traced.pool
  span.duration, span.code = now() - traced.began, code
  if not pool.trace then
    return
  end
  local port = connects_with(pool.handle, "port")
  span.shape = span.shape or shape_of(span.sql)
  span.database = connects_with(pool.handle, "dbname")
  span.host = connects_with(pool.handle, "host")
  span.port = port ~= "" and port or "5432"
  deliver(pool, span)
end

-- A transaction's function can give up with any values, and a user's text among them must not pass for a code.
local function code_of(_, _, code, details)
  local is_failure = type(code) == "string" and type(details) == "table"
  return is_failure and (core.is_code(code) or rawget(details, "sqlstate") == code) and code or "rolled_back"
end

local function conclude(traced, count, returned, ...)
  local result = ...
  if not returned then
    tracing.finish(traced, "raised")
    error(result, 0)
  elseif not result then
    tracing.finish(traced, code_of(...))
  elseif not count or count(traced.span, result, traced) ~= "later" then
    tracing.finish(traced)
  end
  return ...
end

---Runs `work(source, ...)` as one span.
---@param source cistern.Source whose pool has a trace function
---@param call string
---@param sql? string
---@param count? fun(span: cistern.Span, result: any, traced: cistern.Traced): "later"? notes a success. With "later" it takes on the call of `finish`
---@param work function
---@param ... any
---@return any ...
function tracing.run(source, call, sql, count, work, ...)
  local traced = tracing.begin(source, call, sql)
  if not traced then
    return work(source, ...)
  end
  return conclude(traced, count, pcall(work, traced, ...))
end

---Gives the span of a query that was refused before it could start.
---@param source cistern.Source whose pool has a trace function
---@param sql any
---@param code? string
function tracing.refused(source, sql, code)
  local traced = tracing.begin(source, "query", type(sql) == "string" and sql or nil)
  if traced then
    tracing.finish(traced, code)
  end
end

return tracing
