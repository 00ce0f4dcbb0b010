-- Whether costs stay level as work grows, and what a pool costs when it has none.
local bench = require "bench.harness"
local cistern = require "cistern"
local process = require "spec.support.process"

local IDLE_SECONDS = 5

local database = bench.postgres()

local function queue(name, waiters, rules)
  return {
    name = name,
    run = function(seconds)
      return bench.measure { bench.programs .. "waiters", database.url, waiters, rules, seconds }
    end,
  }
end

local results = bench.compare {
  title = "Handing a connection to the next in the queue",
  unit = "turns",
  rounds = 3,
  seconds = 0.3,
  warm_up = false,
  queue("100 waiters", 100, 0),
  queue("1,000 waiters", 1000, 0),
  queue("10,000 waiters", 10000, 0),
  queue("1,000 waiters, 10 rules", 1000, 10),
  queue("1,000 waiters, 100 rules", 1000, 100),
  queue("1,000 waiters, 1,000 rules", 1000, 1000),
}
bench.ratio(results["10,000 waiters"], results["100 waiters"], "cpu")
bench.ratio(results["1,000 waiters, 1,000 rules"], results["1,000 waiters, 10 rules"], "cpu")
bench.figure("C memory for a waiting query", bench.number(results["10,000 waiters"].bytes) .. " bytes")

print "\n### An idle pool of 10 connections\n"
local policy = process.file("idle.lua", 'return require("cistern.policy").adaptive { min = 10, max = 64 }')
for _, idle in ipairs { { name = "with no policy" }, { name = "with policy.adaptive", policy = policy } } do
  local pool = assert(cistern.pool { url = database.url, min = 10, max = 10, policy = idle.policy })
  assert(pool:wait_ready(30))
  collectgarbage()
  local cpu = os.clock()
  process.sleep(IDLE_SECONDS)
  bench.figure(idle.name, ("%.2f%% of a core"):format(100 * (os.clock() - cpu) / IDLE_SECONDS))
  assert(not idle.policy or pool:stats().policy_runs > 0, "the policy never ran")
  assert(pool:close())
end
