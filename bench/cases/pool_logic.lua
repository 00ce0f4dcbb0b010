-- What an acquire and a release cost in the pool's logic, as rules and waiters grow.
local bench = require "bench.harness"

local SECONDS = (tonumber(os.getenv "BENCH_SECONDS" or "") or 3) / 10

local rows = {}
for index, case in ipairs { { 0, 0 }, { 10, 0 }, { 1000, 0 }, { 0, 10 }, { 0, 4000 }, { 1000, 4000 } } do
  local costs = {}
  for round = 1, 3 do
    local run = bench.measure { bench.programs .. "pool_logic", case[1], case[2], SECONDS }
    costs[round] = run.seconds / run.count
  end
  rows[index] = { bench.number(case[1]), bench.number(case[2]), bench.time(bench.median(costs)) }
end
bench.table({ "Clients with rules", "Waiters", "Acquire and release" }, rows)
