-- policy.adaptive against a plain pool with the same bounds, in the simulator: on random nights, and on a real day.
-- SEED is the first night's, and ROUNDS their number. ADAPTIVE_DAY names another day's file.
local bench = require "bench.harness"
local cjson = require "cjson"
local paths = require "spec.support.paths"
local process = require "spec.support.process"
local workloads = require "spec.support.workloads"

local FIRST, NIGHTS = tonumber(os.getenv "SEED") or 1, tonumber(os.getenv "ROUNDS") or 200
local DAY = os.getenv "ADAPTIVE_DAY" or paths.root .. "/examples/traces/worldcup-1998-07-07.csv"
local MOST_REFUSED, MOST_P99 = 0.001, 1.3

local worst_refused, worst_p99, better, harmed = 0, 0, 0, {}
for seed = FIRST, FIRST + NIGHTS - 1 do
  local refused, p99 = workloads.harm(workloads.compare(workloads.draw(seed)))
  worst_refused, worst_p99 = math.max(worst_refused, refused), math.max(worst_p99, p99)
  better = better + (refused < -MOST_REFUSED and 1 or 0)
  harmed[#harmed + 1] = (refused > MOST_REFUSED or p99 > MOST_P99) and seed or nil
end
print(("\nThe adaptive policy against a plain pool, on %d random nights\n"):format(NIGHTS))
bench.table({ "Figure", "Value" }, {
  { "Nights with over 0.1% more refused, or over 1.3 times the p99", #harmed },
  { "Nights with over 0.1% fewer refused", better },
  { "The most that it refused beyond the plain pool", ("%.3f%%"):format(worst_refused * 100) },
  { "The worst p99 of any kind, over the plain pool's", ("%.2f"):format(worst_p99) },
})
if harmed[1] then
  print("\nThe seeds of those that it harmed: " .. table.concat(harmed, ", "))
end

local function simulate(expression, processes)
  local command =
    { paths.root .. "/lua/bin/cistern", "simulate", workloads.policy(expression), timeout = 600 }
  local flags = { "--trace", DAY, "--max=64", "--processes=" .. processes, "--no-compare", "--json" }
  table.move(flags, 1, #flags, #command + 1, command)
  return cjson.decode(process.check(process.lua(command))).policy
end

local rows = {}
for _, processes in ipairs { 1, 8 } do
  local plain, adaptive = simulate("function() end", processes), simulate("policy.adaptive()", processes)
  rows[#rows + 1] = {
    processes,
    ("%s; %s"):format(bench.number(plain.refused), bench.number(adaptive.refused)),
    ("%s; %s"):format(bench.time(plain.wait_p99), bench.time(adaptive.wait_p99)),
    ("%s; %s"):format(bench.number(plain.opened), bench.number(adaptive.opened)),
    ("%.0f; %.0f"):format(plain.connection_seconds / 3600, adaptive.connection_seconds / 3600),
    bench.percent(adaptive.connection_seconds, plain.connection_seconds),
  }
end
print "\nA whole day: the plain pool, then the policy\n"
bench.table({ "Processes", "Refused", "Wait p99", "Connects", "Connection-hours", "Ratio" }, rows)
