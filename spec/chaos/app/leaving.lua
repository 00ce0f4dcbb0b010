-- Handlers that leave in the middle of a transaction, and the handler that follows and needs its lock.

local app = require "spec.chaos.app"
local cistern = require "cistern"

local leaving = {}

local TAKE = "insert into entries (job, n) select $1::int, 1 from pg_advisory_xact_lock($1::int)"
-- Longer than any freeze of the network, and shorter than a holder's statement.
local LOCK_TIMEOUT = "set local lock_timeout = '8s'"
local LINGER = "select pg_sleep(15)"

-- Calls `inside(conn)` with the job's lock held. Returns only a failure's report: nothing is ever committed.
local function hold(pool, job, inside)
  return app.report(pool:transaction(function(conn)
    local rows, message, code, details = conn:query(TAKE, job.id)
    if rows then
      message, code, details = select(2, inside(conn))
    end
    return nil, message or "the holder was never stopped", code or "not_left", details
  end))
end

local function in_coroutine(...)
  return coroutine.wrap(hold)(...)
end

-- Leaves while a light thread's statement runs.
local function beside(holder)
  return function(pool, job, leave)
    local held, failure = require("ngx.semaphore").new(), nil
    local thread = ngx.thread.spawn(function()
      failure = holder(pool, job, function(conn)
        held:post()
        return conn:query(LINGER)
      end)
      held:post()
    end)
    held:wait(60)
    return failure or leave(thread)
  end
end

local HOLDERS = {
  handler = hold,
  coroutine = in_coroutine,
  thread = beside(hold),
  thread_coroutine = beside(in_coroutine),
}

-- A coroutine that has yielded, and that nobody will resume.
function HOLDERS.suspended(pool, job, leave)
  return in_coroutine(pool, job, function()
    coroutine.yield()
  end) or leave()
end

local WAYS = {}

function WAYS.exec()
  ngx.exec "/follow"
end

function WAYS.named_exec()
  ngx.exec "@follow"
end

function WAYS.error_page()
  ngx.exit(418)
end

function WAYS.rewrite()
  ngx.req.set_uri("/follow", true)
end

function WAYS.next_phase()
  ngx.exit(ngx.OK)
end

function WAYS.subrequest()
  ngx.exit(204)
end

function WAYS.kill(thread)
  if type(thread) == "thread" then
    ngx.thread.kill(thread)
  end
  ngx.exec "/follow"
end

-- In these two, the client sends the request that follows.
function WAYS.exit()
  app.answer { left = true }
  ngx.exit(200)
end

function WAYS.abort()
  app.answer { left = true }
  ngx.flush()
  cistern.sleep(60)
end

function leaving.hold()
  local job = app.job()
  app.answer(HOLDERS[job.holder](app.view(job), job, WAYS[job.way]))
  return ngx.exit(200)
end

function leaving.follow()
  local job = app.job()
  local report = app.report(app.view(job):transaction(function(conn)
    local rows, message, code, details = conn:query(LOCK_TIMEOUT)
    if not rows then
      return nil, message, code, details
    end
    return conn:query("select pg_advisory_xact_lock($1::int)", job.id)
  end))
  report.followed = true
  app.answer(report)
end

--- A task that ends with its transaction open.
function leaving.forget(pool, job)
  local conn, message, code, details = pool:acquire()
  local rows = conn
  if rows then
    rows, message, code, details = conn:query "begin"
  end
  if rows then
    rows, message, code, details = conn:query(TAKE, job.id)
  end
  return app.report(rows, message, code, details)
end

function leaving.after_task()
  local job, workers = app.job(), cistern.workers.get "tasks"
  local report = assert(assert(workers:submit("spec.chaos.app.leaving", "forget", app.view(job), job)):wait())
  if report.ok then
    return leaving.follow()
  end
  app.answer(report)
end

function leaving.after_subrequest()
  local response = ngx.location.capture "/hold"
  if response.status == 204 then
    return leaving.follow()
  end
  ngx.print(response.body)
end

return leaving
