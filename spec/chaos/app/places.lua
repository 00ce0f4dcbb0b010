-- Where in an nginx request a job's work runs, and how the request may drop it half way.

local app = require "spec.chaos.app"
local cistern = require "cistern"
local operator = require "spec.chaos.app.operator"
local perform = require("spec.chaos.app.work").perform

local places = { handler = perform }

function places.coroutine(pool, job)
  return coroutine.wrap(function()
    return coroutine.wrap(perform)(pool, job)
  end)()
end

-- The work yields to its caller between steps, with its connection in hand.
function places.iterator(pool, job)
  local step = coroutine.wrap(perform)
  local report = step(pool, job, coroutine.yield)
  while not report do
    cistern.sleep(job.pause or 0)
    report = step()
  end
  return report
end

function places.thread(pool, job)
  return select(2, assert(ngx.thread.wait(ngx.thread.spawn(places.coroutine, pool, job))))
end

-- A subrequest's redirect and its end must leave alone what its parent holds.
function places.around_subrequests(pool, job)
  return perform(pool, job, function()
    assert(ngx.location.capture("/detour").status == 200, "the subrequest failed")
  end)
end

function places.task(pool, job)
  local future = assert(cistern.workers.get("tasks"):submit("spec.chaos.app.work", "perform", pool, job))
  return assert(future:wait())
end

local handlers = {}

function handlers.nap()
  cistern.sleep(0.001)
end

function handlers.job()
  local job = app.job()
  local function run()
    return places[job.place](app.view(job), job)
  end
  if job.drop ~= "exit" and job.drop ~= "kill" then
    return app.answer(operator.watch(job, run))
  end
  local report = { dropped = true }
  local thread = ngx.thread.spawn(function()
    report = run()
  end)
  ngx.sleep(job.drop_after)
  if job.drop == "kill" then
    ngx.thread.kill(thread)
    -- The request lives on, past the end of the call that the thread was waiting for.
    cistern.sleep(0.03)
  end
  app.answer(report)
  return ngx.exit(200)
end

return handlers
