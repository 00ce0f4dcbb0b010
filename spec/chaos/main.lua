-- `make chaos`: MINUTES [SEED], with another built checkout of cistern in BASELINE_DIR.

local paths = require "spec.support.paths"
local process = require "spec.support.process"
local run = require "spec.chaos.run"

local minutes, seed = tonumber(arg[1]), math.tointeger(tonumber(arg[2] or os.time()))
if not (minutes and minutes > 0 and minutes <= 600 and seed) then
  io.stderr:write "MINUTES must be a number up to 600, and SEED a whole number\n"
  os.exit(2)
end
local options = { seconds = minutes * 60, seed = seed, checkout = os.getenv "BASELINE_DIR" }
if options.checkout then
  options.checkout = process.check({ "realpath", "-e", options.checkout }):match "[^\n]+"
  options.build = options.checkout .. (paths.build:find "/asan$" and "/build/asan" or "/build")
end
io.stdout:setvbuf "line"
print(("Chaos for %g minutes, from seed %d, on %s"):format(minutes, seed, options.build or paths.build))
local finished, tally = xpcall(run, debug.traceback, options)
process.stop_all()
assert(finished, tally)

print(table.concat(tally:summary(), "\n"))
for _, level in ipairs(tally.levels) do
  local LEVEL = "In minute %d: %d kB resident, %d kB from malloc, %d kB in Lua, %d descriptors, %d threads"
  print(LEVEL:format(level.minute, level.memory, level.heap, level.lua, level.descriptors, level.threads))
end
local problems = tally:problems()
print(#problems == 0 and "Every audit held." or table.concat(problems, "\n"))
os.exit(#problems == 0)
