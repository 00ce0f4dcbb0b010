-- Transactions on a leased connection: nesting, retries, and success only once the commit is certain.
local core = require "cistern.core"
local expect = require "cistern.base.expect"
local fail = require "cistern.base.fail"
local loops = require "cistern.loops"
local request = require "cistern.query.request"
local schema = require "cistern.base.schema"
local tracing = require "cistern.query.tracing"

local unpack = table.unpack or rawget(_G, "unpack")

local LEVELS = { "read committed", "repeatable read", "serializable", "read uncommitted" }
local DEFAULT_RETRIES = 10
local FIRST_PAUSE, LONGEST_PAUSE = 0.002, 0.25

local transaction = {}

---@class cistern.TransactionOptions
---@field isolation? "read committed"|"repeatable read"|"serializable"
---@field read_only? boolean
---@field deferrable? boolean
---@field retry? boolean|integer how often to run again after a serialization failure or a deadlock

---@class cistern.TransactionPlan
---@field begin string
---@field retries integer
---@field span? cistern.Span the parent of its statements' spans

---@type cistern.TransactionPlan
transaction.PLAIN = { begin = "begin", retries = 0 }

local function isolation(_, value)
  local level = tostring(value):lower():gsub("_", " ")
  local nearest = core.nearest(level, LEVELS)
  if nearest ~= level then
    return nil, ("unknown isolation level '%s': did you mean '%s'?"):format(level, nearest)
  end
  return nearest
end

local count = schema.unless(false, schema.whole(0, nil, "true, or how many times to retry"), 0)

local function retry(name, value)
  return count(name, value == true and DEFAULT_RETRIES or value)
end

local OPTIONS = { isolation = isolation, read_only = schema.any, deferrable = schema.any, retry = retry }

---The options with `retry` as a count, and `isolation` as SQL spells it.
---@param given table
---@param what string the method that takes them
---@return cistern.TransactionOptions? options
---@return string? message
---@return string? code
---@return table? details
function transaction.options(given, what)
  return schema.read(OPTIONS, given, what)
end

---Reads the arguments of `transaction`, which come in either order.
---@param first function|cistern.TransactionOptions
---@param second? function|cistern.TransactionOptions
---@return cistern.TransactionPlan? plan
---@return any body or the message
---@return string? code
---@return table? details
function transaction.plan(first, second)
  ---@type any, any
  local body, given = first, second
  if type(first) == "table" then
    body, given = second, first
  end
  expect(body, "function", "a transaction's body")
  if given == nil then
    return transaction.PLAIN, body
  end
  expect(given, "table", "a transaction's options")
  local options, message, code, details = transaction.options(given, "transaction")
  if not options then
    return nil, message, code, details
  end
  local begin = options.isolation and "begin isolation level " .. options.isolation or "begin"
  if options.read_only ~= nil then
    begin = begin .. (options.read_only and " read only" or " read write")
  end
  begin = begin .. (options.deferrable and " deferrable" or "")
  return { begin = begin, retries = options.retry or 0 }, body
end

local function pack(...)
  return { n = select("#", ...), ... }
end

local function send(conn, sql)
  return request.run(conn, core.verbs.query, core.shapes.total, sql)
end

-- It travels with the first statement, where it can.
local function send_begin(conn, sql)
  local in_time = not conn.expires or core.now() < conn.expires
  if in_time and loops.check(conn.pool) and core.defer_begin(conn.target, sql) then
    return 0
  end
  return send(conn, sql)
end

local function execute(conn, sql, how)
  if conn.transaction_span then
    return tracing.run(conn, "query", sql, nil, how or send, sql)
  end
  return (how or send)(conn, sql)
end

-- A connection that cannot be rolled back here is released, which does it in the background.
local function roll_back(conn, savepoint)
  local state = core.lease_state(conn.target)
  if state == "idle" or state == "gone" or state == "released" then
    return
  end
  local ok
  if savepoint then
    ok = execute(conn, "rollback to " .. savepoint) and execute(conn, "release " .. savepoint)
  elseif state ~= "busy" or not conn.transient then
    ok = execute(conn, "rollback")
  end
  if not ok and savepoint then
    return true
  elseif not ok and not conn.transient then
    -- The deadline that stopped the rollback must not leave the transaction open for the next statement.
    local expires = conn.expires
    conn.expires = math.huge
    execute(conn, "rollback")
    conn.expires = expires
  end
end

local function rolled_back(reason)
  return nil,
    "the transaction was rolled back, because " .. reason,
    "rolled_back",
    { outcome = "rolled_back" }
end

local function commit(conn, savepoint, rolled_back_by_body)
  local state = core.lease_state(conn.target)
  if state == "idle" or rolled_back_by_body then
    return nil, "the transaction's function ended the transaction itself", "invalid", { outcome = "unknown" }
  elseif state == "released" then
    return rolled_back "its connection was released"
  elseif state == "failed" or conn.doomed then
    return rolled_back "one of its statements had failed"
  end
  return execute(conn, savepoint and "release " .. savepoint or "commit")
end

-- Returns whether it committed, and the results of pcall on the body as `transaction` should give them.
local function attempt(conn, begin, savepoint, body, ...)
  local began =
    pack(true, execute(conn, savepoint and "savepoint " .. savepoint or begin, not savepoint and send_begin))
  if not began[2] then
    if not savepoint then
      roll_back(conn)
    end
    began[5].outcome = "not_sent"
    return false, began
  end
  local doomed_outside = savepoint and conn.doomed
  conn.doomed = false
  local depth, commits, rollbacks = conn.depth, core.endings(conn.target)
  local results = pack(pcall(body, conn, ...))
  -- Half of a nested transaction or batch must not commit with this one, nor go on after it.
  if conn.depth ~= depth then
    core.take_back(conn.target)
  elseif conn.stream_open then
    conn.stream_open:cut_short "its transaction ended before its rows were all read"
  end
  local commits_now, rollbacks_now = core.endings(conn.target)
  local committed, details = false, conn.failures and conn.failures[results[5] or false] and results[5]
  if results[1] and results[2] ~= false and (results[2] ~= nil or results[3] == nil) then
    local outcome = pack(true, commit(conn, savepoint, rollbacks_now and rollbacks_now ~= rollbacks))
    committed = outcome[2] ~= nil
    local unknown = not committed and outcome[5].outcome == "unknown"
    -- A conflict that a savepoint absorbed is no reason to repeat work that may have committed.
    if unknown and not savepoint and outcome[5].sqlstate ~= "40001" then
      conn.conflicted = false
    end
    results = committed and results or outcome
    details = not (committed or unknown) and outcome[5]
  end
  if committed then
    results[2], results.n = results[2] == nil or results[2], math.max(results.n, 2)
  else
    local committed_by_body = commits_now and commits_now ~= commits
    conn.conflicted = conn.conflicted and not committed_by_body
    doomed_outside = roll_back(conn, savepoint) or doomed_outside
    local ended_by_body = committed_by_body or rollbacks_now and rollbacks_now ~= rollbacks
    -- Whatever became of the statement that failed, only the body can have committed anything.
    if details then
      details.outcome = ended_by_body and "unknown" or "rolled_back"
    end
  end
  conn.doomed = doomed_outside
  return committed, results
end

local function pause_before_retry(conn, tries)
  local longest = math.min(FIRST_PAUSE * 2 ^ tries, LONGEST_PAUSE)
  -- The clock's low digits are the jitter, which leaves the application's random numbers alone.
  local pause = longest * (core.now() * 1e6 % 997) / 997
  if conn.expires and core.now() + pause >= conn.expires then
    return false
  end
  loops.wait_signal(nil, pause)
  local state = core.lease_state(conn.target)
  -- A standby ends the whole session of a transaction that conflicts with its recovery.
  if conn.next_view or state == "gone" and conn.transient then
    return conn:reconnect()
  end
  return state == "idle"
end

-- In cqueues and luv a coroutine that only waits is suspended too.
local function has_yielded(runner)
  local loop = type(runner) == "thread" and runner ~= coroutine.running() and loops.check()
  return loop and (loop.blocks or loops.in_nginx) and coroutine.status(runner) == "suspended"
end

---Runs `body(conn, ...)` in a transaction, or under a savepoint if one is open.
---@param conn cistern.Connection
---@param plan cistern.TransactionPlan
---@param body function
---@param ... any
---@return any ...
function transaction.run(conn, plan, body, ...)
  if has_yielded(conn.runner) and conn:state() ~= "gone" then
    return nil,
      "the connection is in a transaction whose function has yielded, so this one could not commit",
      "invalid",
      { outcome = "not_sent" }
  end
  local state = conn:await_state()
  local nested = state == "transaction" or state == "failed"
  if nested and (plan.begin ~= transaction.PLAIN.begin or plan.retries > 0) then
    return fail("invalid", "a nested transaction is a savepoint, and takes no options")
  end
  local outer_depth, outer_runner, outer_span = conn.depth, conn.runner, conn.transaction_span
  conn.depth, conn.runner, conn.transaction_span = outer_depth + 1, coroutine.running() or true, plan.span
  local savepoint = nested and "cistern_" .. conn.depth or nil
  local committed, results
  for tries = 0, plan.retries do
    conn.conflicted = nested and conn.conflicted
    if plan.span then
      plan.span.retries = tries
    end
    committed, results = attempt(conn, plan.begin, savepoint, body, ...)
    if committed or not conn.conflicted or tries == plan.retries or not pause_before_retry(conn, tries) then
      break
    end
  end
  conn.depth, conn.runner, conn.transaction_span = outer_depth, outer_runner, outer_span
  if not results[1] then
    error(results[2], 0)
  end
  return unpack(results, 2, results.n)
end

return transaction
