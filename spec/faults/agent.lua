-- The application that the fault specs drive. It runs in the spec's own process, or inside nginx.

local cistern = require "cistern"

local agent = {}

local pool, events

function agent.open(options)
  pool, events = assert(cistern.pool(options)), {}
  for _, name in ipairs { "down", "up", "connect_error", "disconnect", "sample" } do
    pool:on(name, function(event)
      events[#events + 1] = event
    end)
  end
  return true
end

local function outcome(started, result, message, code, details)
  return {
    result = result,
    message = message,
    code = code,
    outcome = details and details.outcome,
    took = cistern.now() - started,
  }
end

function agent.call(method, ...)
  return outcome(cistern.now(), pool[method](pool, ...))
end

function agent.query(sql, view)
  return outcome(cistern.now(), assert(pool:with(view or {})):query(sql))
end

function agent.transaction(sql, options)
  return outcome(
    cistern.now(),
    pool:transaction(function(conn)
      return conn:query(sql)
    end, options)
  )
end

function agent.events(name)
  cistern.sleep(0)
  local found = {}
  for _, event in ipairs(events) do
    found[#found + 1] = event.event == name and event or nil
  end
  return found
end

--- Repeats a query until the file `stop` has gone, or for a minute, and counts the outcomes by code.
function agent.hammer(target, sql, view, stop)
  local tally, deadline = {}, cistern.now() + 60
  view = assert(target:with(view))
  repeat
    local code = select(3, view:query(sql)) or "ok"
    tally[code] = (tally[code] or 0) + 1
    cistern.sleep(0.005)
    local flag = io.open(stop)
  until not (flag and flag:close()) or cistern.now() > deadline
  return tally
end

--- Reads large replies with no pause, for at most a minute.
function agent.spin(target)
  local deadline = cistern.now() + 60
  while cistern.now() < deadline and target:query "select repeat('x', 100000)" do
    collectgarbage "step"
  end
end

--- Starts `count` hammers, and returns a function that waits for them and gives their tallies.
function agent.start_load(count, ...)
  local jobs, workers = {}, not ngx and assert(cistern.workers { min = count, max = count })
  for i = 1, count do
    jobs[i] = workers and assert(workers:submit("spec.faults.agent", "hammer", pool, ...))
      or ngx.thread.spawn(agent.hammer, pool, ...)
  end
  return function()
    local tallies = {}
    for i, job in ipairs(jobs) do
      tallies[i] = workers and assert(job:wait()) or select(2, assert(ngx.thread.wait(job)))
    end
    if workers then
      workers:close()
    end
    return tallies
  end
end

function agent.load(...)
  return agent.start_load(...)()
end

return agent
