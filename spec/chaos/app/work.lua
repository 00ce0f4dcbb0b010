-- The kinds of work. Each takes a pool, a job and a function to call between its steps, and returns as the API does.
-- One that reads raises unless what it was given is whole; what one writes is checked in books.lua.

local app = require "spec.chaos.app"
local cistern = require "cistern"

local work = {}

local LOCK = "select from accounts where id in ($1, $2) order by id for update"
local MOVE = "update accounts set balance = balance + $2 where id = $1"
local RECORD = "insert into entries values ($1, 1, $2, $3, $4) returning job"
local ENTER = "insert into entries (job, n) values ($1, $2)"
-- The server fails at a job's spoiled row, if it has one.
local ROWS =
  "select %s::int as job, n, repeat('x', 60 + 0 / (n - %s::int)) as filler from generate_series(1, %s::int) n"
local STEPS = 4

local function expect(found, wanted, what)
  if found ~= wanted then
    error(("%s is %s, not %s"):format(what, tostring(found), tostring(wanted)), 0)
  end
end

local function pause_at(n, job, pause)
  if n % math.ceil(job.rows / STEPS) == 0 then
    pause()
  end
end

-- The table refuses a negative number.
local function entry(n, job)
  return n == job.spoiled and -n or n
end

-- Makes a kind of work run inside a transaction, for the jobs that ask for it.
local function maybe_in_transaction(run)
  return function(pool, job, pause)
    if job.in_transaction then
      return pool:transaction(function(conn)
        return run(conn, job, pause)
      end)
    end
    return run(pool, job, pause)
  end
end

local function expect_affected(job, result, ...)
  expect(result and result.affected, result and job.rows, "the count of rows affected")
  return result, ...
end

local function expect_own(job, rows, ...)
  expect(rows and rows[1].job, rows and job.id, "the job in the answer")
  return rows, ...
end

function work.transaction(pool, job, pause)
  return pool:transaction(function(conn)
    for _, step in ipairs { { LOCK, job.to }, { MOVE, -job.amount } } do
      local rows, message, code, details = conn:query(step[1], job.from, step[2])
      if not rows then
        return nil, message, code, details
      end
    end
    pause() -- with half the money moved
    local rows, message, code, details = conn:query(MOVE, job.to, job.amount)
    if not rows then
      return nil, message, code, details
    end
    return expect_own(job, conn:query(RECORD, job.id, job.from, job.to, job.amount))
  end)
end

function work.statement(pool, job)
  return expect_own(
    job,
    pool:query("select transfer($1, $2, $3, $4) as job", job.id, job.from, job.to, job.amount)
  )
end

-- A spoiled one misses its `expect`, with half the money moved.
function work.atomic(pool, job)
  local results, message, code, details = pool:atomic {
    { LOCK, job.from, job.to, expect = 2 },
    { MOVE, job.from, -job.amount, expect = 1 },
    { "select pg_sleep($1)", job.pause or 0 },
    { MOVE, job.spoiled and 0 or job.to, job.amount, expect = 1 },
    { RECORD, job.id, job.from, job.to, job.amount },
  }
  return expect_own(job, results and results[5], message, code, details)
end

work.stream = maybe_in_transaction(function(pool, job, pause)
  local stream, message, code, details =
    pool:stream(ROWS:format("$1", "$2", "$3"), job.id, job.spoiled or 0, job.rows)
  local count = 0
  while stream do
    local row
    row, message, code, details = stream:next()
    if not row then
      break
    end
    count = count + 1
    expect(row.job, job.id, "a row's job")
    expect(row.n, count, "a row's number")
    pause_at(count, job, pause)
  end
  if message then
    return nil, message, code, details
  end
  expect(count, job.rows, "the count of rows in a stream that ended well")
  return true
end)

work.copy_out = maybe_in_transaction(function(pool, job, pause)
  local count = 0
  local sql = ("copy (%s) to stdout"):format(ROWS:format(job.id, job.spoiled or 0, job.rows))
  local result, message, code, details = pool:copy_out(sql, function(data)
    for line in data:gmatch "[^\n]+\n?" do
      count = count + 1
      expect(line, ("%d\t%d\t%s\n"):format(job.id, count, ("x"):rep(60)), "a line")
      pause_at(count, job, pause)
    end
  end)
  expect(count, result and job.rows or count, "the count of rows in a COPY that ended well")
  return expect_affected(job, result, message, code, details)
end)

-- Gives `format(n)` for each of a job's rows, and then nil.
local function producer(job, pause, format)
  local n = 0
  return function()
    n = n + 1
    if n <= job.rows then
      pause_at(n, job, pause)
      return format(entry(n, job))
    end
  end
end

work.copy_in = maybe_in_transaction(function(pool, job, pause)
  -- The blanks make the data large enough to be sent in several pieces.
  local lines = producer(job, pause, function(n)
    return ("%d\t%99d\n"):format(job.id, n)
  end)
  return expect_affected(job, pool:copy_in("copy entries (job, n) from stdin", lines))
end)

work.batch = maybe_in_transaction(function(pool, job, pause)
  local rows = producer(job, pause, function(n)
    return { job.id, n }
  end)
  return expect_affected(job, pool:batch(ENTER, rows))
end)

work.script = maybe_in_transaction(function(pool, job)
  local statements = {}
  for n = 1, job.rows do
    local ENTER_SLOWLY = "insert into entries (job, n) select %d, %d from pg_sleep(0.003) returning job, n"
    statements[n] = ENTER_SLOWLY:format(job.id, entry(n, job))
  end
  local rows, message, code, details = pool:script(table.concat(statements, ";"))
  for n = 1, rows and job.rows or 0 do
    expect(rows.results[n][1].n, n, "a statement's answer")
  end
  return expect_own(job, rows, message, code, details)
end)

--- Many queries at once on one connection. One that is spoiled must fail alone.
function work.shared(pool, job)
  local threads, shared_before = {}, pool:stats().shared
  for n = 1, job.rows do
    threads[n] = ngx.thread.spawn(function()
      return pool:query(
        "select $1::int as job, $2::int + 0 / ($2::int - $3::int) as n",
        job.id,
        n,
        job.odd_one
      )
    end)
  end
  local answers, failure = {}, nil
  for n, thread in ipairs(threads) do
    answers[n] = { select(2, ngx.thread.wait(thread)) }
  end
  for n, answer in ipairs(answers) do
    if answer[1] then
      expect(n == job.odd_one, false, "the success of a division by zero")
      expect(expect_own(job, answer[1])[1].n, n, "the query in the answer")
    elseif not (n == job.odd_one and answer[3] == "22012") then
      failure = failure or answer
    end
  end
  if failure then
    return nil, failure[2], failure[3], failure[4]
  end
  return { note = pool:stats().shared > shared_before and "queries shared a connection" or nil }
end

-- Reads up to notification `last`. Returns the latest one read, and the reason of a gap if that came first.
local function hear(listener, job, heard, last, unsure)
  while heard < last do
    local found, message = listener:wait(job.deadline)
    expect(message, nil, "the failure of a wait for a notification or a gap")
    if found.gap then
      return heard, found.reason
    end
    local n = tonumber(found.payload)
    expect(n > heard, true, "the order of the notifications")
    for skipped = heard + 1, n - 1 do
      expect(unsure[skipped], true, "the gap for a notification that was skipped")
    end
    heard = n
  end
  return heard
end

--- Sends itself notifications, ten at a time. It goes on after a failure or a gap, and reports the first.
function work.listen(pool, job, pause)
  local NOTIFY = "select pg_notify($1, n::text) from generate_series($2::int - 9, $2::int) n"
  local channel = "job " .. job.id
  local listener, message, code, details = pool:listen(channel)
  if not listener then
    return nil, message, code, details
  end
  local heard, unsure, failure = 0, {}, nil
  for last = 10, job.rows, 10 do
    local sent, gap
    sent, message, code = pool:query(NOTIFY, channel, last)
    if sent then
      heard, gap = hear(listener, job, heard, last, unsure)
    end
    if gap or not sent then
      failure = failure or gap and { gap, "gap" } or { message, code }
      for n = last - 9, last do
        unsure[n] = true
      end
    end
    pause()
  end
  listener:close()
  if failure then
    return nil, failure[1], failure[2]
  end
  return true
end

--- A healthy transaction that thinks for seconds between its statements.
function work.slow(pool, job)
  return pool:transaction(function(conn)
    for n = 1, job.rows do
      cistern.sleep(n > 1 and job.think or 0)
      local rows, message, code, details = conn:query(ENTER, job.id, n)
      if not rows then
        return nil, message, code, details
      end
    end
  end)
end

--- A member that joins the budget, asks for a connection, and stays for a while.
function work.visit(pool, job)
  local rows, message, code, details = expect_own(job, pool:query("select $1::int as job", job.id))
  cistern.sleep(job.think)
  local fleet = pool:stats().fleet
  if rows or code == "timeout" then
    return fleet and fleet.members > 1, "it never became a member", "timeout"
  end
  return nil, message, code, details
end

local function report(finished, result, ...)
  if not finished then
    return { wrong = tostring(result) }
  end
  local made = app.report(result, ...)
  made.note = type(result) == "table" and result.note or nil
  return made
end

--- Does a job's work and returns its report. It is a task too.
local function perform(pool, job, pause)
  local function rest()
    return job.pause and cistern.sleep(job.pause)
  end
  return report(pcall(work[job.work], pool, job, pause or rest))
end

return { perform = perform }
