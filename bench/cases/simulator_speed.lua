-- How long `cistern simulate` takes for a day at 1,000 requests a second.
local bench = require "bench.harness"
local cjson = require "cjson"
local process = require "spec.support.process"

local DAY, RATE = 86400, 1000

local rows = {}
for time = 0, DAY - 1, 60 do
  rows[#rows + 1] = ("%d,%d"):format(1794355200 + time, RATE * 60)
end
local trace = process.file("day.csv", table.concat(rows, "\n"))
local policy = process.file("adaptive.lua", 'return require("cistern.policy").adaptive { min = 2, max = 64 }')

local lines = {}
for _, case in ipairs { { "the policy alone", "--no-compare" }, { "with the default comparisons" } } do
  local started = bench.now()
  local command =
    { "lua/bin/cistern", "simulate", policy, "--trace", trace, "--json", case[2], timeout = 200 }
  local result = cjson.decode(process.check(process.lua(command)))
  local seconds = bench.now() - started
  assert(result.policy.served + result.policy.refused == DAY * RATE, "requests were lost")
  lines[#lines + 1] = { case[1], 1 + #result.comparisons, bench.time(seconds), bench.number(DAY / seconds) }
end

print "\nSimulating a day at 1,000 requests a second\n"
bench.table({ "Run", "Pools", "Time", "Times real speed" }, lines)
