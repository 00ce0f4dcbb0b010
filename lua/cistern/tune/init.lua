-- Measures throughput against pool size on a real database, and makes a model of it for the simulator.

local cistern = require "cistern"
local exceptions = require "cistern.base.exceptions"
local search = require "cistern.tune.search"
local simulator = require "cistern.simulator"
local workload = require "cistern.tune.workload"

local throw, try = exceptions.throw, exceptions.try

local tune = {}

---@class cistern.tune.Plan
---@field url? string
---@field sql? string the default only reads the catalog
---@field ranges {low: integer, high: integer}[] for $1, $2...
---@field atomic? boolean send the statements as `pool:atomic` does
---@field limit integer
---@field duration number seconds at each size
---@field processes integer
---@field progress fun(fraction: number, label: string)

---@class cistern.tune.Measurement: cistern.tune.Point
---@field latency number the mean seconds for a request
---@field variation number
---@field errors integer
---@field cause string of the first error

---@class cistern.tune.Result
---@field curve cistern.tune.Measurement[]
---@field advice cistern.tune.Advice
---@field model cistern.Model
---@field limit integer the largest size that could be tried
---@field notes string[]

local DEFAULT_SQL = "select relname, relkind from pg_catalog.pg_class where oid = 1259"
local ROOM_SQL = [[
  select current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
    - coalesce(current_setting('reserved_connections', true)::int, 0)
    - (select count(*) from pg_stat_activity where datid is not null and pid <> pg_backend_pid())::int as server,
    (select rolconnlimit from pg_roles where rolname = session_user and not rolsuper) as role,
    (select datconnlimit from pg_database where datname = current_database()) as database]]
local SLICE = 0.1 -- between two looks at the progress bar and at Ctrl-C
local WARM_UP = 0.2 -- of the duration, before measuring
local ROUNDS = 3 -- requests that each connection must end, however slow they are
local USABLE = 0.8 -- of the free connections; the rest stay free for the application
local FAILURES = 0.1

-- Runs until `seconds` have passed and `requests` have ended, and adds up the slices.
local function run_for(session, size, seconds, requests)
  local sum = { elapsed = 0, completed = 0, errors = 0, seconds = 0, squares = 0 }
  while sum.elapsed < seconds or sum.completed + sum.errors < requests do
    local slice = try(session.load:run(session.workload, size, math.min(SLICE, seconds)))
    for _, key in ipairs { "elapsed", "completed", "errors", "seconds", "squares" } do
      sum[key] = sum[key] + slice[key]
    end
    sum.cause, session.connect_time =
      sum.cause or (slice.errors > 0 and slice.cause or nil), slice.connect_time
    if sum.errors >= requests and sum.completed == 0 then
      break
    end
    local done = (session.measured + math.min(sum.elapsed / session.plan.duration, 1)) / session.steps
    session.shown = math.max(session.shown, done)
    session.plan.progress(session.shown, ("size %d: %.0f a second"):format(size, sum.completed / sum.elapsed))
  end
  if sum.errors > (sum.completed + sum.errors) * (size == 1 and FAILURES or 1) or sum.completed == 0 then
    throw("the SQL fails at size %d: %s", size, sum.cause)
  end
  return sum
end

local function measure(session, size)
  local plan = session.plan
  try(session.pool:configure { min = size, max = size })
  try(session.pool:wait_ready(30))
  run_for(session, size, plan.duration * WARM_UP, size)
  local sum = run_for(session, size, plan.duration, size * ROUNDS)
  session.measured = session.measured + 1
  repeat
    local draining = try(session.load:run(session.workload, 0, SLICE))
  until draining.running == 0
  local latency = sum.seconds / sum.completed
  return {
    connections = size,
    throughput = sum.completed / sum.elapsed,
    latency = latency,
    variation = math.sqrt(math.max(sum.squares / sum.completed - latency ^ 2, 0)) / latency,
    errors = sum.errors,
    cause = sum.cause,
  }
end

local function free_connections(pool)
  local rows = try(pool:query(ROOM_SQL))
  local room = rows[1].server
  for _, name in ipairs { "role", "database" } do
    room = (rows[1][name] or -1) > 0 and math.min(room, rows[1][name]) or room
  end
  return math.max(room, 1)
end

local function notes_on(plan, result, room)
  local notes = {}
  if not plan.sql then
    notes[1] = "This is a read of the catalog. Pass --sql or --file to measure your own work."
  end
  if result.advice.still_rising then
    local bound = result.limit < plan.limit and ("the server has only %d free connections"):format(room)
      or "--limit stops there"
    notes[#notes + 1] = ("Throughput was still rising at %d, but %s."):format(result.limit, bound)
  end
  if result.advice.total < plan.processes then
    notes[#notes + 1] = ("One connection for each of %d processes is more than the best total."):format(
      plan.processes
    )
  end
  for _, point in ipairs(result.curve) do
    if point.errors > 0 then
      notes[#notes + 1] = ("At size %d, %.0f requests failed and are not counted: %s"):format(
        point.connections,
        point.errors,
        point.cause
      )
    end
  end
  return notes
end

local function explore(session)
  local plan = session.plan
  local room = free_connections(session.pool)
  local limit = math.min(plan.limit, math.max(math.floor(room * USABLE), 1))
  session.steps = search.steps(limit)
  local curve = search.run(function(size)
    return measure(session, size)
  end, limit)

  local alone = curve[1] --[[@as cistern.tune.Measurement]]
  local model = { curve = {}, connect_time = session.connect_time, max_connections = room }
  for i, point in ipairs(curve) do
    model.curve[i] = { connections = point.connections, throughput = point.throughput }
  end
  model.variation = math.min(alone.variation, 10)
  local result =
    { curve = curve, advice = search.advise(curve, plan.processes), model = model, limit = limit }
  result.notes = notes_on(plan, result, room)
  return result
end

---Throws if the workload cannot be measured.
---@param plan cistern.tune.Plan
---@return cistern.tune.Result
function tune.run(plan)
  local request = workload.of(plan.sql or DEFAULT_SQL, plan.ranges, plan.atomic)
  local pool = try(cistern.pool { name = "tune", url = plan.url, min = 1, max = 1, limit = plan.limit })
  local load = simulator.load(pool.handle)
  local result, failure = exceptions.protect(explore, {
    plan = plan,
    pool = pool,
    load = load,
    workload = request,
    measured = 0,
    shown = 0,
  })
  load:close()
  pool:close { timeout = 5 }
  return try(result, failure)
end

return tune
