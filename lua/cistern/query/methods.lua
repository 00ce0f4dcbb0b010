-- The methods that run statements, which pools, views and connections share.
local batch = require "cistern.query.batch"
local copy = require "cistern.query.copy"
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local plan_atomic = require "cistern.query.atomic"
local request = require "cistern.query.request"
local resending = require "cistern.query.resending"
local schema = require "cistern.base.schema"
local stream = require "cistern.query.stream"
local tables = require "cistern.base.tables"
local tracing = require "cistern.query.tracing"
local transaction = require "cistern.query.transaction"

local run = request.run
local QUERY, PREPARED, ROWS = core.verbs.query, core.verbs.prepared, core.shapes.query

---A list of rows. Its fields are hidden from `pairs` and from JSON. A view with `rows = "json"` gives a string instead.
---@class cistern.Result
---@field [integer] table
---@field affected integer
---@field columns string[]
---@field tag? string the server's, such as "INSERT 0 1"
---@field results? cistern.Result[] of a script: one for each statement
---@field count? integer of a batch: its rows of parameters

---@class cistern.Statements: cistern.Source
local methods = {}

-- Runs `work(source, ...)` as one call of a method.
local function call(source, name, sql, count, work, ...)
  if source.pool.trace then
    return tracing.run(source, name, sql, count, work, ...)
  end
  return work(source, ...)
end

local function on_connection(source, ...)
  return source:on_connection(...)
end

---@param sql string
---@param ... any the parameters $1, $2...
---@return cistern.Result? rows
---@return string? message
---@return string? code
---@return table? details
function methods:query(sql, ...)
  if type(sql) ~= "string" then
    expect(sql, "string", "the SQL")
  elseif self.pool.trace then
    return tracing.run(self, "query", sql, tracing.count, run, QUERY, ROWS, sql, ...)
  end
  return run(self, QUERY, ROWS, sql, ...)
end

---Runs text with any number of statements and no parameters. It gives the last statement's rows.
---@param sql string
---@return cistern.Result? rows
---@return string? message
---@return string? code
---@return table? details
function methods:script(sql)
  expect(sql, "string", "the SQL")
  local results, rows, code, details =
    call(self, "script", sql, tracing.count_each, run, core.verbs.script, core.shapes.script, sql)
  if not results then
    return nil, rows, code, details
  elseif type(results) == "string" then
    return results --[[@as any]]
  end
  local last = results[#results]
  local fields = { affected = last.affected, columns = last.columns, tag = last.tag, results = results }
  return core.as_result(rows, fields)
end

local function refuse(_, message, code, details)
  return nil, message, code, details
end

local function run_transaction(source, plan, body)
  local span = source.began and source.span
  -- A standby has no such transactions.
  source = not source.depth and plan.begin:find "serializable" and resending.on_primary(source) or source
  return source:on_connection(transaction.run, span and tables.merge(plan, { span = span }) or plan, body)
end

---Commits unless the function raises, returns false, or returns nil and an error.
---@param first fun(conn: cistern.Connection): any|cistern.TransactionOptions
---@param second? cistern.TransactionOptions|fun(conn: cistern.Connection): any
---@return any ...
function methods:transaction(first, second)
  local plan, body, code, details = transaction.plan(first, second)
  if not plan then
    return call(self, "transaction", nil, nil, refuse, body, code, details)
  end
  return call(self, "transaction", nil, nil, run_transaction, plan, body)
end

local function run_atomic(source, plan)
  if source.began then
    local span, texts = source.span, {}
    for i, step in ipairs(plan) do
      texts[i] = step.sql
    end
    span.sql, span.count = table.concat(texts, "; "), #plan
    -- A step may end in a line comment, so each is read alone.
    span.shape = table.concat(tables.map(texts, core.shape), "; ")
  end
  return request.run_atomic(source, plan)
end

---Sends the steps and their commit in one round trip, and gives a result for each. If one fails, or misses its
---`expect`, nothing is kept. The options may come first, or stand among the steps.
---@param steps cistern.Step[]|cistern.TransactionOptions
---@param options? cistern.TransactionOptions|cistern.Step[]
---@return cistern.Result[]? results
---@return string? message
---@return string? code
---@return table? details
function methods:atomic(steps, options)
  expect(steps, "table", "an atomic's steps")
  if options ~= nil then
    expect(options, "table", "an atomic's options")
  end
  local plan, message, code, details = plan_atomic(steps, options)
  if not plan then
    return call(self, "atomic", nil, nil, request.fail, message, code, details)
  end
  return call(self, "atomic", nil, tracing.count_each, run_atomic, plan)
end

-- A stream, or a table with only named keys, must not pass for an empty list.
local function list_or_iterator(value, what)
  if type(value) ~= "table" then
    return value
  end
  local metatable = getmetatable(value)
  if type(metatable) == "table" and metatable.__call then
    return function()
      return value()
    end
  elseif #value == 0 and next(value) ~= nil then
    error(what .. " must be a list from 1, or a function", 3)
  end
  return value
end

local function count_batch(span, result)
  span.rows, span.count = result.affected, result.count
end

---Runs one statement for each row of parameters, all or nothing.
---@param sql string
---@param rows any[][]|fun(): any[]?
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function methods:batch(sql, rows)
  expect(sql, "string", "the SQL")
  expect(rows, type(rows) == "function" and "function" or "table", "a batch's rows")
  rows = list_or_iterator(rows, "a batch's rows")
  return call(
    self,
    "batch",
    sql,
    count_batch,
    on_connection,
    transaction.run,
    transaction.PLAIN,
    batch,
    sql,
    rows
  )
end

---@param sql string
---@param ... any
---@return cistern.Stream? stream
---@return string? message
---@return string? code
---@return table? details
function methods:stream(sql, ...)
  expect(sql, "string", "the SQL")
  return stream.explain(
    call(self, "stream", sql, stream.follow, resending.run, on_connection, stream.open, sql, ...)
  )
end

---@param sql string COPY ... FROM STDIN
---@param data string|string[]|fun(): string?
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function methods:copy_in(sql, data)
  expect(sql, "string", "the SQL")
  if type(data) ~= "table" and type(data) ~= "function" then
    expect(data, "string", "COPY data")
  end
  data = list_or_iterator(data, "COPY data")
  return call(self, "copy_in", sql, tracing.count, on_connection, copy.into, sql, data)
end

---@param sql string COPY ... TO STDOUT
---@param sink fun(data: string): any, any
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function methods:copy_out(sql, sink)
  expect(sql, "string", "the SQL")
  expect(sink, "function", "the receiver of COPY data")
  return call(self, "copy_out", sql, tracing.count, on_connection, copy.out, sql, sink)
end

---A statement that is prepared on each connection that runs it. It keeps no parameters.
---@class cistern.Statement
---@field sql string
---@field source cistern.Statements
local Statement = {}
Statement.__index = Statement

---@param ... any
---@return cistern.Result? rows
---@return string? message
---@return string? code
---@return table? details
function Statement:query(...)
  local source, sql = self.source, self.sql
  if source.pool.trace then
    return tracing.run(source, "query", sql, tracing.count, run, PREPARED, ROWS, sql, ...)
  end
  return run(source, PREPARED, ROWS, sql, ...)
end

Statement.__call = Statement.query

---@param rows any[][]|fun(): any[]?
---@return cistern.Result? result
---@return string? message
---@return string? code
---@return table? details
function Statement:batch(rows)
  return self.source:batch(self.sql, rows)
end

---@param ... any
---@return cistern.Stream? stream
---@return string? message
---@return string? code
---@return table? details
function Statement:stream(...)
  return self.source:stream(self.sql, ...)
end

---The same statement on another connection or view, such as a transaction's.
---@param source cistern.Statements
---@return cistern.Statement
function Statement:on(source)
  expect(source, "table", "a connection or a view")
  return setmetatable({ sql = self.sql, source = source }, Statement)
end

---Never waits, so it may be called while a module loads.
---@param sql string
---@param options? { warm: boolean } with `warm`, each new connection prepares it before it is lent
---@return cistern.Statement? statement
---@return string? message
---@return string? code
---@return table? details
function methods:prepare(sql, options)
  expect(sql, "string", "the SQL")
  options = options or {}
  expect(options, "table", "the options")
  ---@type any, string?, string?, table?
  local ok, message, code, details = schema.read({ warm = schema.any }, options, "prepare")
  if ok and options.warm then
    ok, message, code, details = core.warm(self.pool.handle, sql)
  end
  return ok and setmetatable({ sql = sql, source = self }, Statement), message, code, details
end

return methods
