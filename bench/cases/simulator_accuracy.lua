-- The simulator against the real thing. `cistern tune` measures a workload; then one trace, a World Cup day
-- squeezed into seconds, is replayed through nginx and PostgreSQL, and simulated with the saved model.
local bench = require "bench.harness"
local cjson = require "cjson"
local cqueues = require "cqueues"
local http = require "bench.harness.http"
local load = require "bench.harness.load"
local nginx = require "spec.support.nginx"
local process = require "spec.support.process"
local trace = require "cistern.trace"

local DAY = "examples/traces/worldcup-1998-07-07.csv"
local SECONDS, ACQUIRE_TIMEOUT = 36, 0.5
local SEEDS = 9
local POLICY = 'return require("cistern.policy").adaptive { min = 2, max = 64 }'

local WORKLOADS = {
  {
    name = "queries that wait 20 ms",
    sql = "select $1::int, pg_sleep(0.02)",
    keys = 1000,
    peak = 1500,
    replays = 1,
  },
  {
    name = "overload on 4 hot locks",
    sql = "select pg_sleep(0.01) from pg_advisory_xact_lock($1::int)",
    keys = 4,
    peak = 1000,
    replays = 4, -- the policy's experiments take another course each time
  },
}

local database = bench.postgres()

local function cistern(...)
  return cjson.decode(process.check(process.lua { "lua/bin/cistern", ... }))
end

local function squeezed_day(peak)
  local day, rates, highest = assert(trace.read(DAY)), {}, 0
  for _, span in ipairs(day.spans) do
    local second = math.floor(span.offset / day.duration * SECONDS) + 1
    rates[second] = (rates[second] or 0) + span.rate
    highest = math.max(highest, rates[second])
  end
  local rows = {}
  for second, rate in ipairs(rates) do
    rates[second] = math.floor(rate / highest * peak)
    rows[second] = ("%d,%d"):format(1794355200 + second, rates[second])
  end
  return rates, process.file("day.csv", table.concat(rows, "\n"))
end

local function replay(workload, rates, seed)
  local server = nginx.start {
    files = { ["policy.lua"] = POLICY },
    init = ([[assert(require("cistern").pool { url = %q, policy = "policy.lua", acquire_timeout = %g })]]):format(
      database.url,
      ACQUIRE_TIMEOUT
    ),
    init_worker = 'require("cistern").start()',
    locations = {
      ["/work"] = ([[
        local rows = require("cistern").get("default"):query(%q, math.random(%d))
        ngx.exit(rows and 200 or 503)]]):format(workload.sql, workload.keys),
      ["/open"] = 'ngx.print(require("cistern").get("default"):stats().open_seconds)',
    },
  }
  local function open_seconds()
    return tonumber(http.fetch(server.port, { path = "/open" }).body)
  end
  local before, after = open_seconds(), nil
  local result = load.run {
    port = server.port,
    seed = seed,
    seconds = SECONDS,
    request = { path = "/work" },
    rate = function(elapsed)
      return rates[math.floor(elapsed) + 1]
    end,
    beside = function()
      cqueues.sleep(SECONDS)
      after = open_seconds()
    end,
  }
  server:stop()
  assert(result.served > 0, "nothing was served")
  return { served = result.served, connection_seconds = after - before }
end

local function rehearse(file, model, seed)
  local policy, timeout = process.file("policy.lua", POLICY), "--set=acquire_timeout=" .. ACQUIRE_TIMEOUT
  return cistern(
    "simulate",
    policy,
    "--trace",
    file,
    "--model",
    model,
    "--seed=" .. seed,
    timeout,
    "--no-compare",
    "--json"
  ).policy
end

-- Returns the mean of a figure, and that with its range as text.
local function mean_of(runs, figure)
  local sum, low, high = 0, math.huge, 0
  for _, run in ipairs(runs) do
    sum, low, high = sum + run[figure], math.min(low, run[figure]), math.max(high, run[figure])
  end
  local range = low < high and (" (%s to %s)"):format(bench.number(low), bench.number(high)) or ""
  return sum / #runs, bench.number(sum / #runs) .. range
end

local rows = {}
for _, workload in ipairs(WORKLOADS) do
  local model, keys = process.directory "model" .. "/model.json", "--random=1.." .. workload.keys
  cistern(
    "tune",
    "--url",
    database.url,
    "--sql",
    workload.sql,
    keys,
    "--duration=1s",
    "--save",
    model,
    "--json"
  )
  local rates, file = squeezed_day(workload.peak)
  local replays, rehearsals = {}, {}
  for seed = 1, workload.replays do
    replays[seed] = replay(workload, rates, seed)
  end
  for seed = 1, SEEDS do
    rehearsals[seed] = rehearse(file, model, seed)
  end
  for _, figure in ipairs { "served", "connection_seconds" } do
    local real, real_text = mean_of(replays, figure)
    local simulated, simulated_text = mean_of(rehearsals, figure)
    local difference = (simulated / real - 1) * 100
    rows[#rows + 1] =
      { workload.name, (figure:gsub("_", "-")), real_text, simulated_text, ("%+.1f%%"):format(difference) }
  end
end

print "\nThe simulator against a real replay: means, and ranges\n"
bench.table({ "Work", "Figure", "Real", "Simulated", "Difference" }, rows)
