-- policy.adaptive against a plain pool with the same bounds, under arrivals that do not wait for replies. The two
-- take the same arrivals at the same time, in two processes, so that the machine treats them alike.
local bench = require "bench.harness"
local process = require "spec.support.process"
local proxy = require "spec.support.proxy"

local SECONDS = tonumber(os.getenv "BENCH_SECONDS") or 20
local LOADS = {
  { "step", "a step from 15 to 300 a second" },
  { "calm", "calm mixed load" },
  { "near_capacity", "90% of capacity" },
  { "overload", "twice capacity" },
  { "table_lock", "a table lock of 10 s" },
}

local database = bench.postgres()
database:sql "create table plain as select 1 as n; create table adaptive as select 1 as n"
local url = proxy.start(database, { connect_delay = 0.09, connect_jitter = 0.06 }).url
local policy = process.file("adaptive.lua", 'return require("cistern.policy").adaptive { min = 2, max = 32 }')

local function start(name, script, shape)
  return process.spawn(
    process.lua { bench.sources .. "adaptive_load.lua", url, name, script, shape, SECONDS }
  )
end

local function finish(child)
  assert(child:wait(SECONDS + 60) == 0, child:errors())
  local sent, failed, p99 = child:output():match "sent=(%d+) failed=(%d+) p99=(%S+)"
  return { sent = tonumber(sent), failed = tonumber(failed), p99 = tonumber(p99) }
end

local rows, number, time = {}, bench.number, bench.time
for i, shape in ipairs(LOADS) do
  local children = { start("plain", "none", shape[1]), start("adaptive", policy, shape[1]) }
  local plain, adaptive = finish(children[1]), finish(children[2])
  assert(plain.sent == adaptive.sent, "the two had different arrivals")
  rows[i] = {
    shape[2],
    number(plain.sent),
    number(plain.failed),
    number(adaptive.failed),
    time(plain.p99),
    time(adaptive.p99),
    ("%.2f"):format(adaptive.p99 / plain.p99),
  }
end

print(("\nThe adaptive policy against a plain pool, for %g s of each load\n"):format(SECONDS))
bench.table(
  { "Load", "Calls", "Plain refuses", "Adaptive refuses", "Plain p99", "Adaptive p99", "Ratio" },
  rows
)
