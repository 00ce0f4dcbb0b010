-- `make chaos`: MINUTES [SEED]

local process = require "spec.support.process"
local run = require "spec.chaos.run"

local minutes, seed = tonumber(arg[1]), math.tointeger(tonumber(arg[2] or os.time()))
if not (minutes and minutes > 0 and minutes <= 600 and seed) then
  io.stderr:write "MINUTES must be a number up to 600, and SEED a whole number\n"
  os.exit(2)
end
print(("Chaos for %g minutes, from seed %d"):format(minutes, seed))
local finished, outcome = xpcall(run, debug.traceback, minutes * 60, seed)
process.stop_all()
assert(finished, outcome)

local faults = {}
for name, count in pairs(outcome.faults) do
  faults[#faults + 1] = ("%s %d"):format(name, count)
end
table.sort(faults)
print("Faults: " .. table.concat(faults, ", "))
local SUMMARY = "Transfers: %d committed, %d failed, %d of unknown outcome (of which %d had committed)"
print(SUMMARY:format(outcome.committed, outcome.failed, outcome.unknown, outcome.unknown_committed))
for _, level in ipairs(outcome.levels) do
  local LEVEL = "In minute %d: %d kB, %d descriptors, %d threads"
  print(LEVEL:format(level.minute, level.memory, level.descriptors, level.threads))
end
for i = 1, math.min(#outcome.problems, 20) do
  print("PROBLEM: " .. outcome.problems[i])
end
print(
  #outcome.problems == 0 and "Nothing was lost, repeated or misdelivered." or #outcome.problems .. " problems"
)
os.exit(#outcome.problems == 0)
