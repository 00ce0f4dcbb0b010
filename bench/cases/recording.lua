-- What `record` costs: throughput with and without it, and the bytes of a day with 20 kinds.
local accounts = require "bench.harness.accounts"
local bench = require "bench.harness"
local cistern = require "cistern"
local cqueues = require "cqueues"
local default_log = require "cistern.pool.default_log"
local lookups = require "bench.harness.lookups"
local process = require "spec.support.process"

local KINDS, CLIENTS, DAY = 20, 64, 86400
local PAIRS, TURN, SECONDS = 600, 0.01, 6

local database = accounts.start()

local function new_folder()
  local folder = process.directory "recording"
  process.check { "chmod", "777", folder } -- for nginx's workers
  return folder
end

local function size_of(folder)
  return tonumber(process.check { "sh", "-c", 'cat "$0"/*.cistern | wc -c', folder })
end

local function views_of(pool, options)
  local views = {}
  for index = 1, KINDS do
    options.client, options.key = "kind " .. index, index % 2 == 0 and "key " .. index or nil
    views[index] = assert(pool:with(options))
  end
  return views
end

local function open_side(record)
  local pool = assert(cistern.pool { url = database.url, min = 1, max = 1, record = record })
  local views = views_of(pool, {})
  local function call(n)
    return assert(views[n % KINDS + 1]:query("select $1::int as n", n))[1].n == n
  end
  return { pool = pool, call = call, record = record }
end

-- The hook that logs a recording's trouble is the whole process's, so the other side's turns are run without it.
local function rate(side, recorded)
  default_log.attach_if_asked(recorded.pool, nil, side.record)
  local run = bench.repeated(TURN, side.call)
  assert(run.wrong == 0)
  return run.count / run.seconds
end

-- The machine's speed drifts by more than the cost, so two pools take short turns, and each turn is set against its
-- neighbour. One backend can be quicker than another, so the pools are renewed often.
local function cost_in_a_script()
  local folder, ratios = new_folder(), {}
  while #ratios < PAIRS do
    local on, off = open_side(folder), open_side(false)
    local _ = rate(on, on) + rate(off, on)
    for _ = 1, 5 do
      local first, second, third, fourth = rate(on, on), rate(off, on), rate(off, on), rate(on, on)
      ratios[#ratios + 1], ratios[#ratios + 2] = first / second, fourth / third
    end
    assert(on.pool:close() and off.pool:close())
  end
  assert(size_of(folder) > 0)
  table.sort(ratios)
  local middle, margin = math.floor(PAIRS / 2), math.ceil(math.sqrt(PAIRS))
  print(("\nRecording: a script, one connection, %d kinds, %d pairs of turns\n"):format(KINDS, PAIRS))
  bench.table({ "", "median", "with 95% confidence" }, {
    {
      "throughput with it, over that without",
      ("%.3f"):format(ratios[middle]),
      ("%.3f to %.3f"):format(ratios[middle - margin], ratios[middle + margin]),
    },
  })
end

local function cost_in_nginx()
  local folder = new_folder()
  local function side(name, record)
    local server = lookups.start_server { monitored = false }
    local options = { url = database.url, min = 8, max = 8, record = record }
    lookups.use(server, { driver = "cistern", rows = 1, options = options })
    return {
      name = name,
      run = function(seconds)
        return bench.wrk(server, "/lookup", { clients = CLIENTS, seconds = seconds })
      end,
    }
  end
  local title = ("Recording: nginx, one row, %d clients"):format(CLIENTS)
  local results = bench.compare {
    title = title,
    unit = "requests",
    rounds = 12,
    seconds = 1,
    side "off",
    side("on", folder),
  }
  assert(size_of(folder) > 0)
  bench.ratio(results.on, results.off)
end

local function recorder_cpu()
  local script = 'cat "$(dirname "$(grep -l cistern-record /proc/$PPID/task/*/comm)")/schedstat"'
  return process.check { "sh", "-c", script }:match "%d+" / 1e9
end

-- The first seconds name the kinds, which a day does once for each file.
local function day(name, callers, view, sql, pause)
  local folder = new_folder()
  local policy = process.file("policy.lua", 'return require("cistern.policy").adaptive { min = 2, max = 16 }')
  local pool =
    assert(cistern.pool { url = database.url, record = folder, policy = policy, max_waiting = 150 })
  local views, loop, ends = views_of(pool, view), cqueues.new(), cistern.now() + SECONDS + 3
  for caller = 1, callers do
    loop:wrap(function()
      while cistern.now() < ends do
        views[caller % KINDS + 1]:query(sql, caller)
        cistern.sleep(pause * 2 * math.random())
      end
    end)
  end
  local bytes, cpu, before, after
  loop:wrap(function()
    cistern.sleep(2.5)
    bytes, cpu, before = size_of(folder), recorder_cpu(), pool:stats()
    cistern.sleep(SECONDS)
    bytes, cpu, after = size_of(folder) - bytes, recorder_cpu() - cpu, pool:stats()
  end)
  assert(loop:loop())
  assert(pool:close())
  local calls = after.arrivals - before.arrivals
  local refused = after.timeouts + after.rejected - before.timeouts - before.rejected
  return {
    name,
    bench.number(calls / SECONDS),
    bench.percent(refused, calls),
    ("%.1f MB"):format(bytes / SECONDS * DAY / 1e6),
    bench.time(cpu / SECONDS),
  }
end

cost_in_a_script()
cost_in_nginx()
local rows = {
  day("calm", 40, {}, "select $1::int", 0.02),
  day("overloaded", 400, { acquire_timeout = 0.1 }, "select pg_sleep(0.01), 1 / ($1::int % 7)", 0.05),
}
print(("\nA day of %d kinds under policy.adaptive, half of them with a hot key\n"):format(KINDS))
bench.table({ "", "calls a second", "refused", "a day", "its thread's CPU in a second" }, rows)
